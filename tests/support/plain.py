"""The reference for every number: one process, transformers' own eager model, and a loop of plain PyTorch."""

import copy
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func


@dataclass
class History:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # for each step, by parameter name
    val_loss: float | None = None
    balancing: "Balancing | None" = None


class Balancing:
    """An MoE's balancing term and its routers' biases, from what the routers return for each row alone."""

    def __init__(self, model):
        self.config, self.terms, self.busiest, self.term = model.config, [], [], 0
        self.counts = {module: 0 for name, module in model.named_modules() if name.endswith(("mlp.gate", "mlp.router"))}
        self.biases = {name: each for name, each in model.named_buffers() if name.endswith("correction_bias")}
        for router in self.counts:
            router.register_forward_hook(self._note)

    def _note(self, router, inputs, outputs):
        logits, _, chosen = outputs
        tokens, experts = logits.shape
        counts = torch.bincount(chosen.flatten(), minlength=experts)
        self.counts[router] += counts
        if alpha := getattr(self.config, "aux_loss_alpha", 0):
            fractions = counts * experts / chosen.numel()
            self.term += tokens * alpha * (fractions * F.normalize(logits.sigmoid(), p=1).mean(0)).sum()
        elif weight := getattr(self.config, "router_aux_loss_coef", 0):
            self.term += (
                tokens * weight * load_balancing_loss_func((logits,), experts, chosen.size(1)) / len(self.counts)
            )

    def end_step(self, tokens):
        """Returns the term to add to the step's mean loss."""
        term, self.term = self.term / tokens, 0
        self.terms.append(torch.as_tensor(term).item())
        self.busiest.append(max((counts.max() / counts.sum()).item() for counts in self.counts.values()))
        for router, counts in self.counts.items():
            if hasattr(router, "e_score_correction_bias"):
                router.e_score_correction_bias += 1e-3 * (counts.double().mean() - counts).sign().float()
            self.counts[router] = 0
        return term


def load(config, weights):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32, **eager)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    return model


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


def mean_loss(model, rows, loss=cross_entropy, counts=None):
    """`rows` are lists of token ids, of any lengths. Each goes through the model alone, so nothing is padded.

    `counts(number, targets)` says which of a row's targets count, if not all do.
    """
    losses = []
    for number, row in enumerate(map(torch.tensor, rows)):
        each = loss(model(input_ids=row[None, :-1], use_cache=False).logits[0], row[1:])
        losses.append(each if counts is None else each[counts(number, row[1:])])
    return sum(each.sum() for each in losses) / sum(map(len, losses))


def train(model, batches, validation, *, lr, clip_norm, balances=False, **objective):
    """AdamW with no warm-up, on a cosine from `lr` to a tenth of it."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, foreach=False)
    history = History(balancing=Balancing(model) if balances else None)
    for step, rows in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = lr * (0.1 + 0.45 * (1 + math.cos(math.pi * step / len(batches))))
        loss = mean_loss(model, rows, **objective)
        term = history.balancing.end_step(sum(len(row) - 1 for row in rows)) if balances else 0
        (loss + term).backward()
        history.losses.append(loss.item())
        history.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        history.norms.append(math.sqrt(sum(g.double().square().sum() for g in history.gradients[-1].values())))
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        history.val_loss = mean_loss(model.eval(), validation).item()
    return history
