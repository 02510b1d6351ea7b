"""Pretrained weights mapped from their safetensors files, so that a rank reads only the part that it keeps."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from devkit.core.errors import Refusal
from devkit.models.build import unfitting_weights, unreadable_weights, untied_weights
from devkit.models.hub import weights_folder
from devkit.models.spec import ModelSpec
from devkit.runtime.ties import tied_names


def _files_by_key(spec: ModelSpec) -> dict[str, str]:
    folder = Path(weights_folder(str(spec.source)))
    if not any(folder.glob("*.safetensors")):
        raise Refusal(f"--deferred-init reads safetensors files, and {spec.source} has none. Use --no-deferred-init.")
    try:
        index = folder / SAFE_WEIGHTS_INDEX_NAME
        is_single = (folder / SAFE_WEIGHTS_NAME).exists() or not index.exists()
        names = {SAFE_WEIGHTS_NAME} if is_single else set(json.loads(index.read_text())["weight_map"].values())
        files = [str(folder / name) for name in sorted(names)]
        return {key: file for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118
    except Exception as error:
        raise unreadable_weights(spec, error) from error


def stored_weights(template: Any, spec: ModelSpec, wanted: Callable[[str], bool]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of `template`, a model on the meta device, as stored. Each maps its file only while it is held."""
    files = _files_by_key(spec)
    aliases = {name: group for group in tied_names(template) for name in group}
    shapes = {name: list(tensor.shape) for name, tensor in template.state_dict().items()}
    keys, lacking = {}, []
    for name, shape in shapes.items():
        # Some files hold the base model alone, without its prefix.
        spellings = [key for alias in aliases.get(name, [name]) for key in (alias, alias.partition(".")[2])]
        key = next((key for key in spellings if key in files), None)
        if key is None or safe_open(files[key], "pt").get_slice(key).get_shape() != shape:
            lacking.append(name)
        elif wanted(name):
            keys[name] = key
    if lacking:
        raise unfitting_weights(spec, lacking, ", or use --no-deferred-init if transformers renames them as it loads")
    for names in tied_names(template):
        copies = [_read(files, key) for name in names for key in (name, name.partition(".")[2]) if key in files]
        if not all(torch.equal(copy, copies[0]) for copy in copies[1:]):
            raise untied_weights(spec, names)
    for name, key in keys.items():
        yield name, _read(files, key)


def _read(files: dict[str, str], key: str) -> torch.Tensor:
    return safe_open(files[key], "pt").get_tensor(key)
