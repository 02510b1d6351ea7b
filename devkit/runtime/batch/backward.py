"""The backward pass of one rank's loss, weighted so that the ranks' average is the whole batch's gradient.

A loss counts by its rank's share of the samples, except for its terms, which are pooled by counts of their own.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from devkit.core import private
from devkit.runtime.batch.cross_entropy import nonzero
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.batch.heads import Head, nearest_weights
from devkit.runtime.batch.pooling import Calls, Doubt, Pool, Pooled, Row
from devkit.runtime.batch.stack import call_stack, ended_loops, may_be_skipped, places_after, site_of
from devkit.runtime.batch.terms import Cover, LossGraph, Term, Use

Pair = tuple[torch.Tensor, torch.Tensor]
# In a smaller part or batch, a classifier's labels may count up from 0 on every rank by chance.
_FEWEST_COUPLED_ROWS, _SMALLEST_COUPLED_BATCH = 3, 8


@dataclass
class Losses:
    """Numbers as this rank computed them, each with a stand-in whose mean over the ranks is the whole batch's value."""

    loss: Pair
    weight: float  # of this rank's samples
    scale: torch.Tensor | None = None  # what the loss was last multiplied by, as for accumulation
    terms: list[Pair] = field(default_factory=list)


def stand_in(value: torch.Tensor, passes: Sequence[Losses]) -> torch.Tensor:
    """The stand-in of a number that is a loss of these passes, a term of one, or their sum. Of any other it is NaN.

    They are recognised by value, so `.item()` and `.detach()` make no difference. A match on only some ranks is a
    coincidence, and the NaN of the others then shows in the ranks' sum. A rank that had no samples has no say.
    """
    if not passes:
        return torch.full_like(value, torch.nan)
    if not any(each.weight for each in passes):
        return torch.zeros_like(value)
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
        value = value.detach().reshape(()) if value.dim() else value.detach()
        return value.to(device, torch.float32, non_blocking=value.is_cpu)
    return torch.full((), float(value), dtype=torch.float32, device=device)


class BackwardPass:
    """One call of `Runtime.backward`."""

    def __init__(
        self, group: DataGroup, pool: Pool, loss_scale: torch.Tensor | float, *, is_accumulating: bool
    ) -> None:
        self._group, self._pool, self._weight, self._device = group, pool, group.weight, group.job.backend.device
        self._loss_scale, self._is_accumulating = loss_scale, is_accumulating
        self._running = call_stack(with_loops=False) if group.size > 1 else []
        self._settled: dict[Term, torch.Tensor | None] = {}  # each term's new gradient; None keeps torch's
        self._learned: list[Pair] = []  # factors of terms, each with the gradient that it would lack
        self._opaque_sites: list[str] = []
        self._totals: dict[str, Sequence[torch.Tensor | int]] = {}  # the targets of all calls at each new site

    @property
    def _site(self) -> str:
        """That of this call."""
        return site_of(self._running[:2], ())

    def run(self, loss: torch.Tensor, count: torch.Tensor | float | None, *, is_sum: bool) -> Losses:
        group, weight, own = self._group, self._weight, as_number(loss, self._device).clone()
        is_pooled, value = group.size > 1 and count is None and not is_sum, own
        factor: torch.Tensor | float = group.size * bool(weight) if is_sum else weight
        self._graph = LossGraph(loss)
        terms = self._graph.find_terms() if is_pooled else {}
        if count is not None:
            count = as_number(count, self._device) * bool(weight)
            self._drop_gradients_unless(count > 0)
            value, factor = value.where(count > 0, 0), self._factor_for(count)
        elif not weight:
            self._drop_gradients_unless(torch.zeros((), dtype=torch.bool, device=self._device))
            value = torch.zeros_like(value)
        for use in (use for term, use in terms.items() if not term.is_mean):
            value = value.where(~use.derivative.isinf(), 0)  # The caller has divided a sum of nothing by 0.
        scale = _last_factor(loss) if group.size > 1 and not self._graph.term else None
        self._losses = Losses((own, _times(value, factor)), weight, scale)
        if group.size > 1:
            are_sites_single = count is not None or self._settle(terms)
            group.handed_out.check_backward(lambda: is_pooled and not (are_sites_single and self._graph.has_only_terms))
        # Through NaN gradients every rank learns of one rank's bad loss, with no collective of its own.
        self._guarded_scale = value * 0 + self._loss_scale
        factors = [(loss, factor), *self._learned]
        roots = [(root, _times(self._guarded_scale, by).to(root).reshape(root.shape)) for root, by in factors]
        roots += group.sharded.zero_gradients(loss, is_accumulating=self._is_accumulating)
        Term.reweigh, group.adds_losses = self._reweigh if is_pooled else None, is_sum
        try:
            torch.autograd.backward([root for root, _ in roots], [gradient for _, gradient in roots])
        finally:
            Term.reweigh, group.adds_losses = None, False
        if group.split and 1 < group.split.rows == len(self._opaque_sites):  # They may be one for each sample.
            self._pool.doubt_if_changed(self._opaque_sites, Doubt.REPEATED_CALLS)
        return self._losses

    def _factor_for(self, count: torch.Tensor) -> torch.Tensor | float:
        """What weighs a loss that is a mean over a count of the caller's."""
        if self._group.size == 1:
            return count.sign()
        site = f"count= {self._site}"
        calls, rows = ({site: Calls()}, {(site, 0): self._stack(count, 1)}) if self._weight else ({}, {})
        pooled = self._pool.exchange(calls, rows, is_accumulating=self._is_accumulating).get((site, 0))
        return self._weight if pooled is None else pooled.gradient * count

    def _settle(self, uses: Mapping[Term, Use]) -> bool:
        """Agree with the other ranks on the terms' new gradients. Returns whether each site was called once."""
        by_site = defaultdict[str, list[Term]](list)
        for term in uses:
            by_site[site_of(term.stack, self._running)].append(term)
        by_key = {(site, call): term for site, terms in by_site.items() for call, term in enumerate(terms)}
        calls, rows = {}, {}
        if self._weight:
            calls = {site: self._calls(site, terms) for site, terms in by_site.items()}
            rows = {key: self._row(key[0], term, uses[term]) for key, term in by_key.items()}
        # Ranks that draw their own batches may each draw another task.
        stacks = [by_site[site][0].stack for site in calls if self._group.split]
        later = (places for stack in stacks for places in places_after(stack, self._running))
        pooled = self._pool.exchange(calls, rows, later, is_accumulating=self._is_accumulating)
        for key, term in by_key.items():
            self._settled[term] = self._new_gradient(term, uses[term].derivative, pooled.get(key))
        return len(by_key) == len(by_site)

    def _calls(self, site: str, terms: Sequence[Term]) -> Calls:
        split, is_looped = self._group.split, False
        loops = [ended_loops(term.stack, self._running) for term in terms]
        if self._pool.is_new(site):
            self._totals[site] = sum(term.count for term in terms), sum(term.cover.size for term in terms)
            is_looped = split is not None and split.rows == 1 and any(loops)
        calls = Calls.of([term.cover for term in terms], split, is_looped)
        if not any(loops):
            return calls
        names, heads = self._group.weight_names(), []
        is_cut = not calls.may_be_whole and any(term.cover.is_view for term in terms)  # at places of the rank's own
        for term, ended in zip(terms, loops, strict=True):
            labels = () if is_cut else (term.cover.column, *(iteration.name for _, iteration in ended))
            heads.append(Head(nearest_weights(term.cover.logits, names), labels))
        # Calls on the same targets lack them all together.
        are_alike = len(set(heads)) < len({term.cover.address for term in terms})
        return calls._replace(heads=tuple(heads), is_unclear=are_alike and may_be_skipped(terms[0].stack, loops[0]))

    def _row(self, site: str, term: Term, use: Use, may_be_learned: torch.Tensor | bool = False) -> torch.Tensor:
        derivative, is_learned = use.derivative.detach(), use.derivative.requires_grad
        # A learned factor of a sum may be its divisor, which would have to be pooled too.
        is_hidden = term.hides_count | may_be_learned | (is_learned and not term.is_mean)
        doubt: torch.Tensor | int = is_hidden * int(Doubt.HIDDEN_COUNT)
        if is_learned and LossGraph(use.derivative).has_terms:
            doubt = Doubt.NOT_LINEAR
        elif not (term.is_mean or use.is_scaled):
            doubt = Doubt.UNDIVIDED
        # What a first pass did not show would be chance in a later one.
        is_coupled = self._pool.is_new(site) and self._may_be_coupled(term.cover)
        if term.is_mean:
            return self._stack(term.count, derivative, doubt, is_coupled)
        if self._graph.has_branches:
            doubt = as_number(doubt, self._device).where(~derivative.isinf(), int(Doubt.DIVIDED_BY_ZERO))
        # What the caller divides a sum by is its count.
        count = (derivative != 0) / nonzero(derivative.abs())
        divisor = count if use.divisor is None else use.divisor.detach().reshape(())
        samples = self._group.split.rows if self._group.split else term.cover.rows
        is_one, is_samples, is_targets = ((divisor - each).abs() < 1e-3 for each in (1, samples, term.count))
        has_targets, sole_divisor = term.count > 0, divisor.round() * ((divisor - count).abs() < 1e-3 * count)
        signs = (is_one & ~has_targets, ~is_samples, has_targets & ~is_targets)
        is_constant = self._pool.is_new(site) and _may_be_constant(
            term, use, count, samples, *self._totals.get(site, ())
        )
        return self._stack(count, derivative.sign(), doubt, is_coupled, is_constant, *signs, term.count, sole_divisor)

    def _may_be_coupled(self, cover: Cover) -> torch.Tensor | bool:
        """Whether the right class of this rank's i-th sample is the i-th, as where it is to pick its own partner."""
        split, targets = self._group.split, cover.matches
        if targets is None or not split or split.size < _SMALLEST_COUPLED_BATCH:
            return False
        is_whole_part = _FEWEST_COUPLED_ROWS <= split.rows == len(targets)
        return is_whole_part and (targets == torch.arange(len(targets), device=targets.device)).all()

    def _stack(self, *numbers: torch.Tensor | float) -> torch.Tensor:
        """A `Row` that begins with this rank's weight and these numbers."""
        given = (self._weight, *numbers) if self._weight else ()
        if self._device.type == "cpu":  # Reading a number waits for nothing here, and is quicker than an operator.
            return torch.tensor([*map(float, given), *[0] * (len(Row._fields) - len(given))], dtype=torch.float32)
        row = torch.zeros(len(Row._fields), dtype=torch.float32, device=self._device)
        for place, number in zip(row, given, strict=False):
            place.fill_(number.detach().reshape(()) if isinstance(number, torch.Tensor) else number)
        return row

    def _new_gradient(self, term: Term, derivative: torch.Tensor, pooled: Pooled | None) -> torch.Tensor | None:
        if not self._weight:
            return torch.zeros((), device=self._device)
        if term.is_mean:
            mean = term.value.float()
            share = self._weight if pooled is None else term.count.float() * self._group.size / pooled.count_
            self._losses.terms.append((mean, _times(mean, share)))
        if pooled is None:
            return None
        slope = derivative.detach().nan_to_num(posinf=0, neginf=0)
        gradient = pooled.gradient * term.count if term.is_mean else pooled.gradient
        own, share = self._losses.loss
        self._losses.loss = (own, share + (term.value * (gradient - self._weight * slope)).float())
        if derivative.requires_grad and term.is_mean:  # Its factor must see the whole batch's mean, too.
            weight = (gradient / slope).where(slope != 0, pooled.per_count * term.count)
            self._learned.append((derivative, term.value * (weight - self._weight)))
        return gradient

    @torch.no_grad()
    def _reweigh(self, term: Term, given: torch.Tensor) -> torch.Tensor:
        gradient = self._settled[term] if term in self._settled else self._settle_opaque(term, given)
        return given if gradient is None else (gradient * self._guarded_scale).to(given)

    def _settle_opaque(self, term: Term, given: torch.Tensor) -> torch.Tensor | None:
        """A term in compiled code, or behind another function that only a backward pass can see through."""
        self._opaque_sites.append(site := f"{self._site} {len(self._opaque_sites)}")
        if term.value.dim():  # How it is reduced cannot be seen, so the ranks only compare their counts.
            self._pool.exchange_one(site, self._stack(term.count, 1, Doubt.HIDDEN_COUNT))
            return None
        derivative = given / (self._loss_scale * (self._weight or 1))
        may_be_learned: torch.Tensor | bool = self._graph.may_learn_a_factor
        if self._weight and not may_be_learned and self._graph.may_learn_factors:
            factor = derivative if term.is_mean else derivative * nonzero(term.count)
            outer = self._losses.scale  # which is plainly not learned, and may follow a schedule
            may_be_learned = self._pool.has_moved(site, factor if outer is None else factor / outer)
        row = self._row(site, term, Use(derivative), may_be_learned)
        return self._new_gradient(term, derivative, self._pool.exchange_one(site, row))

    def _drop_gradients_unless(self, counts: torch.Tensor) -> None:
        """A gradient of 0 is not enough for a rank with nothing to count: it is NaN where the loss divides by 0."""
        for node in self._graph.edges:
            if node.next_functions:  # A weight's own node outlives this pass.
                node.register_prehook(functools.partial(_masked, counts))


def _times(value: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    """An even share weighs 1, and on a small model each operator that is spared shows."""
    return value if isinstance(factor, float) and factor == 1 else value * factor


def _may_be_constant(term: Term, use: Use, count: torch.Tensor, *counts: torch.Tensor | int) -> torch.Tensor | bool:
    """Whether a sum is scaled by plain numbers alone, of which none is one of these counts, or that of its targets."""
    divisors = [private.divisor_of(node) for node in use.divisions]
    if any(isinstance(divisor, torch.Tensor) for divisor in divisors):
        return False
    counts += (nonzero(term.count), term.cover.size, term.cover.length)
    given, counted = (torch.stack([as_number(n, count.device) for n in each]) for each in ((count, *divisors), counts))
    return ~((given[:, None] - counted).abs() < 1e-5 * counted).any()


def _last_factor(loss: torch.Tensor) -> torch.Tensor | None:
    """The constant by which the loss was multiplied or divided last, if it was."""
    node = loss.grad_fn
    if node is None or not node.name().startswith(("Div", "Mul")) or any(each for each, _ in node.next_functions[1:]):
        return None
    with torch.no_grad():
        factor = private.call_node(node, [torch.ones_like(loss)])[0]
    return None if factor is None else as_number(factor, loss.device)


def _masked(keep: torch.Tensor, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else each.where(keep.to(each.device), 0) for each in gradients)
