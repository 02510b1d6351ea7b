"""A torch process group over oneCCL, for CPU tensors. It stands where xccl and legacy ccl stand on an Intel GPU."""

import ctypes
import functools
import os
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

NAME = "oneccl"
# ccl::datatype, without float64, which some Intel GPUs lack. xccl too moves booleans and FP8 as bytes.
_DATATYPES = {
    **{torch.int8: 0, torch.uint8: 1, torch.bool: 1, torch.float8_e4m3fn: 1, torch.int16: 2, torch.int32: 4},
    **{torch.int64: 6, torch.float16: 8, torch.float32: 9, torch.bfloat16: 11},
}
_REDUCTIONS = (dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX)  # ccl::reduction


@functools.cache
def _binding():
    return ctypes.CDLL(os.environ["DEVKIT_ONECCL_BINDING"])


def _as_c(argument):
    if isinstance(argument, torch.Tensor):
        if not argument.is_contiguous():
            raise RuntimeError("oneCCL got a tensor that is not contiguous.")
        return ctypes.c_void_p(argument.data_ptr())
    return ctypes.c_size_t(argument) if isinstance(argument, int) else argument


def _call(name, *arguments):
    function = getattr(_binding(), name)
    function.restype = ctypes.c_char_p
    if error := function(*map(_as_c, arguments)):
        raise RuntimeError(error.decode())


def _buffer(tensor):
    """A tensor as oneCCL takes it: its values, their number and their type."""
    return tensor, tensor.numel(), _DATATYPES[tensor.dtype]


def _reduction(options):
    wanted = options.reduceOp if options else dist.ReduceOp.SUM
    for number, reduction in enumerate(_REDUCTIONS):
        if wanted == reduction:
            return number
    raise RuntimeError(f"oneCCL cannot reduce with {wanted.op.name}.")


def _finished(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


class _Operation(dist.Work):
    """An operation that oneCCL's thread has under way. Like xccl's, its wait knows no timeout."""

    def __init__(self, name, *arguments):
        super().__init__()
        self._event, self._arguments = ctypes.c_void_p(), arguments  # The tensors must outlive it.
        _call(f"start_{name}", ctypes.byref(self._event), *arguments)

    def wait(self, timeout=None):
        event, self._event = self._event, None
        if event is not None:
            _call("wait_for", event)
        return True


class OneCclGroup(dist.ProcessGroup):
    """Collectives return once they are done, and sends and receives at once."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store = store

    @functools.cached_property
    def _communicator(self):
        """oneCCL's communicator. As in xccl and legacy ccl, a group's first operation makes it."""
        rank, communicator = self.rank(), ctypes.c_void_p()
        address = ctypes.create_string_buffer(self._store.get("address") if rank else b"", _binding().address_size())
        _call("open_store", ctypes.byref(communicator), rank, address)
        if rank == 0:
            self._store.set("address", address.raw)
        _call("connect_ranks", communicator, rank, self.size())
        return communicator

    def _run(self, name, *arguments):
        _Operation(name, self._communicator, *arguments).wait()

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def allreduce(self, tensors, opts=None):
        for tensor in tensors:
            self._run("all_reduce", *_buffer(tensor), _reduction(opts))
        return _finished(tensors)

    def broadcast(self, tensors, opts):
        self._run("broadcast", *_buffer(tensors[0]), opts.rootRank)
        return _finished(tensors)

    def allgather_into_tensor_coalesced(self, wholes, parts, opts=None):
        for whole, part in zip(wholes, parts, strict=True):
            self._run("all_gather", whole, *_buffer(part))
        return _finished(wholes)

    def reduce_scatter_tensor_coalesced(self, parts, wholes, opts=None):
        for part, whole in zip(parts, wholes, strict=True):
            self._run("reduce_scatter", whole, *_buffer(part), _reduction(opts))
        return _finished(parts)

    def _allgather_base(self, whole, part, opts=None):
        return self.allgather_into_tensor_coalesced([whole], [part])

    def _reduce_scatter_base(self, part, whole, opts=None):
        return self.reduce_scatter_tensor_coalesced([part], [whole], opts)

    def allgather(self, outputs, inputs, opts=None):
        self._allgather_base(whole := torch.stack(outputs[0]), inputs[0])
        for output, part in zip(outputs[0], whole, strict=True):
            output.copy_(part)
        return _finished(outputs[0])

    def alltoall_base(self, received, sent, received_rows, sent_rows, opts=None):
        arguments = (sent, self._counts(sent, sent_rows), received, self._counts(received, received_rows))
        self._run("all_to_all", *arguments, _DATATYPES[sent.dtype])
        return _finished([received])

    def _counts(self, tensor, rows):
        rows = rows or [len(tensor) // self.size()] * self.size()
        return (ctypes.c_size_t * len(rows))(*(count * tensor.shape[1:].numel() for count in rows))

    def send(self, tensors, peer, tag=0):
        return _Operation("send", self._communicator, *_buffer(tensors[0]), peer)

    def recv(self, tensors, peer, tag=0):
        return _Operation("receive", self._communicator, *_buffer(tensors[0]), peer)

    def barrier(self, opts=None):
        self._run("barrier")
        return _finished([])

    allreduce_coalesced = allreduce
    # The names since torch 2.13.
    all_gather_single, all_gather_single_coalesced = _allgather_base, allgather_into_tensor_coalesced
    reduce_scatter_single, reduce_scatter_single_coalesced = _reduce_scatter_base, reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base

    if torch.__version__ >= "2.14":  # It asks a group's backend whether sends can be batched.

        def _get_backend(self, device):
            return SimpleNamespace(supports_coalescing=False)
