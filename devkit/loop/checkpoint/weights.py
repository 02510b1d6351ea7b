"""Takes one module's weights out of the checkpoint of a loop of your own, in one process."""

import functools
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from devkit.core import durable
from devkit.core.errors import Failure, Refusal
from devkit.loop.checkpoint.entries import MAIN_MODEL, RESERVED
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.storage import TensorReader
from devkit.loop.checkpoint.tree import decode


def read_state(checkpoint: Checkpoint, name: str | None) -> Any:
    """The state dict that the loop's state had under this name: by default `model`, or else its first entry."""
    values = checkpoint.manifest["values"]
    names = [key for key in values if "." not in key and key not in RESERVED and values[key]]
    if name is None and names:
        name = MAIN_MODEL if MAIN_MODEL in names else names[0]
    if name not in names:
        raise Refusal(f"{checkpoint.path} holds no {name or 'model'}. Give --name with one of: {', '.join(names)}.")
    read = functools.cache(TensorReader(checkpoint).read)  # Tied weights stay tied.
    return decode(values[name], None, lambda entry, *_: read(entry))


def export_state(checkpoint: Checkpoint, name: str | None, out: Path) -> None:
    """Write an entry to a .pt or a .safetensors file, or to model.safetensors in a folder."""
    state, suffix = read_state(checkpoint, name), out.suffix.lower()
    is_torch = suffix in (".pt", ".pth")
    if not is_torch and not (isinstance(state, dict) and all(isinstance(v, torch.Tensor) for v in state.values())):
        raise Refusal(f"safetensors holds tensors alone, and this state has other values. Name a .pt file, not {out}.")
    path = out if is_torch or suffix == ".safetensors" else out / "model.safetensors"
    try:
        path.parent.mkdir(exist_ok=True)
        with durable.staging(path) as staged:
            if is_torch:
                with staged.open("wb") as file:
                    torch.save(state, file)
            else:
                save_file({key: tensor.clone() for key, tensor in state.items()}, staged)  # It refuses tied tensors.
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Failure(f"{path} could not be written: {durable.explain(error)}. Make room, and try again.") from None
