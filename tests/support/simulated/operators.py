"""The device's operators: the CPU's kernels, behind the checks that a GPU makes."""

import functools

import torch

from tests.support.simulated.memory import NAME, as_device, as_host, on_device, run_cpu_kernel

aten = torch.ops.aten

# A seed and an offset, like the Philox generators of GPUs. DTensor reads and writes them.
random_state = torch.zeros(2, dtype=torch.int64)

_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset", "set_.source_Tensor")
# The part of CUDA's autocast policy that language models meet.
_IN_LOW_PRECISION = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "scaled_dot_product_attention")
_IN_FP32 = (
    "layer_norm",
    "softmax.int",
    "log_softmax.int",
    "pow.Tensor_Scalar",
    "rsqrt",
    "cross_entropy_loss",
    "mse_loss",
)


def _overload(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _map(change, value):
    """torch's `tree_map` takes ten times as long as most kernels here."""
    if isinstance(value, list | tuple):
        items = [_map(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: _map(change, item) for name, item in value.items()}
    return change(value)


@functools.cache
def _is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


@functools.cache
def _takes_second_tensor(op):
    return str(op._schema.arguments[1].type) == "Tensor"


def _check_arguments(op, tensors):
    for tensor in tensors:
        # As on a GPU, a CPU tensor with no dimensions counts as a number.
        if not on_device(tensor) and tensor.dim() > 0:
            raise RuntimeError(f"{op} got a tensor on {tensor.device} beside tensors on {NAME}.")


def _draw(op, *args, **kwargs):
    seed, offset = random_state.tolist()
    random_state[1] += 4
    host_state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((seed, offset)) % 2**63)
    try:
        return op(*args, **kwargs)
    finally:
        torch.set_rng_state(host_state)


def _run(op, *args, **kwargs):
    tensors, originals, is_random = [], {}, _is_random(op)

    def to_host(value):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        if not on_device(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        # An empty tensor may be an `out` argument, which the kernel must be able to resize.
        alias = as_host(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype, device="cpu")
        originals[id(alias)] = value, alias
        return alias

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in originals:
            return as_device(value)
        original = originals[id(value)][0]
        return original if original.shape == value.shape else original.set_(as_device(value))

    args, kwargs = _map(to_host, (args, kwargs))
    _check_arguments(op, tensors)
    if len(args) > 1 and type(args[1]) in (int, float) and _takes_second_tensor(op):
        op = op.overloadpacket  # On its way here a wrapped number became a Python one, which needs another overload.
    kernel = functools.partial(_draw, op) if is_random else op
    return _map(to_device, kernel(*args, **kwargs))


def _copy(source, target, non_blocking=False):
    as_host(target).copy_(as_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != tuple(size):
        tensor.set_(torch.empty(size, dtype=tensor.dtype, device=tensor.device))
    return tensor


def _resize_storage(storage, size):
    """FSDP frees and refills storage in place. Here it stays, and reads as NaN once it has been freed."""
    if storage.device.type != NAME:
        return torch._C.StorageBase.resize_(storage, size)
    if size == 0:
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
        alias.fill_(0xFF)
    return storage


def _autocast(op, low, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if low else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = _map(lambda x: x.to(dtype) if on_device(x) and x.is_floating_point() else x, (args, kwargs))
        return op(*args, **kwargs)


def _has_own_cpu_kernel(name):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return has_kernel("CPU") and any(has_kernel(f"CompositeExplicitAutograd{kind}") for kind in ("", "NonFunctional"))


@functools.cache
def register():
    """Returns the libraries, whose kernels last for as long as they do."""
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(_run, "PrivateUse1")
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    # Left to the fallback, these would run as torch's generic compositions, which round differently.
    kernels = {name: functools.partial(_run, _overload(name)) for name in names if _has_own_cpu_kernel(f"aten::{name}")}
    kernels |= {name: functools.partial(run_cpu_kernel, _overload(name)) for name in _VIEWS}
    kernels |= {"_copy_from": _copy, "resize_": _resize, "record_stream": lambda *_: None}
    kernels["_has_compatible_shallow_copy_type"] = lambda *_: True  # for `weight.data = weight.to(device)`
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")

    for name in _IN_LOW_PRECISION + _IN_FP32:
        cast = functools.partial(_autocast, _overload(name), name in _IN_LOW_PRECISION)
        library.impl(name, cast, "AutocastPrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch.UntypedStorage.resize_ = _resize_storage
    return everything, library
