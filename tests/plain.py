"""The reference for every number: one process, transformers' own eager model, and a loop of plain PyTorch."""

import copy
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM


@dataclass
class History:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)  # for each step, by parameter name
    val_loss: float | None = None


def load(config, weights):
    model = AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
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


def train(model, batches, validation, *, lr, clip_norm, **objective):
    """AdamW with no warm-up, on a cosine from `lr` to a tenth of it."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, foreach=False)
    history = History()
    for step, rows in enumerate(batches, 1):
        for group in optimizer.param_groups:
            group["lr"] = lr * (0.1 + 0.45 * (1 + math.cos(math.pi * step / len(batches))))
        loss = mean_loss(model, rows, **objective)
        loss.backward()
        history.losses.append(loss.item())
        history.gradients.append({name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None})
        history.norms.append(math.sqrt(sum(g.double().square().sum() for g in history.gradients[-1].values())))
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        history.val_loss = mean_loss(model.eval(), validation).item()
    return history
