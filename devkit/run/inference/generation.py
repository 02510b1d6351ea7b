"""Draws tokens from a model, one at a time."""

import time
from collections.abc import Collection, Iterator, Sequence

import torch
from transformers import PreTrainedModel

from devkit.core.errors import Failure, Refusal


@torch.no_grad()
def generate(
    model: PreTrainedModel,
    prompt: Sequence[int],
    *,
    known: int,
    stop_ids: Collection[int],
    tokens: int,
    context: int | None,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int = 0,
    seconds: float = float("inf"),
) -> Iterator[int]:
    """The tokens after the prompt. Only the first `known` are drawn from: a model's vocabulary may be padded.

    The model sees at most `context` tokens, as it did in training. transformers' `generate` cannot slide a window, and
    a model trained on short rows falls apart beyond them.
    """
    ids, cache, start, vocabulary = list(prompt), None, 0, len(model.get_input_embeddings().weight)
    if max(ids) >= vocabulary:
        raise Refusal(f"The prompt has token {max(ids)}, but the model knows {vocabulary}. Give its own --tokenizer.")
    generator, deadline = torch.Generator().manual_seed(seed), time.monotonic() + seconds
    for _ in range(tokens):
        if context and len(ids) - start > context:
            # Half a window at once, so that the cache serves the other half.
            start, cache = len(ids) - (context if cache is None else max(context // 2, 1)), None
        unseen = torch.tensor([ids[start:] if cache is None else ids[-1:]], device=model.device)
        output = model(input_ids=unseen, use_cache=True, **({} if cache is None else {"past_key_values": cache}))
        cache = getattr(output, "past_key_values", None)
        token = _draw(output.logits[0, -1, :known].float().cpu(), temperature, top_k, generator)
        if token in stop_ids or time.monotonic() > deadline:
            return
        ids.append(token)
        yield token


def _draw(logits: torch.Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    if logits.isnan().any():
        raise Failure("The model's output is not finite, so its training diverged. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    best, indices = logits.topk(min(top_k or len(logits), len(logits)))
    weights = ((best - best[0]) / max(temperature, 1e-6)).softmax(0)
    return int(indices[torch.multinomial(weights, 1, generator=generator)])
