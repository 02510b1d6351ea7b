"""The tokenizer that --tokenizer names."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

END_OF_TEXT = "<|endoftext|>"


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    if name == "bytes":
        return bytes_tokenizer()
    return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)


def bytes_tokenizer() -> Any:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a text."""
    backend = Tokenizer(models.BPE(vocab=byte_vocabulary(), merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END_OF_TEXT])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        model_input_names=["input_ids", "attention_mask"],
    )


def byte_vocabulary() -> dict[str, int]:
    """ByteLevel spells a visible byte as itself, and the others, in order, as the characters from 256 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = {character: ord(character) for character in alphabet if ord(character) < 256}
    others = (byte for byte in range(256) if chr(byte) not in visible)
    return visible | dict(zip(alphabet[len(visible) :], others, strict=True))
