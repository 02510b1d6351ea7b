"""Trains on a loss over preference pairs, such as DPO's, through the model's `log_probs` and weights."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.batches import Batch, Feed
from devkit.data.formats.conversation import IGNORE
from devkit.data.sampling.rows import Rows
from devkit.launchers.stopping import Stopper
from devkit.run.objectives.reference import Reference
from devkit.runtime.runtime import Runtime

if TYPE_CHECKING:
    from devkit.lm.engine.model import LanguageModel

# From the answers' summed log-probabilities and the reference's, both [pair, chosen or rejected], to numbers by name,
# each with a value for each pair. The mean of "loss" is trained.
PairLoss = Callable[[torch.Tensor, torch.Tensor], Mapping[str, torch.Tensor]]

_SAY_SECONDS, _SAVE_SECONDS = 30, 300


def check_halved_rows(settings: Settings, model_type: str) -> None:
    """Without document attention, each half of a row goes through the model as a row of its own."""
    if settings.cp * settings.pp > 1:
        raise Refusal(f"--cp and --pp cannot serve pairs for {model_type}, which cannot pack. Use --dp-mode fsdp.")
    if (settings.seq_len or 0) % (multiple := 2 * settings.tp):
        raise Refusal(f"For {model_type} each answer has half a row. Give a --seq-len that divides by {multiple}.")


class Preferences:
    """What `Run.preferences` returns. The methods must be called on every rank."""

    def __init__(
        self, rt: Runtime, model: "LanguageModel", settings: Settings, loss: PairLoss, reference: Reference, train: Rows
    ) -> None:
        self._rt, self._model, self._loss, self._reference, self._train = rt, model, loss, reference, train
        self._copies = settings.tp * settings.cp  # the ranks of one stage that have the same rows
        self._stages, self._row_parts = settings.pp, settings.cp
        self._names = _check_loss(loss, rt.device)

    def forward_backward(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Make the gradients of the mean loss over all ranks' pairs. Returns the means, as `run.report` takes them."""
        rt, totals = self._rt, torch.zeros(len(self._names), device=self._rt.device)
        batch, answers, lines = self._lay_out(self._train, batch)
        references = [self._on_device(self._reference.scores[each]) for each in lines]
        targets = (batch.targets != IGNORE).sum() * self._row_parts
        counts = rt.sum(torch.stack([targets, torch.full_like(targets, sum(map(len, lines)))]))
        targets, pairs = (counts // (self._copies * self._stages)).float()

        def weigh(index: int, log_probs: torch.Tensor) -> torch.Tensor:
            # The loss has the gradient of the cross-entropies, each weighted by the loss's slope in it. They are
            # averaged over the targets, and this loss is over the pairs.
            with torch.enable_grad():
                log_probs = log_probs.detach().requires_grad_()
                sums = self._summed(log_probs, answers[index], references[index])
                (slopes,) = torch.autograd.grad(sums[0], log_probs)
            totals.add_(sums.detach())
            return -slopes * (targets / pairs)

        # With dropout, the model would differ from its reference before it has learned anything.
        self._model.forward_backward(batch, weigh=weigh, dropout=False)
        means = dict(zip(self._names, rt.sum(totals) / (self._copies * pairs), strict=True))
        return means | {"loss": means["loss"] * rt.is_main, "pairs": pairs}  # A report adds up the ranks' losses.

    def validate(self, rows: Rows, batches: Iterable[Batch]) -> dict[str, float]:
        """The means over these batches of `rows`."""
        totals, pairs = torch.zeros(len(self._names), device=self._rt.device), 0
        for given in batches:
            batch, answers, lines = self._lay_out(rows, given)
            for log_probs, own, each in zip(self._model.log_probs(batch, whole_rows=True), answers, lines, strict=True):
                totals += self._summed(log_probs, own, self._on_device(self._reference.scores[each]))
                pairs += len(each)
        return dict(zip(self._names, (self._rt.sum(totals) / self._rt.sum(pairs)).tolist(), strict=True))

    def score_reference(self, feed: Feed, needed: Mapping[Rows, np.ndarray], stopper: Stopper) -> None:
        """Score these rows with the model as it is, but for those that an earlier launch did. A signal ends it."""
        reference = self._reference
        needed = {rows: reference.unscored(rows, indices) for rows, indices in needed.items()}
        if not (total := sum(int(reference.counts(rows, indices).sum()) for rows, indices in needed.items())):
            return
        say(f"Scoring {total:,} pairs with the starting model, which is their reference.")
        began = said = saved = time.monotonic()
        unscored = np.isnan(reference.scores[:, 0]).sum()
        for rows, given in ((each, batch) for each in needed for batch in feed.validation(each, needed[each])):
            if stopper.should_interrupt():
                break
            batch, answers, lines = self._lay_out(rows, given)
            log_probs = self._model.log_probs(batch, whole_rows=True)
            scores = torch.cat(list(map(_answer_sums, log_probs, answers, map(len, lines))))
            reference.add(np.concatenate(lines), scores.cpu().numpy())
            if (now := time.monotonic()) > said + _SAY_SECONDS:
                done, said = unscored - np.isnan(reference.scores[:, 0]).sum(), now
                say(f"scoring: {done / total:.0%} after {now - began:,.0f} s")
            if now > saved + _SAVE_SECONDS:
                reference.save()
                saved = now
        reference.save()

    def _summed(self, log_probs: torch.Tensor, answers: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        """Each of the loss's numbers, summed over a micro-batch's pairs."""
        numbers = self._loss(_answer_sums(log_probs, answers, len(reference)), reference)
        return torch.stack([numbers[name].float().sum() for name in self._names])

    def _lay_out(self, rows: Rows, batch: Batch) -> tuple[Batch, torch.Tensor, list[np.ndarray]]:
        """The batch for the model, each position's answer within its micro-batch, and each of those' pairs."""
        assert batch.rows is not None
        counts = self._reference.counts(rows, batch.rows)
        firsts = self._on_device(2 * (np.cumsum(counts, 1) - counts)).unsqueeze(-1)
        lines = [self._reference.lines(rows, indices) for indices in batch.rows]
        if batch.documents is not None:
            return batch, firsts + (batch.documents == 0).cumsum(-1) - 1, lines
        given = {name: getattr(batch, name) for name in ("inputs", "targets", "weights")}
        halves: dict[str, Any] = {name: each.reshape(len(each), -1, each.size(2) // 2) for name, each in given.items()}
        answers = torch.stack([firsts, firsts + 1], 2).flatten(1, 2)
        return replace(batch, **halves), answers.expand_as(halves["targets"]), lines

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self._rt.backend.pin_memory else tensor).to(self._rt.device, non_blocking=True)


def _answer_sums(log_probs: torch.Tensor, answers: torch.Tensor, pairs: int) -> torch.Tensor:
    """[pair, chosen or rejected]. Padding scores 0, so it may count for the next row's answer, or for a spare one."""
    places = answers.flatten().clamp(max=2 * pairs)
    return log_probs.new_zeros(2 * pairs + 1).index_add(0, places, log_probs.flatten())[:-1].view(pairs, 2)


def _check_loss(loss: PairLoss, device: torch.device) -> list[str]:
    """The names of the loss's numbers, with "loss" first."""
    scores = -torch.arange(1.0, 7.0, device=device).view(3, 2)
    numbers = loss(scores.clone().requires_grad_(), scores)
    is_by_pair = isinstance(numbers, Mapping) and all(getattr(each, "shape", None) == (3,) for each in numbers.values())
    if not (is_by_pair and "loss" in numbers and numbers["loss"].requires_grad):
        raise Refusal(
            'A loss over pairs must return a dict with "loss", made from the log-probabilities by differentiable '
            "operations. Give each entry one value for each pair, and take no mean: devkit averages over the batch."
        )
    return list(dict.fromkeys(["loss", *numbers]))
