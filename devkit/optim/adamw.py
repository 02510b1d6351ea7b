"""AdamW on the rows that a rank holds, and an AdamW whose moments and work the replicas of a model share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.optim.adamw import adamw

from devkit.core.collectives import all_gather_single
from devkit.core.errors import Refusal
from devkit.core.shards import is_dtensor, local, local_region, plain

MOMENTS = ("exp_avg", "exp_avg_sq")


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    return local(plain(tensor).detach())


def adamw_step(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    weights: Sequence[torch.Tensor],
    rows: Callable[[torch.Tensor], slice] | None = None,
) -> None:
    """Update weights that have gradients and state, or only the `rows` of each for which this rank has moments."""

    def part(weight: torch.Tensor, tensor: Any) -> torch.Tensor:
        return own_part(tensor)[rows(weight) if rows else ...]

    if group.get("amsgrad"):
        raise Refusal("This optimizer has no amsgrad. Build a torch.optim.AdamW of your own for that group.")
    states = [optimizer.state[weight] for weight in weights]
    adamw(
        [part(weight, weight) for weight in weights],
        [part(weight, weight.grad) for weight in weights],
        [own_part(state["exp_avg"]) for state in states],
        [own_part(state["exp_avg_sq"]) for state in states],
        [],
        [state["step"] for state in states],
        fused=group["fused"] or None,
        grad_scale=getattr(optimizer, "grad_scale", None),
        found_inf=getattr(optimizer, "found_inf", None),
        amsgrad=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group.get("maximize", False),
    )


def first_state(group: dict[str, Any], like: torch.Tensor) -> dict[str, torch.Tensor]:
    step = torch.zeros((), device=like.device if group["fused"] else "cpu")
    return {"step": step} | {name: torch.zeros_like(like) for name in MOMENTS}


class ShardedAdamW(torch.optim.AdamW):
    """Each rank of `mesh` updates some rows of every replicated matrix, and gathers the other rows from the others.

    torch's ZeroRedundancyOptimizer deals out whole weights, which leaves one rank with the embedding, and it has no
    state dict until one rank has collected all of it.
    """

    def __init__(self, groups: list[dict[str, Any]], mesh: DeviceMesh, **options: Any) -> None:
        super().__init__(groups, **options)
        self._mesh = mesh
        for group in self.param_groups:  # Now, so that a checkpoint is read into the shards.
            for weight in group["params"]:
                self._lay_out_state(group, weight)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            for weight in weights:
                self._lay_out_state(group, weight)
            shared = list(filter(_is_shared, weights))
            adamw_step(self, group, [weight for weight in weights if not _is_shared(weight)])
            adamw_step(self, group, shared, self._own_rows)
            for weight in shared:
                self._gather(weight)
        return loss

    @torch.no_grad()
    def _lay_out_state(self, group: dict[str, Any], weight: torch.Tensor) -> None:
        if not self.state[weight]:
            self.state[weight] = first_state(group, plain(weight))
        state = self.state[weight]
        for name in MOMENTS:
            if _is_shared(weight) and not is_dtensor(state[name]):  # It is new, or from another AdamW's state dict.
                own = self._parts(state[name])[self._mesh.get_local_rank()].clone()
                state[name] = DTensor.from_local(
                    own, self._mesh, [Shard(0)], shape=weight.shape, stride=weight.stride()
                )

    def _own_rows(self, weight: torch.Tensor) -> slice:
        return local_region(self.state[weight]["exp_avg"])[0]

    def _parts(self, whole: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's rows, as DTensor cuts them: the last ranks may have fewer, or none."""
        size = -(-len(whole) // self._mesh.size())
        return [whole[rank * size : (rank + 1) * size] for rank in range(self._mesh.size())]

    def _gather(self, weight: torch.Tensor) -> None:
        parts, group = self._parts(weight), self._mesh.get_group()
        if len(weight) % len(parts) == 0:
            all_gather_single(weight, parts[group.rank()].clone(), group=group)
            return
        for owner, part in zip(dist.get_process_group_ranks(group), parts, strict=True):
            if len(part):
                dist.broadcast(part, owner, group)


def _is_shared(weight: torch.Tensor) -> bool:
    """A vector is not worth a collective."""
    return weight.dim() > 1 and weight.is_contiguous() and not is_dtensor(weight)
