"""Carries what rank 0's function returned to the other processes."""

import io

import cloudpickle
import torch

from devkit.core.errors import summarise
from devkit.core.messages import say


def pack(result: object) -> bytes | None:
    """None for None, and for what cannot travel: the job's work is done, so that must not fail it."""
    if result is None:
        return None
    try:
        torch.save(result, buffer := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:
        say(f"note: launch returns None, since the result cannot be pickled ({summarise(error)}).", stderr=True)
        return None
    return buffer.getvalue()


def unpack(packed: bytes | None) -> object:
    """Tensors come to the host, since the receiver may have no device, or another one."""
    try:
        return None if packed is None else torch.load(io.BytesIO(packed), map_location="cpu", weights_only=False)
    except Exception as error:  # DDP's wrapper, for one, needs its process group.
        say(f"note: launch returns None, since the result cannot be unpickled ({summarise(error)}).", stderr=True)
        return None
