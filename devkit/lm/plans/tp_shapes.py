"""The arithmetic of tensor parallelism: which features of an attention or an MLP each rank works on.

A region is a module with a plan's columns and the row that they feed. Its sizes are read from the module itself,
because they may differ from block to block.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from torch import nn

from devkit.lm.plans.plan import Plan

Span = tuple[int, int]

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
KV_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "kv_heads")
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size", "attention_head_size")
_KEY_OR_VALUE = re.compile(r"(k|v|key|value|wk|wv)(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class FeatureRun:
    """A run of features that is dealt out in whole units, such as heads."""

    width: int
    units: int

    def copies(self, ranks: int) -> int:
        """How often each unit is repeated, so that the ranks can have equally many. Only KV heads need more than 1."""
        return ranks // math.gcd(self.units, ranks)

    def spans(self, rank: int, ranks: int) -> list[Span]:
        copies, size = self.copies(ranks), self.width // self.units
        if copies == 1:
            return [(rank * self.width // ranks, (rank + 1) * self.width // ranks)]
        each = self.units * copies // ranks
        units = [place // copies for place in range(rank * each, (rank + 1) * each)]
        return [(unit * size, (unit + 1) * size) for unit in units]


@dataclass(frozen=True, kw_only=True)
class Region:
    name: str  # within the block; empty where the block holds the layers itself
    module: nn.Module
    width: int  # what the row reads
    heads: int | None = None  # None for an MLP
    kv_heads: int | None = None

    def part(self, name: str, width: int) -> FeatureRun:
        """How the features of one of its layers are dealt out."""
        if self.kv_heads and _KEY_OR_VALUE.match(name.rpartition(".")[2]) and width % self.kv_heads == 0:
            return FeatureRun(width, self.kv_heads)
        return FeatureRun(width, width)

    def fused_parts(self, width: int) -> list[FeatureRun]:
        if self.heads and self.kv_heads and width == self.width + 2 * self.kv_heads * self.width // self.heads:
            shared = FeatureRun((width - self.width) // 2, self.kv_heads)
            return [FeatureRun(self.width, self.heads), shared, shared]
        count = max(width // self.width, 1)
        return [FeatureRun(width // count, width // count)] * count


def find_regions(block: nn.Module, plan: Plan) -> list[Region]:
    """The block's attentions and MLPs. `plan` has only this block's layers."""
    regions = []
    for row in plan.rows:
        name = row.rpartition(".")[0]
        module, width = block.get_submodule(name), _linear(block, row).in_features
        head_width = _first(module, _HEAD_WIDTHS)
        if not name or not head_width or width % head_width:
            regions.append(Region(name=name, module=module, width=width))
            continue
        heads, groups = width // head_width, _first(module, ("num_key_value_groups",))
        kv_heads = heads // groups if groups else _first(module, KV_HEAD_COUNTS) or heads
        regions.append(Region(name=name, module=module, width=width, heads=heads, kv_heads=kv_heads))
    return regions


def region_of(column: str, regions: Iterable[Region]) -> Region | None:
    around = [region for region in regions if not region.name or column.startswith(f"{region.name}.")]
    return max(around, key=lambda region: len(region.name), default=None)


def cutting_problem(blocks: Iterable[nn.Module], plan: Plan, ranks: int) -> str | None:
    """Why these blocks cannot be cut for so many ranks, if they cannot."""
    if not plan.rows:
        return "--tp finds no attention or MLP to cut in the model's blocks"
    for block in blocks:
        own = plan.within(block)
        for name in (*own.columns, *own.rows):
            if not isinstance(layer := block.get_submodule(name), nn.Linear):
                return f"--tp cuts linear layers, but the plan names {name}, which is a {type(layer).__name__}"
        counts = {}
        for region in find_regions(block, own):
            counts["attention heads" if region.heads else "MLP features"] = region.heads or region.width
        for name in own.columns:
            counts[f"features of {name}"] = _linear(block, name).out_features
        for name, count in counts.items():
            if count % ranks:
                division = f"{count} / {ranks} = {count / ranks:.4g}"
                return f"--tp {ranks} does not divide the model's {count} {name} ({division})"
    return None


def _linear(block: nn.Module, name: str) -> nn.Linear:
    return cast(nn.Linear, block.get_submodule(name))


def _first(module: nn.Module, names: Iterable[str]) -> int | None:
    return next((value for name in names if type(value := getattr(module, name, None)) is int), None)
