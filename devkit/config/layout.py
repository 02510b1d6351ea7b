"""How a job's ranks are shared among the axes, and whether a batch can be cut that way."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from devkit.config.options import LayoutOptions
from devkit.core.errors import Refusal, option

T = TypeVar("T", bound=LayoutOptions)

_USUAL_RANKS_PER_NODE = 8
_MODEL_AXES = ("tp", "cp", "pp", "ep")


class LayoutRefusal(Refusal):
    """Keeps the cause apart from the advice, for a caller that knows more and can advise better."""

    def __init__(self, setting: str, cause: str, advice: str) -> None:
        super().__init__(cause + advice)
        self.setting, self.cause = setting, cause


class Coordinates(NamedTuple):
    """One rank's index on each axis. Neighbouring ranks differ in the last, which talks the most."""

    pp: int
    dp: int
    cp: int
    tp: int


class ExpertRanks(NamedTuple):
    """How one pipeline stage's ranks hold an MoE model's experts. Neighbouring ranks differ in the last."""

    replicas: int
    shards: int  # that FSDP cuts one rank's experts into
    ep_size: int  # ranks that each have other experts, and exchange tokens


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


def team_copies(replicas: int) -> int:
    """How many replicas share an optimizer's work. Beyond a node's worth, repeating it is faster than sending it."""
    return max(count for count in divisors(replicas) if count <= _USUAL_RANKS_PER_NODE)


@dataclass(frozen=True, kw_only=True)
class Layout:
    dp: int = 1
    dp_shard: int = 1  # data-parallel ranks that share one copy of the weights
    tp: int = 1
    cp: int = 1
    pp: int = 1
    ep: int = 1  # of the data-parallel ranks
    dp_mode: str = "ddp"
    shard_optimizer: bool = False

    @classmethod
    def of(cls, settings: LayoutOptions, world_size: int) -> "Layout":
        dp = _data_ranks(settings, world_size)
        shard = _shard_ranks(settings, dp)
        _check_expert_ranks(settings, dp)
        sizes = {axis: getattr(settings, axis) for axis in _MODEL_AXES}
        return cls(
            dp=dp, dp_shard=shard, dp_mode=settings.dp_mode, shard_optimizer=bool(settings.shard_optimizer), **sizes
        )

    @property
    def shards(self) -> int:
        """Into how many parts FSDP cuts each weight. Context-parallel ranks hold the same weights, so they join in."""
        return 1 if self.dp_mode == "ddp" else self.dp_shard * self.cp

    @property
    def replicas(self) -> int:
        return self.dp * self.cp // self.shards

    @property
    def moment_shards(self) -> int:
        """How many replicas share one copy of AdamW's moments. Where weights are cut, their moments are cut alike."""
        return team_copies(self.replicas) if self.shard_optimizer and self.shards * self.tp == 1 else 1

    def expert_ranks(self, experts: int) -> ExpertRanks:
        """Each rank of a stage brings other tokens to the experts, so tensor-parallel ranks can hold some too."""
        ep_size = self.ep * math.gcd(self.tp, experts // self.ep)
        shards = 1 if self.shards == 1 else math.lcm(self.shards * self.tp, ep_size) // ep_size
        return ExpertRanks(self.dp * self.cp * self.tp // (shards * ep_size), shards, ep_size)

    def coordinates(self, rank: int) -> Coordinates:
        rank, tp = divmod(rank, self.tp)
        rank, cp = divmod(rank, self.cp)
        return Coordinates(*divmod(rank, self.dp), cp, tp)

    def __str__(self) -> str:
        mode = f"hsdp, shards of {self.dp_shard}" if self.dp_mode == "hsdp" else self.dp_mode
        mode += ", sharded optimizer" * (self.moment_shards > 1)
        others = [f"{axis} {getattr(self, axis)}" for axis in ("tp", "cp", "pp") if getattr(self, axis) > 1]
        experts = f", ep {self.ep}" if self.ep > 1 else ""
        return " x ".join([f"dp {self.dp} ({mode}{experts})", *others])


def _data_ranks(settings: LayoutOptions, world_size: int) -> int:
    given = {axis: size for axis in ("dp", "tp", "cp", "pp") if (size := getattr(settings, axis) or 1) > 1}
    needed = math.prod(given.values())
    if world_size == needed or (settings.dp is None and world_size % needed == 0):
        return world_size // (settings.tp * settings.cp * settings.pp)
    product = " x ".join(option(axis, size) for axis, size in given.items()) or option("dp", 1)
    started = f"{world_size} {'was' if world_size == 1 else 'were'} started"
    instead = nearest_layout(settings, list(candidate_layouts(settings, world_size)))
    if settings.dp is not None:
        cause = f"{product} needs exactly {needed} ranks, but {started}. Start {needed}"
        raise LayoutRefusal("dp", cause, f", or use {instead}.")
    below = world_size // needed * needed
    counts = " or ".join(str(count) for count in (below, below + needed) if count)
    cause = f"{product} needs a multiple of {needed} ranks, but {started}. Start {counts}"
    raise LayoutRefusal("dp", cause, f", or use {instead}.")


def _check_expert_ranks(settings: LayoutOptions, dp: int) -> None:
    if dp % settings.ep:
        needed = settings.ep * settings.tp * settings.cp * settings.pp
        fix = f"Start a multiple of {needed} ranks" + ("" if settings.dp is None else f" and drop --dp {dp}")
        cause = f"--ep {settings.ep} is carved out of the data-parallel ranks, and does not divide their number, {dp}"
        raise LayoutRefusal("ep", f"{cause}. {fix}", f", or use --ep {math.gcd(dp, settings.ep)}.")


def _shard_ranks(settings: LayoutOptions, dp: int) -> int:
    if settings.dp_mode != "hsdp":
        shard = dp if settings.dp_mode == "fsdp" else 1
        if settings.dp_shard not in (None, shard):
            given, wanted = option("dp_mode", settings.dp_mode), option("dp_mode", "hsdp")
            raise Refusal(f"{option('dp_shard')} does not apply to {given}. Use {wanted}.")
        return shard
    if settings.dp_shard is None:
        proper = divisors(dp)[1:-1] or [dp]
        on_a_node = [size for size in proper if size * settings.cp * settings.tp <= _USUAL_RANKS_PER_NODE]
        return max(on_a_node, default=proper[0])
    if dp % settings.dp_shard:
        choices = " or ".join(map(str, divisors(dp)))
        given = option("dp_shard", settings.dp_shard)
        raise Refusal(f"{given} does not divide the {dp} data-parallel ranks. Use {choices}.")
    return settings.dp_shard


def candidate_layouts(settings: T, world_size: int) -> Iterator[T]:
    for tp, cp, pp in itertools.product(divisors(world_size), repeat=3):
        dp, left_over = divmod(world_size, tp * cp * pp)
        if not left_over:
            for ep in divisors(dp) if settings.ep > 1 else [1]:
                yield replace(settings, dp=dp, tp=tp, cp=cp, pp=pp, ep=ep)


def nearest_layout(settings: LayoutOptions, candidates: Sequence[LayoutOptions]) -> str:
    """The flags that turn these settings into the most similar candidate."""

    def distance(other: LayoutOptions) -> float:
        ratios = [getattr(other, axis) / getattr(settings, axis) for axis in _MODEL_AXES]
        # Shrinking an axis is safer than growing one, and tensor parallelism was wanted most.
        return sum(abs(math.log(ratio)) * (4 if ratio > 1 else 1) for ratio in ratios) - other.tp / 1e3

    best = min(candidates, key=distance)
    changed = [axis for axis in ("dp", *_MODEL_AXES) if getattr(settings, axis) not in (None, getattr(best, axis))]
    return " ".join(option(axis, getattr(best, axis)) for axis in changed)
