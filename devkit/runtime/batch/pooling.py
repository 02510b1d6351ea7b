"""Puts the ranks' terms together: the k-th call at a place in the program with the other ranks' k-th call there.

If on rank r a term is `a_r * sum_r / count_r`, then the whole batch's is `mean(a) * sum(sums) / sum(counts)`. Where it
is in doubt that one process would compute that, the term is accepted only while pooling changes nothing.
"""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import torch

from devkit.core.errors import Refusal
from devkit.runtime.batch.cross_entropy import nonzero
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.handed_out import Split
from devkit.runtime.batch.heads import Head, are_other_heads
from devkit.runtime.batch.terms import Cover

Key = tuple[str, int]  # a call site, and which of its calls


class Doubt(IntEnum):
    NONE = 0
    HIDDEN_COUNT = auto()
    REPEATED_CALLS = auto()
    SKIPPED_CALLS = auto()
    MICRO_BATCHES = auto()
    # From here on, they are refused even if the ranks' counts are alike.
    CLAMPED = auto()
    DIVIDED_BY_ZERO = auto()
    COUPLED = auto()
    UNDIVIDED = auto()
    WHOLE_COUNT = auto()
    NOT_LINEAR = auto()


_COUNT = "Give rt.backward count=, the number that this rank's loss is a mean over"
_SUMMED = 'rt.backward(summed_loss / rt.sum(count), reduction="sum")'
_REFUSALS = {
    Doubt.HIDDEN_COUNT: (
        "The ranks' cross-entropies have unequal denominators, and rt.backward cannot see the whole batch's: the "
        f"loss is a mean over padding, or is put together in compiled code or with a "
        f"learned divisor. Write it as a sum over its count, outside compiled code. Or: {_COUNT}."
    ),
    Doubt.REPEATED_CALLS: (
        "A loop may compute several cross-entropies, whose denominators differ between the ranks, and rt.backward "
        "cannot tell whether each is of the whole batch. For a mean of each sample's own, give it count=len(x). "
        "Otherwise compute them in one call, or write each call out."
    ),
    Doubt.SKIPPED_CALLS: (
        "A loop may skip some of its cross-entropies, and rt.backward cannot tell that every rank computes the same "
        "ones. Number them with `for index, ... in enumerate(...)`, or skip none: one over no target is 0."
    ),
    Doubt.MICRO_BATCHES: (
        "This batch is cut into micro-batches of unequal weight, so its gradient would depend on the number of ranks. "
        f"Call {_SUMMED} for each, where count is that of the targets in all this rank's micro-batches. For a mean "
        "over the samples, `loss * len(micro) / len(x)` with count=len(x) does too."
    ),
    Doubt.CLAMPED: (
        "A rank with one sample and no target divides a summed cross-entropy by 1, which may be its samples or a "
        f"clamped count. {_COUNT}."
    ),
    Doubt.DIVIDED_BY_ZERO: (
        "A rank with no target divides a summed cross-entropy by 0, which spoils the loss's other terms. Divide by "
        "count.clamp(min=1)."
    ),
    Doubt.UNDIVIDED: (
        "The loss has a sum of cross-entropies that nothing divides, or only a constant. Give rt.backward "
        'reduction="sum". If the number is a count, divide by it on its own, as in `total / len(x) / 2`, or as a '
        f"tensor, outside compiled code. Or: {_COUNT}."
    ),
    Doubt.COUPLED: (
        "The loss is contrastive: each sample is to pick its partner among those of its own rank, whose number depends "
        "on the ranks. Compute it from rt.gather_rows(features), which keeps the gradients. To compare within each "
        "rank's part on purpose, give rt.backward count=len(x)."
    ),
    Doubt.WHOLE_COUNT: (
        "A summed cross-entropy is divided by the whole batch's count, so the ranks' losses add up. Give rt.backward "
        'reduction="sum", or divide by the count of this rank\'s part.'
    ),
    Doubt.NOT_LINEAR: (
        "The loss is not linear in its cross-entropy, so it would depend on the number of ranks. Apply the function "
        "to each target's loss (reduction=\"none\") before the mean. If the loss is one sample's, give count=1."
    ),
}
_UNMATCHED = (
    "The ranks compute different cross-entropies, as when each loops over its own longest row, or leaves out another "
    "term or head, so they cannot be matched. Make the same calls on every rank, in the same order, which a set "
    "does not keep. A call over no target is 0."
)


class Row(NamedTuple):
    """A rank's numbers for one term. Read from the ranks' table, each is a matrix of ranks by terms."""

    weight: torch.Tensor  # of its samples
    count_: torch.Tensor
    coefficient: torch.Tensor
    doubt: torch.Tensor
    may_be_coupled: torch.Tensor
    # Of a sum that the caller divides: what the divisor may be, whether it is 1 for no target, and what it is not.
    may_be_constant: torch.Tensor
    is_one_for_none: torch.Tensor
    is_not_samples: torch.Tensor
    is_not_targets: torch.Tensor
    targets: torch.Tensor
    sole_divisor: torch.Tensor  # 0 if anything else scales the sum


class Pooled(NamedTuple):
    """The whole batch's numbers for one term."""

    gradient: torch.Tensor  # of each rank's sum
    per_count: torch.Tensor  # that, for a coefficient of 1
    count_: torch.Tensor


class Calls(NamedTuple):
    """What a rank's calls at one site may be."""

    number: int = 1
    may_be_samples: bool = False
    are_samples: bool = False  # Their targets are the rows of one tensor.
    may_be_whole: bool = True  # each of this rank's whole part
    are_whole: bool = False
    is_looped: bool = False  # whether a loop made them, which on a rank with one sample may be over the samples
    heads: tuple[Head, ...] = ()  # if a loop made them
    is_unclear: bool = False  # whether the loop may skip a call, and those do not show which

    @classmethod
    def of(cls, covers: Sequence[Cover], split: Split | None, is_looped: bool) -> "Calls":
        number, samples = len(covers), split.rows if split else covers[0].of_rows
        # A row of a tensor whose second dimension is the batch's is of the whole batch too.
        are_whole = all(each.rows == samples or (each.rows == 1 and each.length == samples) for each in covers)
        are_copies = all(not each.is_view and each.size == covers[0].size for each in covers)
        are_columns = samples > 1 and all(each.is_view and each.rows == samples for each in covers)
        may_be_samples = number == samples and not are_columns
        are_samples = may_be_samples and all(each.rows == 1 and each.of_rows == number for each in covers)
        may_be_whole = are_whole or (are_copies and not covers[0].size % max(samples, 1))
        return cls(number, may_be_samples, are_samples, may_be_whole, are_whole, is_looped)


class _Reading(Enum):
    WHOLE = auto()
    SAMPLES = auto()  # The loss is then a mean over the samples, and needs no pooling.


class _Offer(NamedTuple):
    calls: Mapping[str, Calls]
    weight: float
    later: Iterable[frozenset[str]]  # the places that the program may come to after those calls


class Pool:
    """A Runtime's exchanges of terms. Every rank's comes to the same conclusions."""

    def __init__(self, group: DataGroup) -> None:
        self._group = group
        # What each site was last seen to be. A short batch, with a single call, does not show that.
        self._readings: dict[str, _Reading | Doubt] = {}
        self._known = set[str]()  # the sites that several ranks have compared
        self._first_factors: dict[str, torch.Tensor] = {}  # of terms in compiled code
        self._batch: Split | None = None
        self._changed: dict[str, torch.Tensor | None] = {}  # by pooling, in this batch's passes since the last update
        self._has_accumulated = False  # whether one of those was under `no_sync`
        self._doubt: torch.Tensor | None = None  # the gravest that has mattered, still on the device

    def check(self) -> None:
        """Refuse the passes so far if they depend on the ranks. It waits for the device."""
        doubt, self._doubt = self._doubt, None
        if doubt is not None and (found := Doubt(int(doubt))):
            self._known.clear()  # The program may catch this, and try again.
            raise Refusal(_REFUSALS[found])

    def is_new(self, site: str) -> bool:
        return site not in self._known

    def has_moved(self, site: str, factor: torch.Tensor) -> torch.Tensor:
        """Whether a term's factor is no longer what it was at first. A learned one soon is not."""
        first = self._first_factors.setdefault(site, factor)
        return (factor - first).abs() > 1e-5 * first.abs()

    def note_update(self) -> None:
        self._changed, self._has_accumulated = {}, False

    def exchange(
        self,
        calls: Mapping[str, Calls],
        rows: Mapping[Key, torch.Tensor],
        later: Iterable[frozenset[str]] = (),
        *,
        is_accumulating: bool,
    ) -> dict[Key, Pooled]:
        """The terms whose gradients may change. Under DDP's `no_sync`, ranks may make unequally many passes."""
        pooled, others_accumulate = self._round(_Offer(calls, self._group.weight, later), rows, is_accumulating)
        while others_accumulate and not is_accumulating:
            _, others_accumulate = self._round(None, {}, False)
        return pooled

    def exchange_one(self, site: str, row: torch.Tensor) -> Pooled:
        """A term that shows only during the backward pass, as in compiled code. Every rank must have it."""
        self._known.add(site)
        return self._pool({(site, 0): row}, {site: self._read(site, [Calls()])}, {site: 1.0}, [(site, 0)])[site, 0]

    def doubt_if_changed(self, sites: Sequence[str], doubt: Doubt) -> None:
        for site in sites:
            if (changed := self._changed.get(site)) is not None:
                self._note(changed * int(doubt))

    def _round(
        self, own: _Offer | None, rows: Mapping[Key, torch.Tensor], is_accumulating: bool
    ) -> tuple[dict[Key, Pooled], bool]:
        """Also whether any rank is accumulating. The hosts compare their calls, so none waits for its device."""
        group, hosts = self._group, self._group.job.cpu_collectives
        if group.split is None or group.split is not self._batch:
            self._batch = group.split
            self.note_update()
        values = [row.tolist() for row in rows.values()] if group.job.backend.device.type == "cpu" else None
        compared = (own and own.calls, values, group.split and group.split.checksum)
        digests = [zlib.crc32(repr(each).encode()) for each in compared]
        any_accumulates, *bounds = hosts.maximum([int(is_accumulating), *digests, *(-each for each in digests)])
        same_calls, same_values, same_batch = (bounds[index] == -bounds[index + 3] for index in range(3))
        if not same_batch:
            raise Refusal(
                "The ranks are at different batches of rt.loader. Each pass over it is the next epoch, so begin one on "
                "every rank or on none, even to look at a single batch."
            )
        gathered = [own] if same_calls else hosts.gather(own and own._replace(later=list(own.later)))
        offers = [offer for offer in gathered if offer]
        readings = {
            site: self._read(site, [offer.calls[site] for offer in offers if site in offer.calls])
            for site in sorted({site for offer in offers for site in offer.calls})
        }
        self._has_accumulated |= bool(any_accumulates)
        self._known |= {site for site in readings if same_calls or sum(site in each.calls for each in offers) > 1}
        if not any_accumulates and not _can_match(offers, readings):
            raise Refusal(_UNMATCHED)
        keys = [
            (site, call)
            for site, reading in readings.items()
            if reading is not _Reading.SAMPLES
            for call in range(max(offer.calls[site].number for offer in offers if site in offer.calls))
        ]
        # Equal rows, as without ignored targets, need no second round.
        are_equal = same_calls and same_values and values is not None
        if not keys or (are_equal and all(_is_plain(Row(*row)) for row in values or ())):
            return {}, bool(any_accumulates)
        boosts = {site: _boost(site, offers) if each is _Reading.WHOLE else 1.0 for site, each in readings.items()}
        return self._pool(rows, readings, boosts, keys), bool(any_accumulates)

    def _read(self, site: str, calls: Sequence[Calls]) -> _Reading | Doubt:
        """What the ranks' calls at a site are."""
        _, may_be_samples, are_samples, may_be_whole, are_whole, is_looped, *_ = map(all, zip(*calls, strict=True))
        reading = self._readings.get(site)
        if (site in self._changed or self._has_accumulated) and not are_whole:
            reading = Doubt.MICRO_BATCHES
            self.doubt_if_changed(list(self._changed) if self._has_accumulated else [site], reading)
        elif max(each.number for each in calls) > 1:
            if may_be_samples and may_be_whole:
                reading = reading or Doubt.REPEATED_CALLS
            elif are_samples:
                reading = _Reading.SAMPLES
            else:
                reading = _Reading.WHOLE if may_be_whole else Doubt.REPEATED_CALLS
        elif is_looped:
            reading = reading or Doubt.REPEATED_CALLS
        self._changed.setdefault(site, None)
        if reading:
            self._readings[site] = reading
        reading = reading or _Reading.WHOLE
        is_of_batch = reading is _Reading.WHOLE
        if is_of_batch or (reading is Doubt.REPEATED_CALLS and not may_be_samples):
            is_unclear = is_of_batch and any(each.is_unclear for each in calls)
            if is_unclear or are_other_heads([each.heads for each in calls], by_label=self._group.split is not None):
                if self._group.split is None:  # Ranks that draw their own batches may each draw another task.
                    return Doubt.SKIPPED_CALLS
                raise Refusal(_REFUSALS[Doubt.SKIPPED_CALLS] if is_unclear else _UNMATCHED)
        return reading

    def _pool(
        self,
        rows: Mapping[Key, torch.Tensor],
        readings: Mapping[str, _Reading | Doubt],
        boosts: Mapping[str, float],
        keys: Sequence[Key],
    ) -> dict[Key, Pooled]:
        group = self._group
        table = torch.zeros(group.size, len(keys), len(Row._fields), device=group.job.backend.device)
        for index, key in enumerate(keys):
            if key in rows:
                table[group.rank, index] = rows[key]
        ranks = Row(*group.sum_(table).unbind(2))
        # A divisor of 1 for no target is a clamped count, unless every rank divides by its samples.
        is_clamped = ranks.is_one_for_none * ranks.is_not_samples.amax(0)
        is_either = ranks.is_one_for_none.any(0) & (ranks.weight * (1 - ranks.is_one_for_none)).any(0)
        is_either &= ~(ranks.is_not_samples + ranks.is_not_targets).any(0)
        counts = ranks.count_ * (1 - is_clamped)
        total, weighted = nonzero(counts.sum(0)), ranks.weight * ranks.coefficient
        gradients, per_count = weighted.sum(0) / total, ranks.weight.sum(0) / total
        changes = ((gradients * counts - weighted).abs() > 1e-5 * weighted.abs()).any(0)
        doubts = torch.maximum(ranks.doubt.amax(0), is_either * int(Doubt.CLAMPED))
        is_absent = ranks.weight == 0
        is_shared = (~is_absent).sum(0) > 1

        def on_all(holds: torch.Tensor) -> torch.Tensor:
            return (holds | is_absent).all(0) & is_shared

        doubts = doubts.masked_fill(on_all(ranks.may_be_coupled > 0), int(Doubt.COUPLED))
        is_constant = ranks.may_be_constant.any(0) & on_all(ranks.count_ == ranks.count_.amax(0))
        doubts = doubts.where(~is_constant, doubts.clamp(min=int(Doubt.UNDIVIDED)))
        is_whole = ranks.is_not_samples.any(0) & ranks.is_not_targets.any(0)
        whole_counts = ranks.targets.sum(0), group.split.size if group.split else -1
        divides_by = [on_all(ranks.sole_divisor == each) for each in whole_counts]
        doubts = doubts.masked_fill(is_whole & (divides_by[0] | divides_by[1]), int(Doubt.WHOLE_COUNT))
        self._note((doubts * (changes | (doubts >= int(Doubt.CLAMPED)))).amax())
        pooled = {}
        for index, (site, call) in enumerate(keys):
            earlier = self._changed[site]
            self._changed[site] = changes[index] if earlier is None else earlier | changes[index]
            if isinstance(reading := readings[site], Doubt):
                self.doubt_if_changed([site], reading)
            pooled[site, call] = Pooled(gradients[index] * boosts[site], per_count[index] * boosts[site], total[index])
        return pooled

    def _note(self, doubt: torch.Tensor) -> None:
        self._doubt = doubt.float() if self._doubt is None else torch.maximum(self._doubt, doubt.float())


def _is_plain(row: Row) -> bool:
    """Whether a row that every rank has needs no look at the whole batch."""
    return bool(row.count_) and not any((row.doubt, row.may_be_coupled, row.may_be_constant, row.is_not_targets))


def _can_match(offers: Sequence[_Offer], readings: Mapping[str, _Reading | Doubt]) -> bool:
    """Ranks may leave a site out, or take an `if` and its `else`, but not leave out some calls or different sites."""
    sites = [set(offer.calls) for offer in offers if offer.calls]
    is_split = bool(sites) and set(readings) not in sites
    if is_split and (set.intersection(*sites) or any(_has_skipped(offer, readings) for offer in offers)):
        return False
    numbers = ({offer.calls[site].number for offer in offers if site in offer.calls} for site in readings)
    return all(
        len(each) == 1 or read not in (_Reading.WHOLE, Doubt.SKIPPED_CALLS)
        for each, read in zip(numbers, readings.values(), strict=True)
    )


def _has_skipped(offer: _Offer, sites: Iterable[str]) -> bool:
    """Whether a rank has passed by one of these sites after a call of its own."""
    others = " ".join(site for site in sites if site not in offer.calls)
    return any(place in others for places in offer.later for place in places)


def _boost(site: str, offers: Sequence[_Offer]) -> float:
    """What makes up for the ranks that had nothing for a site, and skipped it."""
    callers = [offer for offer in offers if site in offer.calls]
    # A rank with a term that the callers lack took another branch, and has not skipped this one.
    known = {each for offer in callers for each in offer.calls}
    alike = [offer for offer in offers if offer.calls.keys() <= known]
    return sum(offer.weight for offer in alike) / sum(offer.weight for offer in callers)
