"""Takes a state dict apart into tensors and JSON, and puts it together again. No pickle, so loading runs no code.

What JSON lacks is written as a table with the key "$", which names its kind.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from devkit.core.errors import Refusal

_KIND = "$"
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "bytes": bytes.fromhex,
    "path": Path,
    "device": torch.device,
    "dtype": {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}.__getitem__,
}

# Given an entry's name, whether it was on the host, and what stands in its place now: the tensor that will hold it.
TensorSource = Callable[[str, bool, Any], torch.Tensor]


class Encoder:
    """Collects the tensors of what it encodes, by their paths. One that has several paths is kept under the first."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            return {_KIND: "scalar", "dtype": value.dtype.str, "value": self.encode(value.item(), path)}
        if isinstance(value, float) and not math.isfinite(value):
            return {_KIND: "float", "text": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return {_KIND: "tensor", "entry": self._keep(value, path), "host": value.device.type == "cpu"}
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OV":
            data = torch.from_numpy(value.flatten().view(np.uint8))
            return {_KIND: "array", "entry": self._keep(data, path), "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._encode_collection(value, path)
        if isinstance(value, bytes):
            return {_KIND: "bytes", "text": value.hex()}
        for kind, python_type in (("path", Path), ("device", torch.device), ("dtype", torch.dtype)):
            if isinstance(value, python_type):
                return {_KIND: kind, "text": str(value)}
        raise Refusal(
            f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. Have state_dict() return dense "
            "tensors, arrays, numbers and text, in dicts, lists and tuples."
        )

    def _keep(self, tensor: torch.Tensor, path: str) -> str:
        if id(tensor) not in self._names:
            while path in self.tensors:  # The keys 1 and "1" make the same path.
                path += "'"
            self._names[id(tensor)], self.tensors[path] = path, tensor
        return self._names[id(tensor)]

    def _encode_mapping(self, mapping: Mapping, path: str) -> Any:
        kind = next((name for name, python_type in _MAPPINGS.items() if isinstance(mapping, python_type)), "dict")
        items = [(self.encode(key, path), self.encode(item, f"{path}.{key}")) for key, item in mapping.items()]
        if kind == "dict" and all(isinstance(key, str) and key != _KIND for key in mapping):
            return dict(items)
        return {_KIND: kind, "items": items}

    def _encode_collection(self, collection: Any, path: str) -> Any:
        items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(collection)]
        if isinstance(collection, list):
            return items
        if isinstance(collection, deque):
            return {_KIND: "deque", "items": items, "maxlen": collection.maxlen}
        kind = next(name for name, python_type in _COLLECTIONS.items() if isinstance(collection, python_type))
        return {_KIND: kind, "items": items}


def decode(stored: Any, current: Any, tensor: TensorSource) -> Any:
    """The value that was encoded. `current` is what stands in its place now. Tensors may be filled afterwards."""
    if isinstance(stored, list):
        return [decode(item, _child(current, index), tensor) for index, item in enumerate(stored)]
    if not isinstance(stored, dict):
        return stored
    kind = stored.get(_KIND)
    if kind is None:
        return {key: decode(item, _child(current, key), tensor) for key, item in stored.items()}
    if kind == "tensor":
        return tensor(stored["entry"], stored["host"], current)
    if kind == "array":
        return tensor(stored["entry"], True, None).numpy().view(stored["dtype"]).reshape(stored["shape"])
    if kind == "scalar":
        return np.dtype(stored["dtype"]).type(decode(stored["value"], None, tensor))
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](stored["text"])
    if kind in _MAPPINGS:
        items = [(decode(key, None, tensor), item) for key, item in stored["items"]]
        return _MAPPINGS[kind]({key: decode(item, _child(current, key), tensor) for key, item in items})
    decoded = decode(stored["items"], current, tensor)
    return deque(decoded, stored["maxlen"]) if kind == "deque" else _COLLECTIONS[kind](decoded)


def _child(current: Any, key: Any) -> Any:
    if isinstance(current, Mapping):
        return current.get(key)
    if isinstance(current, list | tuple | deque) and isinstance(key, int) and key < len(current):
        return current[key]
    return None
