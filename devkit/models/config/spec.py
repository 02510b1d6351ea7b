"""What --model, --model-set and --tokenizer name. No model is built here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from devkit.config.settings import ModelOptions, Settings
from devkit.core.errors import Refusal
from devkit.models.config import hub
from devkit.models.config.architecture import change_config, load_config, repository
from devkit.models.config.facts import experts_per_layer, max_positions, text_config
from devkit.models.config.moe import choose_balance_weight
from devkit.models.config.multimodal import describe_modalities, leaves_towers_out, other_modalities
from devkit.models.config.overrides import overridden_fields
from devkit.models.config.presets import PRESETS
from devkit.models.config.quantised import require_readable, take_quantisation
from devkit.models.config.tokenizer import load_chat_template, load_tokenizer
from devkit.models.config.vocabulary import compare_tokenizers, grow_vocabulary, ordinary_ids, special_ids

# That of the release which began a run. Under revision 1 a pretrained embedding never grew, so it keeps its shape.
REVISION = 2
MOST_TOKEN_ROWS = 1024  # Each widens the head by a feature, so beyond them it is quicker to train all of it.


@dataclass(frozen=True)
class ModelSpec:
    """All that is known of a model before it is built."""

    config: PreTrainedConfig
    tokenizer: Any  # None when the data is raw tokens and the model brings no tokenizer
    source: str | None  # the Hub id or folder whose weights --pretrained loads
    trust_remote_code: bool
    vocab_size: int
    max_positions: int | None
    notes: tuple[str, ...] = ()  # for the run to print
    revision: int = REVISION
    weights_digest: str | None = None  # of the pretrained weights
    has_other_weights: bool = False  # than those that the run which is being resumed began with
    quantisation: Mapping[str, Any] | None = None  # of the pretrained weights, as their config described it
    grown_from: int | None = None  # the vocabulary of the pretrained weights, if the model's is larger
    changed_ids: Mapping[str, int | None] = field(default_factory=dict)  # special ids that are not the pretrained ones
    balance_weight: float = 0.0  # of the loss that balances an MoE's experts
    stop_ids: tuple[int, ...] = ()  # in a run on conversations, the tokens at which generation must stop
    teacher: "ModelSpec | None" = None  # the frozen model that this one learns from
    # Under LoRA:
    stored_targets: tuple[str, ...] = ()  # the layers that a resumed run adapts, whatever today's default is
    saved_adapter: Any = None  # the `SavedAdapter` that the run goes on from
    new_tokens: frozenset[int] = frozenset()  # that --tokenizer adds to the model's own
    token_rows: tuple[tuple[int, ...], ...] = ()  # the tokens whose rows are trained, by the launch that added them
    trains_whole_vocabulary: bool = False  # all of the embedding and the head, instead
    starts_training_tokens: bool = False  # whether the last of those is new, so that no checkpoint holds it yet

    @property
    def token_ids(self) -> list[int]:
        """The tokens of `token_rows`, in order."""
        return [token for group in self.token_rows for token in group]

    @property
    def base_record(self) -> dict[str, Any]:
        """What an export needs to read the pretrained weights again."""
        base = hub.lasting_name(str(self.source))
        return {"base": base, "quantisation": self.quantisation, "grown_from": self.grown_from}

    @property
    def record(self) -> dict[str, Any]:
        """What a run stores, and hands to `resolve_model` at a resume."""
        towers = {"towers": self.base_record} if self.source and leaves_towers_out(self.config) else {}
        teacher = {"teacher": self.teacher.record} if self.teacher else {}
        return {"revision": self.revision, "weights_digest": self.weights_digest} | towers | teacher


def resolve_config(settings: ModelOptions) -> PreTrainedConfig:
    """The architecture alone, with --model-set applied. No tokenizer is loaded."""
    return change_config(load_config(settings), settings)


def resolve_model(
    settings: Settings, *, raw_tokens: bool = False, earlier: Mapping[str, Any] | None = None
) -> ModelSpec:
    """The model that the settings name. It downloads all that will be needed, so call it where other ranks can wait.

    `raw_tokens` says that all the data is tokenised already, so that no tokenizer is needed. `earlier` is what the
    checkpoint that is being resumed says of its model.
    """
    original = load_config(settings)
    stored_vocabulary = getattr(text_config(original), "vocab_size", 0)
    config, set_by_user = change_config(original, settings), overridden_fields(settings.model_set)
    text = text_config(config)
    tokenizer = _resolve_tokenizer(settings, raw_tokens)
    if settings.chat_template:
        if tokenizer is None:
            raise Refusal("--chat-template is saved with a tokenizer, and token ids bring none. Give --tokenizer.")
        tokenizer.chat_template = load_chat_template(settings.chat_template, settings.trust_remote_code)
    if tokenizer is not None and not settings.pretrained:
        grow_vocabulary(config, tokenizer.get_vocab().values(), set_by_user)
        _set_ids(text, special_ids(tokenizer), set_by_user)
    source = repository(settings) if settings.pretrained else None
    quantisation, revision = take_quantisation(config), REVISION if earlier is None else earlier.get("revision", 1)
    weight, notes = choose_balance_weight(config, set_by_user)
    notes += describe_modalities(config, settings.pretrained)
    changed_ids, new_tokens = dict[str, int | None](), set[int]()
    if source:
        if quantisation:
            require_readable(quantisation, source)
        if quantisation and not settings.quantize:
            is_4_bit = settings.lora_rank and quantisation.get("load_in_4bit")
            use = "With --quantize nf4 they stay in 4 bits" if is_4_bit else "They are trained and exported in fp32"
            notes.append(f"note: The weights of {source} are quantised. {use}.")
        changed_ids, new_tokens = _fit_to_tokenizer(config, tokenizer, settings, notes, grows=revision > 1)
        hub.weights_folder(source)
        if other_modalities(config):
            hub.processor_files(source)
    grown_from = stored_vocabulary if source and 0 < stored_vocabulary < text.vocab_size else None
    if grown_from:
        sizes = f"from {grown_from:,} to {text.vocab_size:,} tokens"
        notes.append(f"note: The embedding grows {sizes}. Each new one starts as the mean of the others.")
    if revision == 1 and (experts_per_layer(config) or other_modalities(config) or changed_ids):
        notes.append(
            "note: Release 0.1 began this run. From here on any experts are balanced, any tower is frozen, and the "
            "special tokens are those of --tokenizer."
        )
    spec = ModelSpec(
        *(config, tokenizer, source, settings.trust_remote_code, text.vocab_size, max_positions(config), tuple(notes)),
        revision=revision,
        quantisation=quantisation if source else None,
        grown_from=grown_from,
        changed_ids=changed_ids,
        balance_weight=weight,
        new_tokens=frozenset(new_tokens),
    )
    return _for_lora(spec, (earlier or {}).get("lora", {})) if settings.lora_rank else spec


def _for_lora(spec: ModelSpec, stored: Mapping[str, Any]) -> ModelSpec:
    """The spec with what a stored LoRA run trains, or with all of the vocabulary if most of it is to be learned."""
    adapters = stored.get("adapters", {})
    spec = replace(spec, stored_targets=(*adapters.get("targets", ()), *adapters.get("experts", ())))
    if stored.get("whole_vocabulary", bool(stored.get("grown_from"))):  # Release 0.2 did so for any that grew.
        return replace(spec, trains_whole_vocabulary=True)
    if rows := stored.get("token_rows"):
        return replace(spec, token_rows=tuple(map(tuple, rows)))
    is_whole = len(spec.new_tokens) > min(MOST_TOKEN_ROWS, spec.vocab_size // 2)
    return replace(spec, trains_whole_vocabulary=is_whole, starts_training_tokens=is_whole)


def _resolve_tokenizer(settings: ModelOptions, raw_tokens: bool) -> PreTrainedTokenizerBase | None:
    if settings.tokenizer or not raw_tokens:
        name = settings.tokenizer or repository(settings) or PRESETS[settings.model].tokenizer
        return load_tokenizer(name, settings.trust_remote_code)
    # Raw tokens need none. A model's own is kept for the export; a preset's may not be the one that made them.
    return _own_tokenizer(settings)


def _own_tokenizer(settings: ModelOptions) -> PreTrainedTokenizerBase | None:
    with suppress(Refusal):
        return load_tokenizer(name, settings.trust_remote_code) if (name := repository(settings)) else None
    return None


def _set_ids(config: PreTrainedConfig, ids: Mapping[str, int | None], set_by_user: set[str]) -> None:
    for name in ids.keys() - set_by_user:
        setattr(config, name, ids[name])


def _fit_to_tokenizer(
    config: PreTrainedConfig, tokenizer: Any, settings: ModelOptions, notes: list[str], *, grows: bool
) -> tuple[dict[str, int | None], set[int]]:
    """Fit a pretrained model to its tokenizer. Returns the special ids that changed, and the tokens that are new."""
    set_by_user, ids, new = overridden_fields(settings.model_set), dict[str, int | None](), set[int]()
    needed = set() if tokenizer is None else ordinary_ids(tokenizer)
    if settings.tokenizer:
        own = _own_tokenizer(settings)
        ids, warnings = compare_tokenizers(config, tokenizer, own, settings.model)
        ids = {name: value for name, value in ids.items() if name not in set_by_user}
        notes += warnings
        _set_ids(text_config(config), ids, set_by_user)
        _set_ids(config, {name: value for name, value in ids.items() if name in vars(config)}, set_by_user)
        added = {number for _, number in tokenizer.get_vocab().items() - (own.get_vocab() if own else {}).items()}
        needed, new = needed | added, added if own or warnings else set()
    if grows:
        grow_vocabulary(config, needed, set_by_user)
    return ids, new
