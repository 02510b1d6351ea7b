"""Finds out what a model does after its head, by feeding it logits of our choosing. No architecture is assumed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.errors import Refusal
from devkit.core.seeds import host_generators_kept
from devkit.core.shards import local
from devkit.lm.engine.network import MicroBatch, Network, forward_replaced
from devkit.lm.loss.base import scaled_and_capped
from devkit.lm.loss.chunked import summed_loss
from devkit.lm.private import module_hook_count
from devkit.lm.verify.tiny_config import Target
from devkit.lm.verify.tiny_model import NoTinyModel, TinyModel
from devkit.models.config.spec import ModelSpec

_SMALL, _HUGE = 2.0**-10, 2.0**24


@dataclass(frozen=True, kw_only=True)
class HeadReport:
    obstacle: str | None = None  # why the chunked loss would not be the model's own
    adds_loss_terms: bool = False
    reads_decoder: bool = True  # whether the head gets exactly what the plan's decoder returns
    scale: float = 1.0
    cap: float | None = None


@torch.no_grad()
def probe_head(network: Network, micro_batch: MicroBatch) -> HeadReport:
    """What the model does after its head. It must be in evaluation mode, and the micro-batch have two rows or more."""
    report, outputs = _plant_logits(network.model, partial(network.call_model, micro_batch), micro_batch.tokens)
    if outputs is None:
        return report
    _check_causal(network, outputs)
    if report.obstacle or network.plan is None or network.plan.decoder is None:
        return report
    return replace(report, reads_decoder=_is_same(network.hidden_states(micro_batch), outputs))


def probe_tiny_head(spec: ModelSpec, seq_len: int) -> HeadReport:
    """What a run will find, as far as a tiny copy of the model tells before the real one is built."""
    with host_generators_kept(), torch.enable_grad():
        try:
            tiny = TinyModel(spec.config, Target(seq_len=seq_len), torch.device("cpu"), False, spec.trust_remote_code)
        except NoTinyModel:
            return HeadReport()
        call = partial(tiny.model, input_ids=(tokens := tiny.first_probe.tokens), use_cache=False)
        return _plant_logits(tiny.model, call, tokens)[0]


@torch.no_grad()
def _plant_logits(
    model: PreTrainedModel, call: Callable[..., Any], tokens: torch.Tensor
) -> tuple[HeadReport, torch.Tensor | None]:
    """The report, and each position's input to the head, or its logits, where those can be told."""
    head = model.get_output_embeddings()
    if not _is_one_linear_layer(head):
        return HeadReport(obstacle="its head is not one linear layer"), call().logits
    planted = torch.randn(*tokens.shape, head.out_features, generator=torch.Generator().manual_seed(0)) * 8
    planted[0, -1, 0], planted[1, -1, 0] = _SMALL, _HUGE  # A shifted loss never reads the last position.
    head_inputs = []

    def plant(hidden: torch.Tensor) -> torch.Tensor:
        head_inputs.append(hidden)
        torch.set_grad_enabled(True)  # From here on, any weight that joins in marks the logits.
        return planted.to(hidden.device, copy=True)

    with forward_replaced(head, plant), torch.no_grad():
        try:
            output = call(labels=tokens.clone())
        except ValueError:  # GIT's own loss, for one, expects an image's tokens. Training gives such a model no labels.
            head_inputs.clear()
            torch.set_grad_enabled(False)
            output = call()
    if len(head_inputs) != 1 or head_inputs[0].shape[:-1] != tokens.shape or output.logits.shape != planted.shape:
        return HeadReport(obstacle="its head does not map each position to its logits"), None
    logits = output.logits.detach().float().cpu()
    if not _is_cross_entropy(output.loss, logits, tokens.cpu()):
        return HeadReport(obstacle="its loss has terms beyond cross-entropy", adds_loss_terms=True), head_inputs[0]
    scale = logits[0, -1, 0].item() / _SMALL
    cap = logits[1, -1, 0].item() if logits[1, -1, 0] < scale * _HUGE / 2 else None
    expected = scaled_and_capped(planted, scale, cap)
    if output.logits.requires_grad or not torch.allclose(logits, expected, rtol=1e-5, atol=1e-6):
        return HeadReport(obstacle="it changes its logits by more than a scale and a cap"), head_inputs[0]
    return HeadReport(scale=scale, cap=cap), head_inputs[0]


def _is_one_linear_layer(head: nn.Module) -> bool:
    if type(head) is not nn.Linear or module_hook_count(head):
        return False
    return "forward" not in vars(head) or local(head.weight) is not head.weight  # --tp gives it a `forward`.


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), rtol=1e-4, atol=1e-6)


def probe_tokens(rows: int, length: int, vocabulary: int, shared: int) -> torch.Tensor:
    """Rows that agree in their first `shared` tokens, and differ afterwards."""
    tokens = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(0))
    tokens[:, :shared] = tokens[0, :shared].clone()
    return tokens


def _is_cross_entropy(loss: torch.Tensor | None, logits: torch.Tensor, tokens: torch.Tensor) -> bool:
    """Whether the model's loss is the plain cross-entropy, of labels that it shifts or expects shifted, or absent."""
    if loss is None:
        return True
    means = (
        summed_loss(logits[:, :-1], tokens[:, 1:]) / tokens[:, 1:].numel(),
        summed_loss(logits, tokens) / tokens.numel(),
    )
    return any(torch.isclose(loss.detach().float().cpu(), mean, rtol=2e-6, atol=0) for mean in means)


def _check_causal(network: Network, outputs: torch.Tensor) -> None:
    if network.plan is not None:  # Its attention is ours.
        return
    first, second = outputs[:2, 0].detach().float().cpu()
    if (first - second).abs().median() > 1e-5 * first.abs().median():
        raise Refusal(
            f"This {network.model.config.model_type} model reads later tokens, so it would learn to copy its targets. "
            "Use a causal model, or --model-set is_decoder=true if the architecture has that field."
        )
