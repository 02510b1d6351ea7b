"""The backward pass of one rank's loss, weighted so that the ranks' average is the whole batch's gradient.

A loss counts by its rank's share of the samples, except for its terms with a count of their own. If on rank r such a
term is `a_r * sum_r / count_r`, then the whole batch's is `mean(a) * sum(sums) / sum(counts)`.
"""

import functools
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from devkit.core import private
from devkit.core.errors import Refusal
from devkit.runtime.batch.cross_entropy import Term, call_stack, find_terms, nonzero, top_nodes
from devkit.runtime.batch.group import DataGroup

Key = tuple[str, int]  # a call site, and which of its calls
Pair = tuple[torch.Tensor, torch.Tensor]
_GIVEN_COUNT: Key = ("count=", 0)


@dataclass
class Losses:
    """Numbers as this rank computed them, each with a stand-in whose mean by samples is the whole batch's value."""

    loss: Pair
    weight: float  # of this rank's samples
    scale: torch.Tensor | None = None  # what the loss was last multiplied by, as for accumulation
    terms: list[Pair] = field(default_factory=list)


def stand_in(value: torch.Tensor, passes: Sequence[Losses]) -> torch.Tensor:
    """The stand-in of a number that is a loss of these passes, a term of one, or their sum. Of any other it is NaN.

    They are recognised by value, so `.item()` and `.detach()` make no difference. A match on only some ranks is a
    coincidence, and the NaN of the others then shows in the ranks' sum.
    """
    if not passes:
        return torch.full_like(value, torch.nan)
    passes = passes[::-1]  # An equal number of an earlier pass may have another stand-in.
    losses = [torch.stack(each.loss) for each in passes]
    unscaled = [pair if each.scale is None else pair / each.scale for pair, each in zip(losses, passes, strict=True)]
    terms = [torch.stack(pair) for each in passes for pair in each.terms]
    totals = [torch.stack(pairs).sum(0) for pairs in (losses, unscaled) if pairs[1:]]
    return look_up(value, torch.stack([*losses, *terms, *totals, *unscaled]))


def look_up(value: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The second column of the first row that begins with this value, or NaN."""
    own, results = table.to(value.device).unbind(1)
    matches = ((own - value).abs() <= 1e-6 * value.abs()) | (own.isnan() & value.isnan())
    return results.where(matches & (matches.cumsum(0) == 1), 0).sum().where(matches.any(), torch.nan)


def as_number(value: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    """An fp32 scalar on the device, without a wait for it."""
    if isinstance(value, torch.Tensor):
        return value.detach().reshape(()).to(device, torch.float32, non_blocking=value.is_cpu)
    return torch.full((), float(value), dtype=torch.float32, device=device)


class BackwardPass:
    """One call of `Runtime.backward`."""

    def __init__(self, group: DataGroup, loss_scale: torch.Tensor | float, *, is_accumulating: bool) -> None:
        self._group, self._weight, self._device = group, group.weight, group.job.backend.device
        self._loss_scale, self._is_accumulating = loss_scale, is_accumulating
        self._settled: dict[Term, torch.Tensor | None] = {}  # each sum's new gradient; None keeps torch's

    def run(self, loss: torch.Tensor, count: torch.Tensor | float | None, *, is_sum: bool) -> Losses:
        value, weight = as_number(loss, self._device).clone(), self._weight
        self._losses = Losses((value, value), weight, _last_factor(loss) if self._group.size > 1 else None)
        factor: torch.Tensor | float = weight
        if count is not None:
            count = as_number(count, self._device) * bool(weight)
            _drop_gradients_unless(count > 0, loss)
            value = value.where(count > 0, 0)
            row = torch.stack([count, torch.full_like(count, weight)])
            counts, weights = self._exchange({_GIVEN_COUNT: row})[_GIVEN_COUNT]
            factor = weights * count / nonzero(counts)
        elif self._group.size > 1:
            terms = {} if is_sum else find_terms(loss)
            for derivative in (derivative for term, derivative in terms.items() if term.count is None):
                value = value.where(~derivative.isinf(), 0)  # The caller has divided a sum of nothing by 0.
            self._losses.loss = (self._losses.loss[0], value)
            self._settle(terms)
            factor = self._group.size * bool(weight) if is_sum else weight
            if not weight:
                _drop_gradients_unless(torch.zeros((), dtype=torch.bool, device=self._device), loss)
                value = torch.zeros_like(value)
        if count is not None or is_sum:
            self._losses.loss = (self._losses.loss[0], value * factor / (weight or 1))
        # Through NaN gradients every rank learns of one rank's bad loss, with no collective of its own.
        self._guarded_scale = value * 0 + self._loss_scale
        Term.reweigh = self._reweigh if self._group.size > 1 and count is None and not is_sum else None
        try:
            loss.backward((self._guarded_scale * factor).to(loss).reshape(loss.shape))
        finally:
            Term.reweigh = None
        return self._losses

    def _settle(self, terms: Mapping[Term, torch.Tensor]) -> None:
        """Agree with the other ranks on the terms' new gradients, in one collective."""
        calls, by_key, running = Counter[str](), dict[Key, Term](), call_stack()
        for term in terms:
            site = term.site(running)
            by_key[site, calls[site]] = term
            calls[site] += 1
        samples = max(self._group.split.rows, 1) if self._group.split else None
        per_sample = {site for (site, _), term in by_key.items() if 1 < calls[site] == term.one_row_of}
        rows = {key: self._row(term, terms[term]) for key, term in by_key.items()}
        totals = self._exchange(rows, samples, per_sample)
        for key, term in by_key.items():
            self._settled[term] = self._new_gradient(term, terms[term], totals[key]) if key in totals else None

    def _row(self, term: Term, derivative: torch.Tensor) -> torch.Tensor:
        """The term's count, and its coefficient `a` times this rank's weight."""
        if not self._weight:
            return torch.zeros(2, device=self._device)
        if term.count is None:  # What the caller divides a sum by is its count.
            count, coefficient = (derivative != 0) / nonzero(derivative.abs()), derivative.sign()
        else:
            count, coefficient = term.count, derivative * nonzero(term.count)
        return torch.stack([count, coefficient * self._weight]).to(self._device, torch.float32)

    def _new_gradient(self, term: Term, derivative: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
        counts, coefficients = totals
        if not self._weight:
            return torch.zeros_like(counts)
        gradient = coefficients / nonzero(counts)
        own, replacement = self._losses.loss
        change = term.total * (gradient / self._weight - derivative.nan_to_num(posinf=0, neginf=0))
        self._losses.loss = (own, replacement + change.float())
        if term.count is not None:
            mean = term.total / nonzero(term.count)
            share = term.total * (self._group.size / self._weight) / nonzero(counts)
            self._losses.terms.append((mean.float(), share.float()))
        return gradient

    @torch.no_grad()
    def _reweigh(self, term: Term, given: torch.Tensor) -> torch.Tensor:
        if term in self._settled:
            gradient = self._settled[term]
        else:  # It lies in compiled code, or behind another function that only a backward pass can see through.
            derivative = given / (self._loss_scale * (self._weight or 1))
            gradient = self._new_gradient(term, derivative, self._group.sum_(self._row(term, derivative)))
        return given if gradient is None else (gradient * self._guarded_scale).to(given)

    def _exchange(
        self, rows: dict[Key, torch.Tensor], samples: int | None = None, per_sample: set[str] | None = None
    ) -> dict[Key, torch.Tensor]:
        """The rows summed over the ranks. Under DDP's `no_sync`, ranks may make unequally many passes."""
        own = _Offer(list(rows), self._weight, samples, per_sample or set())
        totals, others_accumulate = _sum_rows(self._group, own, rows, self._is_accumulating)
        while others_accumulate and not self._is_accumulating:
            _, others_accumulate = _sum_rows(self._group, None, {}, False)
        return totals


class _Offer(NamedTuple):
    """What a rank brings to a pass."""

    keys: list[Key]
    weight: float
    samples: int | None
    per_sample: set[str]  # sites that are called once for each row of the targets


def _sum_rows(
    group: DataGroup, own: _Offer | None, rows: dict[Key, torch.Tensor], is_accumulating: bool
) -> tuple[dict[Key, torch.Tensor], bool]:
    """The sums, and whether any rank is accumulating. The hosts compare their keys, so none waits for its device."""
    if group.size == 1:
        return rows, False
    hosts, is_on_host = group.job.cpu_collectives, all(row.is_cpu for row in rows.values())
    values = [row.tolist() for row in rows.values()] if is_on_host else group.rank
    batch = group.split and group.split.checksum
    digests = [zlib.crc32(repr(each).encode()) for each in (list(rows), values, batch)]
    votes = [int(is_accumulating), int(own is None or bool(own.per_sample)), *digests, *(-each for each in digests)]
    any_accumulates, is_unusual, *bounds = hosts.start_maximum(votes)()
    same_keys, same_values, same_batch = (bounds[index] == -bounds[index + 3] for index in range(3))
    if not same_batch:
        raise Refusal(
            "The ranks are at different batches of rt.loader. Each pass over it is the next epoch, so begin one on "
            "every rank or on none, even to look at a single batch."
        )
    have_same_keys = same_keys and not is_unusual
    if have_same_keys and same_values:  # Equal rows, as without ignored targets, need no second round.
        return {key: row * group.size for key, row in rows.items()}, bool(any_accumulates)
    keys, boosts = list(rows), dict[str, float]()
    if not have_same_keys:
        offers = [offer for offer in hosts.gather(own) if offer]
        boosts = _site_boosts(offers)
        keys = sorted({key for offer in offers for key in offer.keys if key[0] in boosts})
    if not keys:
        return {}, bool(any_accumulates)
    absent = torch.zeros(2, device=group.job.backend.device)
    totals = dict(zip(keys, group.sum_(torch.stack([rows.get(key, absent) for key in keys])), strict=True))
    for (site, _), row in totals.items() if boosts else ():
        row[1] *= boosts[site]
    return totals, bool(any_accumulates)


def _site_boosts(offers: Sequence[_Offer]) -> dict[str, float]:
    """For each site whose calls span the batch, what makes up for the ranks that had nothing for it and skipped it."""
    calls = [Counter(site for site, _ in offer.keys) for offer in offers]
    boosts = {}
    for site in set().union(*calls):
        callers = [(offer, made) for offer, made in zip(offers, calls, strict=True) if made[site]]
        is_per_sample = any(site in offer.per_sample for offer in offers)
        if is_per_sample and all(offer.samples in (None, made[site]) for offer, made in callers):
            continue
        # A rank with a term that the callers lack took another branch, and has not skipped this one.
        known = set().union(*(made for _, made in callers))
        alike = [offer for offer, made in zip(offers, calls, strict=True) if made.keys() <= known]
        boosts[site] = sum(offer.weight for offer in alike) / (sum(offer.weight for offer, _ in callers) or 1)
    return boosts


def _last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """The constant by which the loss was multiplied or divided last, if it was."""
    node = loss.grad_fn
    if node is None or not node.name().startswith(("Div", "Mul")) or any(each for each, _ in node.next_functions[1:]):
        return None
    with torch.no_grad():
        factor = private.call_node(node, [torch.ones_like(loss)])[0]
    return None if factor is None else as_number(factor, loss.device)


def _drop_gradients_unless(counts: torch.Tensor, loss: torch.Tensor) -> None:
    """A gradient of 0 is not enough for a rank with nothing to count: it turns into NaN where the loss divides by 0."""
    for node in top_nodes(loss):
        if node.next_functions:  # A weight's own node outlives this pass.
            node.register_prehook(functools.partial(_masked, counts))


def _masked(keep: torch.Tensor, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else each.where(keep.to(each.device), 0) for each in gradients)
