"""The part of a tensor that one rank holds, whether or not the tensor is sharded."""

import math
import sys
from typing import Any

import torch

HOLDERS = "experts"  # the axis of a mesh along which ranks hold different experts, each of them whole


def _is_sharded(tensor: torch.Tensor) -> bool:
    # DTensor takes a second to import, and none can exist before something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if _is_sharded(tensor) else tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same storage and sharding, without the wrapper that float8 all-gather puts around a weight."""
    inner = getattr(local(tensor.detach()), "_tensor", None)
    return tensor if inner is None else with_sharding_of(tensor, inner)


def whole(tensor: Any) -> torch.Tensor:
    """All of a tensor. For a sharded one that is a collective."""
    tensor = plain(tensor)
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def shard_count(tensor: Any) -> int:
    """Into how many different parts a tensor is cut."""
    if not _is_sharded(tensor):
        return 1
    return math.prod(
        tensor.device_mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()
    )


def local_region(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole.

    torch's own answer is wrong where FSDP cuts what tensor parallelism has cut unevenly, as it does a vocabulary.
    """
    region = [range(size) for size in tensor.shape]
    cuts = (
        [(axis, how) for axis, how in enumerate(tensor.placements) if hasattr(how, "dim")]
        if _is_sharded(tensor)
        else []
    )
    for axis, how in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):  # A strided cut was made last.
        mesh, span = tensor.device_mesh, region[how.dim]
        index, size = mesh.get_local_rank(axis), math.ceil(len(span) / mesh.size(axis))
        region[how.dim] = span[index * size : (index + 1) * size]
    return tuple(slice(span.start, span.stop) for span in region)


def holder_count(tensor: Any) -> int | None:
    """Among how many ranks a stack of experts is shared out, or None for a tensor that is not on such a mesh."""
    names = tensor.device_mesh.mesh_dim_names or () if _is_sharded(tensor) else ()
    return tensor.device_mesh.size(names.index(HOLDERS)) if HOLDERS in names else None


def with_sharding_of(other: Any, part: torch.Tensor) -> torch.Tensor:
    """`part` as this rank's share of a tensor that is cut as `other` is."""
    if not _is_sharded(other):
        return part
    layout = {"shape": other.shape, "stride": other.stride()}
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part, other.device_mesh, other.placements, **layout
    )


def settled(tensor: Any) -> torch.Tensor:
    """The whole of a tensor whose ranks each hold a term of a sum, which is a collective. Any other as it is."""
    is_partial = _is_sharded(tensor) and any(how.is_partial() for how in tensor.placements)
    return tensor.full_tensor() if is_partial else tensor
