"""The tensors in a model's folder, under the names that they are stored by. Each is mapped only while it is held."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import safe_open

from devkit.core.errors import Refusal
from devkit.models.config.hub import list_weight_files, weights_folder
from devkit.models.config.quantised import block_shape, cannot_dequantise, spread
from devkit.models.weights.nf4 import read_4_bit

_DIGEST_VERSION, _VALUES_AT_ONCE = "2:", 2**18
_BESIDE_4_BIT = [f"{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map")]
_BESIDE_4_BIT += [f"quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
_digests: dict[tuple[object, ...], str] = {}  # A run asks at its start and for each export. Files are read once.


def unreadable_weights(source: str, error: Exception) -> Refusal:
    cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return Refusal(f"The weights of {source} cannot be loaded: {cause}. Check them, or drop --pretrained.")


class WeightFiles:
    def __init__(self, source: str) -> None:
        self.source = source
        self.has_8_bit_weights = False
        self._places: dict[str, Path | torch.Tensor] = {}
        folder = Path(weights_folder(source))
        try:
            self._files = list_weight_files(folder.absolute())
            for file in self._files:
                self._add(file)
        except Exception as error:  # Each format's reader has errors of its own.
            raise unreadable_weights(source, error) from error

    def _add(self, file: Path) -> None:
        if file.suffix == ".safetensors":
            opened = safe_open(file, "pt")
            keys = opened.keys()
            self._places |= dict.fromkeys(keys, file)
            eight_bit = [key for key in keys if opened.get_slice(key).get_dtype().startswith(("I8", "U8", "F8"))]
        else:
            from transformers.modeling_utils import load_state_dict

            self._places |= (tensors := load_state_dict(file))
            eight_bit = [key for key, tensor in tensors.items() if tensor.element_size() == 1]
        self.has_8_bit_weights |= any(key.endswith("weight") for key in eight_bit)

    def keys(self) -> list[str]:
        """The tensors' names. An MXFP4 weight, which is stored in two parts, is listed by its own."""
        return [
            key.removesuffix("_blocks") if self._is_mxfp4(key.removesuffix("_blocks")) else key for key in self._places
        ]

    def _is_mxfp4(self, key: str) -> bool:
        return f"{key}_blocks" in self._places and f"{key}_scales" in self._places

    def is_from_bitsandbytes(self, key: str) -> bool:
        """Whether the weight is in bitsandbytes' 4 or 8 bits."""
        return f"{key}.absmax" in self._places or f"{key.removesuffix('weight')}SCB" in self._places

    def read(self, key: str) -> torch.Tensor:
        place = self._places[key]
        return place if isinstance(place, torch.Tensor) else safe_open(place, "pt").get_tensor(key)

    def read_dequantised(self, key: str, quantisation: Mapping[str, Any] | None) -> torch.Tensor:
        if self._is_mxfp4(key):
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            return convert_moe_packed_tensors(self.read(f"{key}_blocks"), self.read(f"{key}_scales"))
        tensor = self.read(key)
        if f"{key}.absmax" in self._places:
            parts = {part: self.read(f"{key}.{part}") for part in _BESIDE_4_BIT if f"{key}.{part}" in self._places}
            try:
                return read_4_bit(tensor, parts)
            except (ValueError, KeyError, RuntimeError) as error:
                raise cannot_dequantise(self.source, f"what describes {key} is damaged ({error!r})") from error
        if self.is_from_bitsandbytes(key):
            return tensor * self.read(f"{key.removesuffix('weight')}SCB").float().unsqueeze(1) / 127
        if tensor.element_size() > 1 or tensor.dtype == torch.bool:
            return tensor
        scale = next((self.read(name) for name in (f"{key}_scale_inv", f"{key}_scale") if name in self._places), None)
        if scale is None and not (quantisation if tensor.is_floating_point() else key.endswith("weight")):
            return tensor  # a buffer of bytes, or plain FP8 numbers
        if scale is None or not scale.is_floating_point() or f"{key}_g_idx" in self._places:
            raise cannot_dequantise(self.source, f"{key} is {tensor.dtype}, with no plain scale beside it")
        block, values = block_shape(quantisation or {}), tensor.float()
        try:
            if f"{key}_zero_point" in self._places:
                values -= spread(self.read(f"{key}_zero_point"), tensor.shape, block)
            return values.mul_(spread(scale, tensor.shape, block))
        except (ValueError, IndexError, RuntimeError) as error:
            raise cannot_dequantise(self.source, f"the scales of {key} do not fit it ({error})") from error

    def digest(self) -> str:
        """A hash of every value, however they are cut into files."""
        state = tuple((file, file.stat().st_size, file.stat().st_ctime_ns) for file in self._files)
        if state not in _digests:
            digest = xxhash.xxh3_128()
            for key in sorted(self._places):
                digest.update(key.encode())
                for values in self.read(key).reshape(-1).split(_VALUES_AT_ONCE):
                    digest.update(values.float().numpy().data)
            _digests[state] = _DIGEST_VERSION + digest.hexdigest()
        return _digests[state]

    def has_digest(self, stored: str) -> bool:
        """Whether a run that stored this digest began with these weights. Release 0.2's covers some rows of each."""
        if stored.startswith(_DIGEST_VERSION):
            return stored == self.digest()
        digest = xxhash.xxh3_128()
        for key in sorted(self._places):
            rows = torch.atleast_1d(self.read(key))
            digest.update(key.encode())
            digest.update(rows[:: math.ceil(rows.numel() / 2**20) or 1].float().contiguous().flatten().numpy().data)
        return stored == digest.hexdigest()
