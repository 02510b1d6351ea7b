"""Muon for the groups that say so, and AdamW for the others, as one optimizer."""

from collections.abc import Callable, Mapping
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from devkit.core.messages import say
from devkit.core.shards import expert_parallel_size, plain
from devkit.optim.adamw import adamw_step, first_state, own_part
from devkit.optim.orthogonalise import Team
from devkit.optim.private import declare_grad_scale, foreach_add_, foreach_mul_

MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """Muon with AdamW. Its updates are scaled to the size of AdamW's, so one rate and one weight decay serve both."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        fused: bool,
        team: dist.ProcessGroup | None,
        expert_team: dist.ProcessGroup | None = None,
        dtype: torch.dtype,
        stacks: Mapping[nn.Parameter, int] | None = None,
    ) -> None:
        """`team` shares the orthogonalisation out, and `dtype` is its arithmetic's.

        Experts that have a mesh of their own stay among the ranks that hold them, their `expert_team`.
        `stacks` are the weights that hold several experts' matrices, with their number.
        """
        defaults = {"lr": lr, "betas": betas, "eps": eps, "fused": fused, "momentum": MOMENTUM, "muon": False}
        super().__init__(groups, defaults | {"weight_decay": 0.0})
        self._teams: list[Team | None] = []
        for group in self.param_groups:
            ranks = team if expert_parallel_size(group["params"][0]) is None else expert_team
            self._teams.append(Team(group["params"], ranks, dtype, stacks or {}) if group["muon"] else None)
        declare_grad_scale(self, fused)

    def count_faulty_exchanges(self) -> int:
        """How many of this rank's trial exchanges go wrong. All ranks call it together."""
        return sum(not team.exchanges_rightly() for team in self._teams if team)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Release 0.2 left some families' experts to AdamW. Their momentum goes on from its mean gradient."""
        super().load_state_dict(state_dict)
        states = [self.state[weight] for group in self.param_groups if group["muon"] for weight in group["params"]]
        if outdated := [state for state in states if "exp_avg" in state]:
            say("note: AdamW has trained this run's experts so far. From here on Muon does.")
        for state in outdated:
            momentum = plain(state["exp_avg"]) / (1 - MOMENTUM)
            state.clear()
            state["momentum_buffer"] = momentum

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        scale, skip = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group, team in zip_longest(self.param_groups, self._teams):
            if team:
                self._muon_step(group, team, scale, skip)
            else:
                self._adamw_step(group)
        return loss

    def _muon_step(
        self, group: dict[str, Any], team: Team, scale: torch.Tensor | None, skip: torch.Tensor | None
    ) -> None:
        for weight in group["params"]:
            if weight.grad is None:  # The team's exchanges have a place for each.
                weight.grad = torch.zeros_like(weight)
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(plain(weight))
        weights = [own_part(weight) for weight in group["params"]]
        updates = [own_part(weight.grad) for weight in group["params"]]  # The gradients become the updates in place.
        momenta = [own_part(self.state[weight]["momentum_buffer"]) for weight in group["params"]]
        # A step that is skipped does all the same work, with factors that leave everything as it was.
        taken = weights[0].new_ones(()) if skip is None else 1 - skip
        for update in updates:
            update.nan_to_num_(0, 0, 0)
        foreach_mul_(updates, taken if scale is None else (taken / scale).nan_to_num(0, 0, 0))
        foreach_mul_(momenta, 1 - taken + taken * group["momentum"])
        foreach_add_(momenta, updates)
        foreach_add_(updates, momenta, alpha=group["momentum"])  # Nesterov's look ahead
        team.orthogonalise(updates)
        foreach_mul_(updates, taken * group["lr"])
        foreach_mul_(weights, 1 - taken * (group["lr"] * group["weight_decay"]))
        foreach_add_(weights, updates, alpha=-1)

    def _adamw_step(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = first_state(group, plain(weight))
        adamw_step(self, group, weights)
