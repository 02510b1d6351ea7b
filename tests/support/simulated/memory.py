"""Device tensors are ordinary tensors whose storage is host memory under another device's name."""

import ctypes

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

NAME = "sim"
_HOST = torch.device("cpu")
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_DLPACK_EXTENSION_DEVICE = 12  # which torch reads as its PrivateUse1 device

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_device(value):
    # A device's type is a new string each time, which is slow.
    return isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta


def run_cpu_kernel(op, *args, **kwargs):
    """For operators that only rearrange sizes and strides, and so work on any device's tensor."""
    return op.redispatch(_CPU_KERNEL, *args, **kwargs)


def as_host(tensor):
    """The same memory as a CPU tensor, valid while `tensor` lives."""
    if not on_device(tensor):
        return tensor.detach()
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _HOST, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=_HOST)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_device(tensor):
    """Hand a CPU tensor's memory over to the device."""
    if tensor.dtype == torch.float64:
        raise RuntimeError("The simulated device has no float64.")
    if tensor.untyped_storage().nbytes() == 0:
        memory = torch.empty(1, dtype=tensor.dtype, device=_HOST)
    else:
        memory = torch.empty(0, dtype=tensor.dtype, device=_HOST).set_(tensor.untyped_storage())
    capsule = to_dlpack(memory)
    # A DLTensor begins with its data pointer, then its device's type and index.
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    device[:] = _DLPACK_EXTENSION_DEVICE, 0
    result = from_dlpack(capsule)
    return run_cpu_kernel(
        torch.ops.aten.as_strided.default, result, tensor.shape, tensor.stride(), tensor.storage_offset()
    )
