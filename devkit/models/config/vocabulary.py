"""Makes a model's vocabulary and special tokens agree with its tokenizer's."""

from collections.abc import Iterable

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from devkit.core.errors import Refusal
from devkit.models.config.facts import text_config

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def grow_vocabulary(config: PreTrainedConfig, ids: Iterable[int], set_by_user: set[str]) -> None:
    """Make room for these token ids."""
    text, needed = text_config(config), max(ids, default=0) + 1
    if needed > text.vocab_size and "vocab_size" in set_by_user:
        raise Refusal(
            f"--model-set vocab_size={text.vocab_size} is smaller than the tokenizer's vocabulary of {needed}. "
            "Raise it, leave it out, or choose a smaller --tokenizer, such as bytes."
        )
    text.vocab_size = max(text.vocab_size, needed)


def special_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int | None]:
    ids = {field: getattr(tokenizer, field) for field in SPECIAL_IDS}
    # The embedding of the pad token is frozen at zero, which must not happen to a token that occurs in the data.
    if ids["pad_token_id"] in (tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id):
        ids["pad_token_id"] = None
    return ids


def ordinary_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The ids that text can hold. Some releases have special tokens beyond their embedding, such as one for images."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return (set(tokenizer.get_vocab().values()) - special) | {tokenizer.eos_token_id or 0, tokenizer.bos_token_id or 0}


def compare_tokenizers(
    config: PreTrainedConfig, given: PreTrainedTokenizerBase, own: PreTrainedTokenizerBase | None, source: str
) -> tuple[dict[str, int | None], list[str]]:
    """The special ids that must follow `given`, and a warning if it is not one that the model has learned.

    `own` is the tokenizer that came with the model, if one did.
    """
    ids = special_ids(given)
    if own is not None and own.get_vocab().items() <= given.get_vocab().items():
        return {field: value for field, value in ids.items() if getattr(given, field) != getattr(own, field)}, []
    if own is not None:
        cause = f"gives tokens other ids than the tokenizer of {source} does"
    else:
        ends = getattr(text_config(config), "eos_token_id", None)
        if given.eos_token_id in (ends if isinstance(ends, list) else [ends]):
            return {}, []
        cause = f"ends a text with token {given.eos_token_id}, and the config of {source} with {ends}"
    return ids, [
        f"warning: --tokenizer {cause}, so the pretrained embeddings may stand for other text, and have to be learned "
        "again. The exported model takes this tokenizer's special tokens."
    ]
