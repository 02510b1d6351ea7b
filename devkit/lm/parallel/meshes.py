"""The groups of ranks that a layout needs."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from devkit.config.layout import Coordinates, Layout
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class Meshes:
    """A layout's meshes and process groups. An axis that is not in use is None."""

    layout: Layout
    at: Coordinates  # this rank's place
    fsdp: DeviceMesh | None = None
    tp: DeviceMesh | None = None
    replicas: dist.ProcessGroup | None = None  # the ranks with the same weights, where FSDP does not look after them
    cp: dist.ProcessGroup | None = None
    pp: dist.ProcessGroup | None = None


def create_meshes(rt: Runtime, layout: Layout) -> Meshes:
    fsdp = tp = replicas = cp = pp = None
    if layout.replicas == rt.world_size:
        replicas = dist.group.WORLD if rt.world_size > 1 else None
    else:
        whole = _mesh(rt, pp=layout.pp, replicate=layout.replicas, shard=layout.shards, tp=layout.tp)
        if layout.shards > 1:
            fsdp = whole[("replicate", "shard") if layout.replicas > 1 else "shard"]
        elif layout.replicas > 1:
            replicas = whole["replicate"].get_group()
        tp = whole["tp"] if layout.tp > 1 else None
        pp = whole["pp"].get_group() if layout.pp > 1 else None
    if layout.cp > 1:
        cp = _mesh(rt, others=layout.pp * layout.dp, cp=layout.cp, tp=layout.tp)["cp"].get_group()
    return Meshes(layout=layout, at=layout.coordinates(rt.rank), fsdp=fsdp, tp=tp, replicas=replicas, cp=cp, pp=pp)


def _mesh(rt: Runtime, **sizes: int) -> DeviceMesh:
    used = {axis: size for axis, size in sizes.items() if size > 1}
    return rt.backend.create_mesh(tuple(used.values()), tuple(used))
