"""Cuts an unmodified model into pipeline stages: a stage skips the other stages' layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.lm.engine.network import Stage, leave_with
from devkit.lm.parallel.pipeline_schedule import PipelineSchedule
from devkit.lm.plans.plan import Plan
from devkit.lm.private import strip_module

StandIns = dict[nn.Module, Callable[..., Any]]


def keep_stages(
    model: PreTrainedModel, plan: Plan, schedule: PipelineSchedule, rank: int, weight_dtype: torch.dtype
) -> list[Stage]:
    """This rank's stages. It takes the weights out of every other layer; names and layer numbers stay as they were."""
    blocks = plan.blocks_of(model)
    before = [model.get_submodule(name) for name in plan.first_stage]
    after = [*map(model.get_submodule, (plan.final_norm, *plan.last_stage)), model.get_output_embeddings()]
    inside = {module for outer in (*blocks, *after) for module in outer.modules()}
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding) and module not in inside]
    placed = {id(weight) for module in (*tables, *before, *blocks, *after) for weight in module.parameters()}
    if unplaced := [name for name, weight in model.named_parameters() if id(weight) not in placed]:
        raise Refusal(f"--pp does not know which stage should hold {unplaced[0]}. Use --dp-mode fsdp or --tp instead.")

    earlier: StandIns = {table: functools.partial(_zeros, table, weight_dtype) for table in tables}
    earlier |= dict.fromkeys(before, _pass_on)
    stand_ins = functools.partial(_stand_ins, plan, blocks, earlier, after)
    stages = [
        Stage(index, [blocks[block] for block in schedule.stages[index]], stand_ins(schedule.stages[index]))
        for index in schedule.stages_of(rank)
    ]
    for module, forward in stand_ins(schedule.blocks_of(rank)).items():
        strip_module(module)
        vars(module)["forward"] = forward
    return stages


def _stand_ins(
    plan: Plan, blocks: Sequence[nn.Module], earlier: StandIns, after: Sequence[nn.Module], kept: Sequence[int]
) -> StandIns:
    """What runs in place of each layer that the blocks `kept` do without. `earlier` is for those before all blocks."""
    stand_ins: StandIns = {block: _pass_on for index, block in enumerate(blocks[: kept[-1]]) if index not in kept}
    if kept[0]:
        stand_ins |= earlier
    if later := blocks[kept[-1] + 1 :]:
        for module in (*later, *after):
            # A norm without weights may serve before the blocks as well, and the model is left before its last use.
            if plan.decoder is not None or list(module.parameters()):
                stand_ins[module] = leave_with if plan.decoder is None else _pass_on
    return stand_ins


def _zeros(table: nn.Embedding, dtype: torch.dtype, indices: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return indices.new_zeros((), dtype=dtype).expand(*indices.shape, table.embedding_dim)


def _pass_on(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return hidden
