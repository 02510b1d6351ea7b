"""Text from a trained model."""

import shlex
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal, printable
from devkit.core.quiet import silence_libraries
from devkit.loop.report.console import write
from devkit.models import hub
from devkit.models.architecture import auto_class
from devkit.models.spec import max_positions
from devkit.models.tokenizer import load_tokenizer
from devkit.run.export import TRANSFORMED, describe_transformed

# About a second on one slow core.
_QUICK_WEIGHT_BYTES, _QUICK_TOKENS, _QUICK_SECONDS = 100e6, 200, 3.0


def has_tokenizer(model_folder: Path) -> bool:
    return (model_folder / "tokenizer_config.json").is_file() or (model_folder / "tokenizer.json").is_file()


def load_model(model_folder: Path, trust_remote_code: bool) -> Any:
    silence_libraries()
    if (model_folder / TRANSFORMED).exists():
        raise Refusal(describe_transformed(model_folder))
    # Naming the attention keeps a config from asking for a kernel, which is code from the Hub.
    options = {"trust_remote_code": trust_remote_code, "attn_implementation": "eager", "use_kernels": False}

    def from_files(local_files_only: bool) -> Any:
        config = AutoConfig.from_pretrained(model_folder, trust_remote_code=trust_remote_code)
        return auto_class(config).from_pretrained(model_folder, local_files_only=local_files_only, **options)

    return hub.load("weights", str(model_folder), from_files)


def context_length(model: Any, seq_len: int | None, pretrained: bool) -> int | None:
    """The most tokens that the model has learned to see at once."""
    if seq_len and not pretrained:
        return seq_len
    return max_positions(model.config)


def prompt_ids(tokenizer: Any, prompt: str) -> list[int]:
    """Without a prompt the model starts a document."""
    if ids := tokenizer(prompt)["input_ids"]:
        return ids
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if start is None:
        raise Refusal("This tokenizer has no token that starts a text. Give one with --prompt.")
    return [start]


@torch.no_grad()
def continue_text(
    model: Any,
    tokenizer: Any,
    prompt: str,
    *,
    tokens: int,
    context: int | None,
    temperature: float = 0.8,
    top_k: int = 50,
    seed: int = 0,
    seconds: float = float("inf"),
) -> str:
    """The prompt and what follows it. The model sees at most `context` tokens, as it did in training.

    transformers' `generate` cannot slide a window, and a model trained on short rows falls apart beyond them.
    """
    ids, cache, start = prompt_ids(tokenizer, prompt), None, 0
    generator, deadline = torch.Generator().manual_seed(seed), time.monotonic() + seconds
    known = len(tokenizer)  # The model's vocabulary may be padded beyond it.
    for _ in range(tokens):
        if context and len(ids) - start > context:
            # Half a window at once, so that the cache serves the other half.
            start, cache = len(ids) - (context if cache is None else max(context // 2, 1)), None
        unseen = torch.tensor([ids[start:] if cache is None else ids[-1:]], device=model.device)
        output = model(input_ids=unseen, use_cache=True, **({} if cache is None else {"past_key_values": cache}))
        cache = getattr(output, "past_key_values", None)
        token = _draw(output.logits[0, -1, :known].float().cpu(), temperature, top_k, generator)
        if token == tokenizer.eos_token_id or time.monotonic() > deadline:
            break
        ids.append(token)
    return tokenizer.decode(ids, skip_special_tokens=True)


def _draw(logits: torch.Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    if logits.isnan().any():
        raise Failure("The model's output is not finite, so its training diverged. Use an earlier checkpoint.")
    if temperature == 0:
        return int(logits.argmax())
    best, indices = logits.topk(min(top_k or len(logits), len(logits)))
    weights = ((best - best[0]) / max(temperature, 1e-6)).softmax(0)
    return int(indices[torch.multinomial(weights, 1, generator=generator)])


def print_sample(model_folder: Path, settings: Settings) -> None:
    """A taste of a finished run, if it is quick to make. The run has succeeded whatever happens here."""
    try:
        size = sum(file.stat().st_size for file in model_folder.glob("*.safetensors"))
        if (model_folder / TRANSFORMED).exists():
            return write(describe_transformed(model_folder))
        if not has_tokenizer(model_folder):
            return
        if size <= _QUICK_WEIGHT_BYTES:
            write(f"\n{printable(_quick_sample(model_folder, settings)).strip()}\n")
        write(f'Generate text with: devkit sample {shlex.quote(str(model_folder.parent))} --prompt "..."')
    except Exception as error:
        write(f"warning: No sample could be made ({type(error).__name__}: {error}).")


def _quick_sample(model_folder: Path, settings: Settings) -> str:
    tokenizer = load_tokenizer(str(model_folder), settings.trust_remote_code)
    model = load_model(model_folder, settings.trust_remote_code)
    context = context_length(model, settings.seq_len, settings.pretrained)
    # A line break, because a model that trained on one long text has hardly seen a document start.
    limits: dict[str, Any] = {"tokens": _QUICK_TOKENS, "context": context, "seconds": _QUICK_SECONDS}
    return "Sample:\n" + continue_text(model, tokenizer, "\n", seed=settings.seed, **limits).strip("\n")
