"""Wraps each of torch's CUDA operators: the real one checks, allocates and launches, and then the CPU computes."""

import contextlib
import os
import re
import warnings

import torch

from null_gpu import execution
from null_gpu.cpu_operators import cpu_version
from null_gpu.execution import on_host

_LAUNCHES_NOTHING = re.compile(r"empty|resize|set_|record_stream|is_(pinned|set_to)|_local_scalar|_fused_sdp_choice")
# The host reads a count from the device in the middle of these, which the real operator would find missing.
_READS_A_COUNT = re.compile(r"nonzero$|_?unique|bincount|equal$|repeat_interleave")
_libraries = {}


def install(torch):
    torch.cuda._device_count_nvml = lambda: len(re.findall(r"\d+", os.environ.get("CUDA_VISIBLE_DEVICES", "0")))
    torch.cuda.CUDAGraph.replay = execution.wrap_replay(torch.cuda.CUDAGraph.replay)
    torch.cuda._lazy_call(_wrap_operators)


def _wrap_operators():
    for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"}:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or _LAUNCHES_NOTHING.match(packet):
            continue
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            wrap(operator)


def wrap(operator):
    if operator.namespace not in _libraries:
        _libraries[operator.namespace] = torch.library.Library(operator.namespace, "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        kernel = _Kernel(operator).run
        _libraries[operator.namespace].impl(operator, kernel, "CUDA", with_keyset=True, allow_override=True)


def _tensors(values):
    lists = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [item for items in lists for item in items if isinstance(item, torch.Tensor)]


def _scalar_tensor(number, other):
    """A number that stood for a tensor reaches Python as a number, and must go on as a tensor that promotes alike."""
    dtype = torch.result_type(other, number)
    keeps_precision = other.dim() and other.dtype == dtype and dtype.is_floating_point
    return torch.tensor(number, dtype=torch.float64 if keeps_precision else dtype)


def _power_of_number(keys, base, exponent, **options):
    """torch's own kernel would pass the base on as a number on the device, which cannot reach Python."""
    return torch.pow(exponent.new_empty((), dtype=torch.result_type(base, exponent)), exponent, **options)


class _Kernel:
    def __init__(self, operator):
        self.operator, self.name = operator, operator.__name__.removesuffix(".default")
        is_power = self.name.startswith("pow.Scalar")
        self.launch = _power_of_number if is_power else torch.library.get_kernel(operator, "CUDA").call_boxed
        self.reads_a_count = _READS_A_COUNT.match(operator.overloadpacket.__name__)
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        arguments = operator._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.tensor_names = {argument.name for argument in arguments if str(argument.type) == "Tensor"}
        written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
        self.overwritten = [argument.name for argument in written if argument.is_out or self.name == "copy_"]
        self.updated = [argument.name for argument in written if argument.name not in self.overwritten]

    @execution.untraced
    def run(self, keys, *args, **options):
        given = dict(zip(self.names, args, strict=False)) | options
        reads_a_count = self.reads_a_count and given.get("output_size") is None
        is_nested = execution.thread.is_inside
        with execution.inside_operator():
            for name in self.tensor_names:
                if isinstance(given[name], int | float | complex):
                    given[name] = _scalar_tensor(given[name], _tensors(given.values())[0])
            args = [given[name] for name in self.names[: len(args)]]
            if reads_a_count:
                return self._run_and_wait(given)
            if is_nested:
                return self.launch(keys, *args, **options)
            with execution.keeping_offset(given.get("generator")) if self.is_random else contextlib.nullcontext():
                result = self.launch(keys, *args, **options)
            self._compute(given, result)
            return result

    def _compute(self, given, result):
        overwritten, updated = (_tensors(map(given.get, names)) for names in (self.overwritten, self.updated))
        reads = _tensors(value for name, value in given.items() if name not in self.overwritten + self.updated)
        fresh = [] if overwritten or updated else _tensors([result])
        # The CPU writes to what it is given. Anything else that it returns is copied to what the real one returned.
        targets = [] if overwritten or updated else on_host(result if isinstance(result, list | tuple) else [result])
        arguments = {name: on_host(value) for name, value in given.items() if name != "generator"}
        generator = given.get("generator")
        if "generator" in given:
            arguments["generator"] = None

        def work():
            draws = self.is_random and (arguments.get("dropout_p") or "attention" not in self.name)
            with _seeded(execution.next_seed(generator)) if draws else contextlib.nullcontext():
                found = cpu_version(self.operator)(**arguments)
            for target, value in zip(targets, found if isinstance(found, list | tuple) else [found], strict=False):
                if isinstance(target, torch.Tensor) and isinstance(value, torch.Tensor) and target.numel():
                    _fill(target, value)

        execution.execute(self.name, work, reads, overwritten + fresh, updated)

    def _run_and_wait(self, given):
        tensors = _tensors(given.values())
        if not all(tensor.is_cuda for tensor in tensors):  # The real operator, which would say so, does not run.
            raise RuntimeError(f"Expected all tensors to be on the same device, but {self.name} got one on the host")
        execution.declare(self.name, tensors, [])
        torch.cuda.current_stream().synchronize()

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            on_host(result := torch.empty(value.shape, dtype=value.dtype, device="cuda")).copy_(value)
            return result

        found = self.operator(**{name: on_host(value) for name, value in given.items()})
        return tuple(map(to_device, found)) if isinstance(found, tuple) else to_device(found)


def _fill(target, value):
    if target.numel() != value.numel():  # CUDA pads the last dimension of some, such as attention's statistics.
        target = target[..., : value.size(-1)]
    target.copy_(value.reshape(target.shape))


@contextlib.contextmanager
def _seeded(seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
