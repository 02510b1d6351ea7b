"""Text from a trained model."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.loop.checkpoint.folder import RUN_FILE
from devkit.models.config import hub
from devkit.models.config.architecture import auto_class
from devkit.models.config.facts import max_positions
from devkit.models.config.tokenizer import load_tokenizer
from devkit.models.weights.build import with_own_memory
from devkit.run.export.hf import TRANSFORMED, describe_transformed
from devkit.run.inference.chat import Chat
from devkit.run.inference.generation import generate

# About a second on one slow core.
_QUICK_WEIGHT_BYTES, _QUICK_TOKENS, _QUICK_SECONDS = 100e6, 200, 3.0
_QUESTION = "Hello! What can you tell me?"


def has_tokenizer(model_folder: Path) -> bool:
    return (model_folder / "tokenizer_config.json").is_file() or (model_folder / "tokenizer.json").is_file()


def load_model(model_folder: Path, trust_remote_code: bool, dtype: torch.dtype | str = "auto") -> PreTrainedModel:
    """The model in `dtype`, but for what transformers keeps in fp32, such as rotary frequencies."""
    silence_libraries()
    if (model_folder / TRANSFORMED).exists():
        raise Refusal(describe_transformed(model_folder))
    # Naming the attention keeps a config from asking for a kernel, which is code from the Hub.
    options = {"trust_remote_code": trust_remote_code, "attn_implementation": "eager", "use_kernels": False}

    def from_files(local_files_only: bool) -> PreTrainedModel:
        config = AutoConfig.from_pretrained(model_folder, trust_remote_code=trust_remote_code)
        return auto_class(config).from_pretrained(
            model_folder, dtype=dtype, local_files_only=local_files_only, **options
        )

    return with_own_memory(hub.load("weights", str(model_folder), from_files))


def context_length(model: PreTrainedModel, seq_len: int | None, pretrained: bool) -> int | None:
    """The most tokens that the model has learned to see at once."""
    if seq_len and not pretrained:
        return seq_len
    return max_positions(model.config)


def prompt_ids(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    """The prompt's ids, or without one the token that starts a document."""
    if ids := tokenizer(prompt)["input_ids"]:
        return ids
    start = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else tokenizer.eos_token_id
    if start is None:
        raise Refusal("This tokenizer has no token that starts a text. Give one with --prompt.")
    return [start]


def continue_text(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, **options: Any) -> str:
    """The prompt and what follows it. `options` are those of `generate`."""
    ids = prompt_ids(tokenizer, prompt)
    added = generate(model, ids, known=len(tokenizer), stop_ids=[tokenizer.eos_token_id], **options)
    return tokenizer.decode([*ids, *added], skip_special_tokens=True)


def print_sample(model_folder: Path, settings: Settings) -> None:
    """Print text from a finished run, if that is quick. The run has succeeded whatever happens here."""
    try:
        size = sum(file.stat().st_size for file in model_folder.glob("*.safetensors"))
        if (model_folder / TRANSFORMED).exists():
            return say(describe_transformed(model_folder))
        if not has_tokenizer(model_folder):
            return
        is_chat = bool(json.loads((model_folder.parent / RUN_FILE).read_bytes())["data"].get("conversations"))
        is_chat = is_chat and (model_folder / "chat_template.jinja").is_file()  # Token ids may come without one.
        if size <= _QUICK_WEIGHT_BYTES:
            say(f"\n{_quick_sample(model_folder, settings, is_chat).strip()}\n")
        command = f"devkit sample {shlex.quote(str(model_folder.parent))}"
        say(f"Talk to it with: {command} --chat" if is_chat else f'Generate text with: {command} --prompt "..."')
    except Exception as error:
        say(f"warning: No sample could be made ({type(error).__name__}: {error}).")


def _quick_sample(model_folder: Path, settings: Settings, is_chat: bool) -> str:
    tokenizer = load_tokenizer(str(model_folder), settings.trust_remote_code)
    model = load_model(model_folder, settings.trust_remote_code)
    context = context_length(model, settings.seq_len, settings.pretrained)
    limits: dict[str, Any] = {"tokens": _QUICK_TOKENS, "context": context, "seconds": _QUICK_SECONDS}
    if is_chat:
        answer = "".join(Chat(model, tokenizer, seed=settings.seed, **limits).answer(_QUESTION))
        return f"Sample:\nUser: {_QUESTION}\nAssistant: {answer}"
    # A line break, because a model that trained on one long text has hardly seen a document start.
    return "Sample:\n" + continue_text(model, tokenizer, "\n", seed=settings.seed, **limits).strip("\n")
