"""`torch.sim`, the counterpart of `torch.cuda`. Work is done at once, so streams and events have nothing to do."""

import contextlib
import functools
import sys

import torch
from torch.utils import backend_registration

from tests.support.simulated import operators
from tests.support.simulated.memory import NAME

IS_SUPPORTED = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@functools.cache
def install():
    """Cannot be undone, and makes this the process's accelerator, so only ranks call it."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
    operators.register()


class Event:
    def __init__(self, *_, **__): ...

    def record(self, stream=None): ...

    def wait(self, stream=None): ...

    def query(self):
        return True

    def synchronize(self): ...


class Stream:
    def __init__(self, *_, **__): ...

    def wait_stream(self, stream): ...

    def wait_event(self, event): ...

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self): ...


def current_stream(device=None):
    return Stream()


def stream(stream):
    return contextlib.nullcontext()


def device(index):
    return contextlib.nullcontext()


def synchronize(device=None): ...


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device): ...


def get_device_name(device=None):
    return "a simulated accelerator"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed(seed):
    operators.random_state.copy_(torch.tensor([seed % 2**63, 0]))


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return operators.random_state.clone().view(torch.uint8)


def set_rng_state(new_state, device=None):
    if new_state.device.type != "cpu" or new_state.dtype != torch.uint8:
        raise TypeError("RNG state must be a torch.ByteTensor")
    operators.random_state.copy_(new_state.view(torch.int64))


def max_memory_allocated(device=None):
    return 0


def reset_peak_memory_stats(device=None): ...
