"""The recipes' optimizer, and its parameter groups."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from backends.base import Backend
from devkit.config.layout import Layout, team_copies
from devkit.config.options import OptimizerOptions
from devkit.core.errors import Refusal
from devkit.optim.adamw import ShardedAdamW
from devkit.optim.muon import Muon
from devkit.optim.schedule import PEAK, Schedule
from devkit.runtime.blocks import find_blocks

Group = dict[str, Any]  # torch's parameter group

_EPS = 1e-8


class Trainable(Protocol):
    """What `devkit.prepare_model` returns, as far as an optimizer needs it."""

    @property
    def module(self) -> nn.Module: ...

    @property
    def backend(self) -> Backend: ...

    def parameters(self) -> Iterable[nn.Parameter]: ...

    def expert_matrices(self) -> Mapping[nn.Parameter, int]: ...


def build_optimizer(model: Trainable, settings: OptimizerOptions) -> torch.optim.Optimizer:
    """The optimizer that --optimizer names, over every trainable parameter, with weight decay on the matrices."""
    kinds = defaultdict(list)
    for weight in model.parameters():
        # One fused call cannot mix meshes, nor sharded tensors with plain ones.
        kinds[weight.dim() >= 2, getattr(weight, "device_mesh", None)].append(weight)
    lr = Schedule.of(settings).learning_rate(1)
    groups = [
        {"params": weights, "lr": lr, PEAK: settings.lr, "weight_decay": settings.weight_decay if is_matrix else 0.0}
        for (is_matrix, _), weights in kinds.items()
    ]
    return OPTIMIZERS[settings.optimizer].build(groups, model, settings)


def _adamw(groups: list[Group], model: Trainable, settings: OptimizerOptions) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"betas": settings.betas, "eps": _EPS, "fused": model.backend.fuses_optimizer() or None}
    layout = Layout.of(settings, dist.get_world_size()) if settings.shard_optimizer else Layout()
    if layout.moment_shards == 1:
        return torch.optim.AdamW(groups, **options)
    team = _team(model.backend, layout.moment_shards, stride=1)
    assert team is not None
    return ShardedAdamW(groups, DeviceMesh.from_group(team, model.backend.device_type), **options)


def _muon(groups: list[Group], model: Trainable, settings: OptimizerOptions) -> torch.optim.Optimizer:
    backend, layout = model.backend, Layout.of(settings, dist.get_world_size())
    matrices = _linear_weights(model.module) | set(stacks := model.expert_matrices())
    if not matrices:
        raise Refusal("--optimizer muon is for the matrices in a model's blocks, and this one has none. Use adamw.")
    split = [
        group | {"params": weights, "muon": is_muon}
        for group in groups
        for is_muon in (False, True)
        if (weights := [weight for weight in group["params"] if (weight in matrices) == is_muon])
    ]
    precision = backend.choose_precision(settings.precision)
    is_bf16 = precision == "bf16" and backend.precision_support(precision).level == "native"
    options: dict[str, Any] = {"dtype": torch.bfloat16 if is_bf16 else torch.float32, "lr": groups[0]["lr"]}
    options["team"] = _team(backend, team_copies(layout.replicas) * layout.shards * layout.tp, stride=1)
    if experts := getattr(model, "expert_ranks", None):
        options["expert_team"] = _team(backend, team_copies(experts.replicas) * experts.shards, stride=experts.ep_size)
    muon = Muon(split, betas=settings.betas, eps=_EPS, fused=backend.fuses_optimizer(), stacks=stacks, **options)
    dist.all_reduce(faults := torch.tensor([muon.count_faulty_exchanges()], device=backend.device))
    if faults.item():
        raise Refusal(
            "--optimizer muon sends matrices between the ranks by all-to-all, and here that returns other values than "
            "were sent. Update the collective library and the driver, or use --optimizer adamw."
        )
    return muon


class OptimizerKind(NamedTuple):
    build: Callable[[list[Group], Trainable, OptimizerOptions], torch.optim.Optimizer]
    matrix_moments: int  # the fp32 values of state for each weight of a block's matrix, for estimates of memory


# To add one, give it a line here, and its name to `optimizer` in config/options.py.
OPTIMIZERS = {"adamw": OptimizerKind(_adamw, matrix_moments=2), "muon": OptimizerKind(_muon, matrix_moments=1)}


def _linear_weights(model: nn.Module) -> set[torch.Tensor]:
    """The weights of the blocks' linear maps. Not tables, convolutions or a state space's rates."""
    layers = [layer for block in find_blocks(model).values() for layer in block.modules()]
    weights = [dict(layer.named_parameters(recurse=False)) for layer in layers if not isinstance(layer, nn.Embedding)]
    return {own["weight"] for own in weights if "weight" in own and own["weight"].dim() == 2}


def _team(backend: Backend, size: int, *, stride: int) -> dist.ProcessGroup | None:
    """So many ranks, `stride` apart, that hold one or several whole copies of the weights."""
    world_size = dist.get_world_size()
    if size in (1, world_size):
        return dist.group.WORLD if size > 1 else None
    axes = {"teams": world_size // (size * stride), "team": size, "between": stride}
    axes = {axis: count for axis, count in axes.items() if count > 1}
    return backend.create_mesh(tuple(axes.values()), tuple(axes))["team"].get_group()
