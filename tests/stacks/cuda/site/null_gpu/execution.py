"""How the CPU does a kernel's work: on the device's own memory, at once or at each replay of a graph."""

import contextlib
import threading

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from null_gpu import bindings

SMALL = 2**20  # bytes. Without numbers, only work on tensors up to this size is done.
_CPU = torch.device("cpu")


class _Thread(threading.local):
    is_inside = False
    replay_offset = None  # the generator's, while a graph is replayed
    replay_error = None


thread = _Thread()
_recorded = []  # The library holds only their addresses.


def untraced(function):
    """Keeps torch.compile from tracing it, or what it calls, when it runs between two compiled graphs."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@contextlib.contextmanager
def inside_operator():
    """In it, CUDA's operators only launch their kernels, and nothing of torch's watches the CPU's."""
    was_inside, thread.is_inside = bindings.set_inside_operator(True), True
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        bindings.set_inside_operator(was_inside)
        thread.is_inside = was_inside


def _span(tensor):
    """The bytes from its first element to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    return (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize


def on_host(value):
    """The same bytes as a CPU tensor, which does not keep them allocated. Lists are converted item by item."""
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return _CPU
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda:  # A kernel takes a scalar by value, so a graph keeps what it was.
        return value.clone() if value.dim() == 0 and is_capturing() else value
    storage = torch._C._construct_storage_from_data_pointer(value.data_ptr(), _CPU, _span(value))
    return torch.empty(0, dtype=value.dtype).set_(storage, 0, value.shape, value.stride())


def is_capturing():
    return torch._C._cuda_isCurrentStreamCapturing()


def _stream():
    return torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice())


def declare(name, reads, writes):
    """Raises if another stream may still be using the memory."""
    uses = [(tensor, False) for tensor in reads] + [(tensor, True) for tensor in writes]
    accesses = [(tensor.data_ptr(), _span(tensor), writes) for tensor, writes in uses if tensor.is_cuda]
    if race := bindings.declare(_stream(), name.encode(), (bindings.Access * len(accesses))(*accesses), len(accesses)):
        raise RuntimeError(race.decode())


def _is_small(tensor):
    if tensor.dim() > 1 and 2**14 <= tensor.size(-1) <= 2**19 and tensor.numel() <= 128 * tensor.size(-1):
        return True  # a few rows of logits, from which devkit learns what a model's head does
    return tensor.nbytes <= SMALL and bindings.holds_numbers(tensor.data_ptr())


def execute(name, work, reads, writes, updates=()):
    """Has `work` done for the kernel that was just launched. `updates` are the tensors that it reads and writes."""
    tensors = [*reads, *writes, *updates]
    declare(name, reads, [*writes, *updates])
    if not bindings.computes_everything() and not all(map(_is_small, tensors)):
        results = on_host([tensor for tensor in writes if _is_small(tensor)])

        def work():
            for result in results:
                result.zero_()

    if is_capturing():
        _record(name, work, tensors)
    else:
        work()


def _record(name, work, tensors):
    outside = [tensor for tensor in tensors if tensor.numel() and tensor.is_cuda]
    outside = [tensor for tensor in outside if not bindings.belongs_to_graph(tensor.data_ptr())]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in outside]

    @bindings.Work
    def replay():
        try:
            if any(storage.expired() for storage in storages):
                raise RuntimeError(f"stale address: the graph's {name} uses a tensor that has been freed since")
            if not thread.replay_error:
                with inside_operator():
                    work()
        except Exception as error:  # It cannot pass through the library.
            thread.replay_error = thread.replay_error or error

    _recorded.append(replay)
    bindings.record(_stream(), replay)


def _generator():
    return torch.cuda.default_generators[torch.cuda.current_device()]


@contextlib.contextmanager
def keeping_offset(generator):
    """Undoes what a real operator draws, because `next_seed` moves the generator by a step of its own."""
    generator = generator or _generator()
    offset = None if is_capturing() else generator.get_offset()
    yield
    if offset is not None:
        generator.set_offset(offset)


def next_seed(generator=None):
    """A seed for the CPU that follows from the CUDA generator, so that seeding and resuming work as on a GPU."""
    generator = generator or _generator()
    if thread.replay_offset is not None:
        generator.set_offset(thread.replay_offset)
        thread.replay_offset += 4
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset)) % 2**63


def wrap_replay(replay):
    def replay_with_numbers(graph):
        thread.replay_offset, thread.replay_error = _generator().get_offset(), None
        try:
            replay(graph)
            _generator().set_offset(thread.replay_offset)
        finally:
            thread.replay_offset = None
        if thread.replay_error:
            raise thread.replay_error

    return replay_with_numbers
