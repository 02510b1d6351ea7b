"""Pipeline schedules: which blocks each stage has, and the order in which the ranks run their passes.

1F1B and its interleaved form are Megatron's (arXiv 2104.04473), and zero bubble is ZB-H1 (arXiv 2401.10241). Times are
in units of one block's forward pass.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from transformers import PretrainedConfig

from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Refusal
from devkit.lm.plans.derive import survey
from devkit.models.config.size import head_cost

_STAGES_A_RANK = {"1f1b": (1,), "1f1b-even": (1,), "interleaved": (2, 3, 4), "zero-bubble": (1, 2, 3, 4)}
# What a run with "auto" may take, the likely fastest first. Each holds fewer activations than the one before.
AUTOMATIC: tuple[Any, ...] = ("auto", "1f1b", "1f1b-even")
_SEND_TIME = 0.25  # an 8B model's hidden states, between nodes
_PASS_TIME = 0.03  # what a pass costs beside its blocks
_cached_head_cost = functools.lru_cache(maxsize=1)(head_cost)  # `devkit plan` asks for each of many layouts.


class Action(NamedTuple):
    """One pass of one micro-batch through one stage. "weights" makes the gradients that "backward" has postponed."""

    kind: Literal["forward", "backward", "weights"]
    stage: int
    micro_batch: int


@dataclass(frozen=True, kw_only=True)
class PipelineSchedule:
    """Stages go round the ranks: rank `r` has the stages `r`, `r + ranks` and so on."""

    name: str
    ranks: int
    stages_a_rank: int
    blocks: int
    head_cost: float  # in blocks
    micro_batches: int
    trains: bool = True

    @functools.cached_property
    def stages(self) -> list[range]:
        """Each stage's blocks. The ranks get equal work, the head's included, and then share it among their stages."""
        if self.name == "1f1b-even":
            each, spare = divmod(self.blocks, self.ranks)
            return _ranges(each + (rank < spare) for rank in range(self.ranks))
        counts = [1] * (self.stages_a_rank * self.ranks)
        costs = [*counts[:-1], 1 + self.head_cost]
        later_first = range(len(counts))[::-1]  # They hold fewer activations, so they get the spare blocks.
        for _ in range(self.blocks - len(counts)):
            stage = min(later_first, key=lambda at: (sum(costs[at % self.ranks :: self.ranks]), costs[at]))
            counts[stage] += 1
            costs[stage] += 1
        return _ranges(counts)

    def with_blocks(self, blocks: int) -> "PipelineSchedule":
        """The schedule for a model that a transform has given another number of blocks."""
        if blocks < self.ranks:
            raise Refusal(f"--pp {self.ranks} needs a layer for each stage, but the model has {blocks}. Lower --pp.")
        return replace(self, blocks=blocks, stages_a_rank=min(self.stages_a_rank, blocks // self.ranks))

    def stages_of(self, rank: int) -> range:
        return range(rank, len(self.stages), self.ranks)

    def blocks_of(self, rank: int) -> list[int]:
        return [block for stage in self.stages_of(rank) for block in self.stages[stage]]

    def blocks_in_flight(self, rank: int) -> int:
        """The most activations that the rank holds at once, in blocks. Postponed gradients hold about as much."""
        sign = {"forward": 1, "weights" if self.name == "zero-bubble" else "backward": -1}
        changes = (sign.get(kind, 0) * len(self.stages[stage]) for kind, stage, _ in self._shortened.order(rank))
        return max(itertools.accumulate(changes))

    def source(self, action: Action) -> Action | None:
        """The action on another rank whose result this one receives."""
        stage = action.stage + (-1 if action.kind == "forward" else 1)
        return action._replace(stage=stage) if action.kind != "weights" and 0 <= stage < len(self.stages) else None

    def receiver(self, action: Action) -> int | None:
        """The rank to which this action's result is sent."""
        stage = action.stage + (1 if action.kind == "forward" else -1)
        return stage % self.ranks if action.kind != "weights" and 0 <= stage < len(self.stages) else None

    def order(self, rank: int) -> list[Action]:
        """The rank's actions: some forward passes to fill the pipeline, and then one backward pass after each."""
        own, count = self.stages_of(rank), max(1, self.micro_batches // self.ranks)
        # A round of micro-batches goes through one stage before the rank turns to its next.
        rounds = _ranges(len(range(index, self.micro_batches, count)) for index in range(count))
        forward = [Action("forward", stage, index) for each in rounds for stage in own for index in each]
        if not self.trains:
            return forward
        backward = [Action("backward", stage, index) for each in rounds for stage in own[::-1] for index in each]
        # Interleaved, each rank is two passes ahead of the next and not one, so that sends overlap with work.
        ahead = (self.ranks - 1 - rank) * (2 if self.name == "interleaved" else 1)
        warm_up = (len(own) - 1) * len(rounds[0]) + ahead
        actions, postponed = forward[:warm_up], deque[Action]()
        for index, action in enumerate(backward):
            actions += [*forward[warm_up + index : warm_up + index + 1], action]
            if self.name == "zero-bubble":
                postponed.append(action._replace(kind="weights"))
            if len(postponed) > rank:  # Later ranks hold fewer activations, so they can postpone more.
                actions.append(postponed.popleft())
        return [*actions, *postponed]

    def step_time(self) -> float:
        """A step's time as a multiple of what it would be if no rank ever idled."""
        short = self._shortened
        slowest = max(sum(map(self.duration, short.order(rank))) for rank in range(self.ranks))
        time = max(timeline(short).values()) + slowest * (self.micro_batches / short.micro_batches - 1)
        return time * self.ranks / (3 * (self.blocks + self.head_cost) * self.micro_batches)

    def duration(self, action: Action) -> float:
        work = len(self.stages[action.stage]) + self.head_cost * (action.stage == len(self.stages) - 1)
        return _PASS_TIME + work * (2 if action.kind == "backward" and self.name != "zero-bubble" else 1)

    @functools.cached_property
    def _shortened(self) -> "PipelineSchedule":
        """The schedule without the whole rounds of its steady state, which are all alike."""
        return replace(self, micro_batches=min(self.micro_batches, 4 * self.ranks + self.micro_batches % self.ranks))


def _ranges(lengths: Iterable[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))


@functools.lru_cache(maxsize=256)
def timeline(schedule: PipelineSchedule) -> dict[Action, float]:
    """All ranks' actions with the time at which each would end, in that order."""
    waiting = [deque(schedule.order(rank)) for rank in range(schedule.ranks)]
    clocks, ends = [0.0] * schedule.ranks, dict[Action, float]()
    while any(waiting):
        done = len(ends)
        for rank, actions in enumerate(waiting):
            while actions and ((source := schedule.source(actions[0])) is None or source in ends):
                start = clocks[rank] if source is None else max(clocks[rank], ends[source] + _SEND_TIME)
                action = actions.popleft()
                ends[action] = clocks[rank] = start + schedule.duration(action)
        assert len(ends) > done, f"{schedule} deadlocks."
    return dict(sorted(ends.items(), key=lambda item: item[1]))


def choose_schedule(settings: Settings, config: PretrainedConfig, dp: int) -> PipelineSchedule:
    """The fastest schedule that --pp-schedule allows, for filled-in settings."""
    shape, blocks = BatchShape.of(settings), config.get_text_config(decoder=True).num_hidden_layers
    cost = _cached_head_cost(survey(config, settings.trust_remote_code).model, shape.seq_len)
    return fastest_schedule(
        settings.pp_schedule, settings.pp, blocks, cost, shape.batch_size // dp // shape.micro_batch_size
    )


@functools.cache
def fastest_schedule(name: str, ranks: int, blocks: int, head_cost: float, micro_batches: int) -> PipelineSchedule:
    """The fastest by its timeline. "auto" leaves out zero bubble, which needs gradients that can be postponed."""
    sizes = functools.partial(PipelineSchedule, ranks=ranks, blocks=blocks, head_cost=head_cost)
    candidates = [
        sizes(name=each, stages_a_rank=stages, micro_batches=micro_batches)
        for each in (("1f1b", "interleaved") if name == "auto" else (name,))
        for stages in _STAGES_A_RANK[each]
        if stages * ranks <= blocks
    ]
    return min(candidates, key=PipelineSchedule.step_time)
