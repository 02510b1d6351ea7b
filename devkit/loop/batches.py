"""What `Loop.batches` takes, turned into one stream of batches that goes on where the checkpoint left off."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from devkit.core.errors import Failure, Refusal
from devkit.loop.shared_errors import SharedErrors
from devkit.runtime.batch.handed_out import HandedOut
from devkit.runtime.batch.loader import DistributedLoader, LocalBatch


@dataclass(frozen=True)
class BatchSource:
    parts_after: Callable[[int], Iterator[LocalBatch]]  # given the number of steps that are done
    per_epoch: int | None = None
    identity: dict[str, Any] = field(default_factory=dict)  # It must not change at a resume.
    follows_from_step: bool = True  # If so, reading a batch early changes nothing.


def as_source(given: Any, is_in_state: bool, handed_out: HandedOut) -> BatchSource:
    if given is None:
        return BatchSource(lambda done: map(LocalBatch.of, itertools.count(done + 1)))
    if isinstance(given, DistributedLoader):
        per_epoch = None
        with suppress(TypeError):  # A stream or a sampler may have no length.
            _require_some(per_epoch := len(given))
        return BatchSource(given.parts_from, per_epoch, given.describe())
    if is_in_state and isinstance(given, Iterable):
        return BatchSource(lambda done: map(LocalBatch.of, _over_and_over(given)), follows_from_step=False)
    if isinstance(given, Sequence):
        _require_some(count := len(given))
        return BatchSource(
            lambda done: (LocalBatch.of(given[n % count], epoch=n // count) for n in itertools.count(done)), count
        )
    if callable(given):
        return BatchSource(lambda done: _from_function(given, done + 1, handed_out))
    raise Refusal(
        f"loop.batches cannot find its place again in a {type(given).__name__} after a resume. Give it "
        "rt.loader(dataset, ...), a function from the first step to its batches, or an iterable that has a "
        "state_dict and is in the loop's state."
    )


def _require_some(batches: int) -> None:
    if not batches:
        raise Refusal("The data does not fill one batch. Give more, a smaller batch_size, or drop_last=False.")


def _from_function(
    function: Callable[[int], Iterable[Any]], first_step: int, handed_out: HandedOut
) -> Iterator[LocalBatch]:
    for data in function(first_step):
        if handed_out.has_uneven_batch:
            raise Refusal(
                "The function that loop.batches was given reads rt.loader a step ahead, so a batch of which the ranks "
                "have unequal shares cannot be weighted. Give loop.batches the loader itself, or give the loader "
                "drop_last=True and a batch_size that the number of ranks divides."
            )
        yield LocalBatch.of(data)


def _over_and_over(batches: Iterable[Any]) -> Iterator[Any]:
    empty_passes = 0  # One is no end: the checkpoint may have been taken at the end of a pass.
    while empty_passes < 2:
        empty_passes += 1
        for data in batches:
            empty_passes = 0
            yield data


def read_together(
    source: BatchSource, done: int, steps: int, errors: SharedErrors, ranks: int
) -> Generator[LocalBatch, None, None]:
    """The batches after step `done`. One that a rank cannot read stops all ranks before that step, not inside it."""
    parts = source.parts_after(done)

    def read(step: int) -> LocalBatch | None:
        if step <= steps:
            with errors.held():
                if (part := next(parts, None)) is None:
                    raise Failure(f"The batches ran out before step {step} of {steps}. Give more data, or fewer steps.")
                return part
        return None

    if ranks == 1 or not source.follows_from_step:
        for step in range(done + 1, steps + 1):
            part = read(step)
            errors.vote()
            assert part is not None
            yield part
        return
    # One batch ahead, so that the vote on it travels during a step and no rank waits for it.
    part = read(done + 1)
    errors.vote()
    for step in range(done + 1, steps + 1):
        following = read(step + 1)
        count_vote = errors.start_vote()
        assert part is not None
        yield part
        count_vote()
        part = following
