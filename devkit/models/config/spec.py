"""What --model, --model-set and --tokenizer name. No model is built here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models.config import hub
from devkit.models.config.architecture import change_config, load_config, repository
from devkit.models.config.moe import choose_balance_weight
from devkit.models.config.multimodal import describe_modalities, keeps_other_modalities
from devkit.models.config.overrides import overridden_fields
from devkit.models.config.presets import PRESETS
from devkit.models.config.quantised import require_readable, take_quantisation
from devkit.models.config.tokenizer import load_chat_template, load_tokenizer
from devkit.models.config.vocabulary import compare_tokenizers, grow_vocabulary, ordinary_ids, special_ids

# How a model is treated. A run keeps the revision that it began with. Revision 1 neither dequantised nor grew
# pretrained weights, kept their special ids, froze nothing, and left load balancing to the model.
REVISION = 2


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    tokenizer: Any  # None when the data is raw tokens and the model brings no tokenizer
    source: str | None  # the Hub id or folder whose weights --pretrained loads
    trust_remote_code: bool
    vocab_size: int
    max_positions: int | None
    notes: tuple[str, ...] = ()  # for the run to print
    revision: int = REVISION
    weights_digest: str | None = None  # of the pretrained weights
    quantisation: Mapping[str, Any] | None = None  # of the pretrained weights, as their config described it
    grown_from: int | None = None  # the vocabulary of the pretrained weights, if the model's is larger
    changed_ids: Mapping[str, int | None] = field(default_factory=dict)  # special ids that are not the pretrained ones
    balance_weight: float = 0.0  # of the loss that balances a mixture of experts
    stop_ids: tuple[int, ...] = ()  # in a run on conversations, the tokens at which generation must stop

    @property
    def is_current(self) -> bool:
        return self.revision >= REVISION

    @property
    def record(self) -> dict[str, Any]:
        """What a run stores, and hands to `resolve_model` at a resume."""
        return {"revision": self.revision, "weights_digest": self.weights_digest}


def resolve_config(settings: Settings) -> Any:
    """The architecture alone, with --model-set applied. No tokenizer is loaded."""
    return change_config(load_config(settings), settings)


def resolve_model(
    settings: Settings, *, raw_tokens: bool = False, earlier: Mapping[str, Any] | None = None
) -> ModelSpec:
    """Downloads all that the model will need, so call it where the other ranks can wait.

    `raw_tokens` says that all the data is tokenised already, so that no tokenizer is needed. `earlier` is what the
    checkpoint that is being resumed says of its model.
    """
    original = load_config(settings)
    stored_vocabulary = getattr(original.get_text_config(decoder=True), "vocab_size", None)
    config, set_by_user = change_config(original, settings), overridden_fields(settings.model_set)
    text = config.get_text_config(decoder=True)
    tokenizer = _resolve_tokenizer(settings, raw_tokens)
    if settings.chat_template:
        if tokenizer is None:
            raise Refusal("--chat-template is saved with a tokenizer, and token ids bring none. Give --tokenizer.")
        tokenizer.chat_template = load_chat_template(settings.chat_template, settings.trust_remote_code)
    if tokenizer is not None and not settings.pretrained:
        grow_vocabulary(config, tokenizer.get_vocab().values(), set_by_user)
        _set_ids(text, special_ids(tokenizer), set_by_user)
    source = repository(settings) if settings.pretrained else None
    spec = ModelSpec(config, tokenizer, source, settings.trust_remote_code, text.vocab_size, max_positions(config))
    if earlier is not None and earlier.get("revision", 1) < REVISION:
        spec = replace(spec, revision=1)
    else:
        quantisation = take_quantisation(config)
        weight, notes = choose_balance_weight(config, set_by_user)
        spec = replace(spec, balance_weight=weight, notes=(*describe_modalities(config, settings.pretrained), *notes))
        if source:
            spec = _fit_vocabulary(_with_quantisation(spec, quantisation), settings, stored_vocabulary)
    if source:
        hub.weights_folder(source)
        if keeps_other_modalities(config):
            hub.processor_files(source)
    return spec


def max_positions(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limits = (getattr(text, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _resolve_tokenizer(settings: Settings, raw_tokens: bool) -> Any:
    if settings.tokenizer or not raw_tokens:
        name = settings.tokenizer or repository(settings) or PRESETS[settings.model].tokenizer
        return load_tokenizer(name, settings.trust_remote_code)
    # Raw tokens need none. A model's own is kept for the export; a preset's may not be the one that made them.
    return _own_tokenizer(settings)


def _own_tokenizer(settings: Settings) -> Any:
    with suppress(Refusal):
        return load_tokenizer(name, settings.trust_remote_code) if (name := repository(settings)) else None
    return None


def _set_ids(config: Any, ids: Mapping[str, int | None], set_by_user: set[str]) -> None:
    for name in ids.keys() - set_by_user:
        setattr(config, name, ids[name])


def _with_quantisation(spec: ModelSpec, quantisation: Mapping[str, Any] | None) -> ModelSpec:
    if not quantisation:
        return spec
    require_readable(quantisation, str(spec.source))
    note = f"note: The weights of {spec.source} are quantised. They are trained and exported in fp32."
    return replace(spec, quantisation=quantisation, notes=(*spec.notes, note))


def _fit_vocabulary(spec: ModelSpec, settings: Settings, stored_vocabulary: int | None) -> ModelSpec:
    """Give a pretrained model the new tokens and the special ids of its tokenizer."""
    config, tokenizer, set_by_user = spec.config, spec.tokenizer, overridden_fields(settings.model_set)
    text, notes, ids = config.get_text_config(decoder=True), list(spec.notes), dict[str, int | None]()
    if settings.tokenizer:
        own = _own_tokenizer(settings)
        ids, warnings = compare_tokenizers(config, tokenizer, own, str(spec.source))
        ids = {name: value for name, value in ids.items() if name not in set_by_user}
        notes += warnings
        _set_ids(text, ids, set_by_user)
        _set_ids(config, {name: value for name, value in ids.items() if name in vars(config)}, set_by_user)
        added = set(tokenizer.get_vocab().items()) - set(own.get_vocab().items() if own is not None else ())
        grow_vocabulary(config, (number for _, number in added), set_by_user)
    if tokenizer is not None:
        grow_vocabulary(config, ordinary_ids(tokenizer), set_by_user)
    grown_from = stored_vocabulary if stored_vocabulary and stored_vocabulary < text.vocab_size else None
    if grown_from:
        notes.append(
            f"note: The embedding grows from {grown_from:,} to {text.vocab_size:,} tokens. Each new one starts as the "
            "mean of the others."
        )
    return replace(spec, vocab_size=text.vocab_size, grown_from=grown_from, changed_ids=ids, notes=tuple(notes))
