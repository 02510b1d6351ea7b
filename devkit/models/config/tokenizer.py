"""The tokenizer that --tokenizer names, and the template that --chat-template does."""

import json
import os
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from devkit.core.errors import Refusal
from devkit.models.config import hub

END_OF_TEXT = "<|endoftext|>"


def load_tokenizer(
    name: str, trust_remote_code: bool = False, alternative: str = "Or choose another with --tokenizer, such as bytes."
) -> PreTrainedTokenizerBase:
    """The tokenizer of a Hub id or a folder, or "bytes"."""
    if name == "bytes":
        return bytes_tokenizer()
    name = os.path.expanduser(name)

    def from_files(local_files_only: bool) -> PreTrainedTokenizerBase:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, local_files_only=local_files_only
        )
        # Given a config but no tokenizer files, transformers makes a tokenizer that turns all text into nothing.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError("it has no vocabulary")
        return tokenizer

    return hub.load("tokenizer", name, from_files, alternative)


def load_chat_template(name: str, trust_remote_code: bool = False) -> str | dict[str, str]:
    """The template in a Jinja file, a tokenizer_config.json, or the Hub id or folder of a tokenizer."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        template = _template_in_file(path)
    elif path.suffix.lower() in (".jinja", ".jinja2", ".j2", ".json", ".txt") or "{" in name:
        raise Refusal(f"--chat-template {name[:200]} is not a file. Save the template in one, and give its path.")
    elif (path / "chat_template.jinja").is_file() and not (path / "tokenizer_config.json").exists():
        template = _template_in_file(path / "chat_template.jinja")
    else:
        template = load_tokenizer(name, trust_remote_code, "Or give --chat-template a Jinja file.").chat_template
    if not template:
        raise Refusal(f"--chat-template {name} has no chat template. Give a Jinja file, or an instruction-tuned model.")
    return template


def _template_in_file(path: Path) -> str | dict[str, str] | None:
    try:
        text = path.read_text("utf-8-sig")
        template = json.loads(text).get("chat_template") if path.suffix.lower() == ".json" else text
        return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise Refusal(f"--chat-template {path} cannot be read: {error}. Give a Jinja file in UTF-8.") from error


def is_bytes_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether it is `bytes_tokenizer`, or one that was saved and loaded again."""
    if len(tokenizer) != 257 or not hasattr(tokenizer, "backend_tokenizer"):
        return False
    theirs, ours = (json.loads(each.backend_tokenizer.to_str()) for each in (tokenizer, bytes_tokenizer()))
    return all(theirs[part] == ours[part] for part in ("normalizer", "pre_tokenizer", "model", "added_tokens"))


def bytes_tokenizer() -> PreTrainedTokenizerBase:
    """The tokenizer whose ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    backend = Tokenizer(models.BPE(vocab=byte_vocabulary(), merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.add_special_tokens([END_OF_TEXT])
    return byte_level_tokenizer(backend)


def byte_level_tokenizer(backend: Tokenizer) -> PreTrainedTokenizerFast:
    """transformers' tokenizer around a byte-level one, in which `END_OF_TEXT` both begins and ends a text."""
    backend.decoder, inputs = decoders.ByteLevel(), ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT, model_input_names=inputs
    )


def byte_vocabulary() -> dict[str, int]:
    """Each byte by ByteLevel's spelling: a visible one as itself, and the others as the characters from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = (byte for byte in range(256) if chr(byte) not in visible)
    return visible | dict(zip(alphabet[len(visible) :], others, strict=True))


def bare_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    """Its backend without truncation, padding or a post-processor. Copying the vocabulary too would take seconds."""
    own = tokenizer.backend_tokenizer
    bare = Tokenizer(own.model)
    bare.normalizer, bare.pre_tokenizer = own.normalizer, own.pre_tokenizer
    bare.add_tokens([token for _, token in sorted(own.get_added_tokens_decoder().items())])
    return bare
