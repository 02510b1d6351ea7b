"""The part of a tensor that one rank holds, whether or not the tensor is sharded."""

import math
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch

from devkit.core.private import fp8_master_weight

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

EXPERT_AXIS = "experts"  # the name of a mesh's expert-parallel axis


def is_dtensor(tensor: torch.Tensor) -> TypeGuard["DTensor"]:
    # DTensor takes a second to import, and none can exist before something else has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same storage and sharding, without the wrapper that float8 all-gather puts around a weight."""
    inner = fp8_master_weight(local(tensor.detach()))
    return tensor if inner is None else with_sharding_of(tensor, inner)


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor. For a sharded one that is a collective."""
    if type(tensor) is torch.Tensor:
        return tensor
    tensor = plain(tensor)
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def shard_count(tensor: torch.Tensor) -> int:
    """The number of different shards of a tensor."""
    if not is_dtensor(tensor):
        return 1
    return math.prod(
        tensor.device_mesh.size(axis) for axis, how in enumerate(tensor.placements) if not how.is_replicate()
    )


def local_region(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Where this rank's part lies in the whole.

    torch's own answer is wrong where FSDP cuts what tensor parallelism has cut unevenly, as it does a vocabulary.
    """
    region = [range(size) for size in tensor.shape]
    if not is_dtensor(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    cuts = [(axis, how) for axis, how in enumerate(tensor.placements) if hasattr(how, "dim")]
    for axis, how in sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor")):  # A strided cut was made last.
        mesh, span = tensor.device_mesh, region[how.dim]
        index, size = mesh.get_local_rank(axis), math.ceil(len(span) / mesh.size(axis))
        region[how.dim] = span[index * size : (index + 1) * size]
    return tuple(slice(span.start, span.stop) for span in region)


def expert_parallel_size(tensor: torch.Tensor) -> int | None:
    """The number of expert-parallel ranks that share a stack of experts, or None for any other tensor."""
    if is_dtensor(tensor) and EXPERT_AXIS in (names := tensor.device_mesh.mesh_dim_names or ()):
        return tensor.device_mesh.size(names.index(EXPERT_AXIS))
    return None


def with_sharding_of(other: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """`part` as this rank's share of a tensor that is cut as `other` is."""
    if not is_dtensor(other):
        return part
    return type(other).from_local(part, other.device_mesh, other.placements, shape=other.shape, stride=other.stride())


def reduce_partial(tensor: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor whose ranks each hold a term of a sum, which is a collective. Any other as it is."""
    if is_dtensor(tensor) and any(how.is_partial() for how in tensor.placements):
        return tensor.full_tensor()
    return tensor
