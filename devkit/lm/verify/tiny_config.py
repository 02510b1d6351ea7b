"""A model's config at a size that runs in a second, with the traits that decide whether a plan is right.

The copy keeps every layer, and so each kind of layer and each boundary between stages. It keeps grouped and single KV
heads, how the heads divide among the ranks, and tied weights. Windows and other lengths that the run's sequences
exceed, the probe's exceed too, and caps are low enough to bite.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from devkit.config.layout import divisors
from devkit.config.settings import BatchShape, Settings
from devkit.models.config.facts import TOP_K_FIELDS, number
from devkit.models.config.size import shallow_copy

Fields = dict[str, Any]

_MOST_HEADS = 16
_LEAST_HEAD_WIDTH = 8
_KV_HEADS = re.compile(r"(?!linear_).*(key_value|kv)_heads")
_QUERY_HEADS = re.compile(r"(?!linear_).*attention_heads(_per_layer)?|n_heads?")
_HEAD_WIDTHS = re.compile(r"(?!linear_|mamba_).*head_dim|rotary_dim")
_MIXER_WIDTHS = re.compile(r".*(head_dim|d_head|headdim|d_state|state_size)")
_MIXER_HEADS = re.compile(r".*(heads|n_groups|ngroups)")
_WIDTHS = re.compile(r".*(intermediate|ffn|hidden_size|_dim$|_rank$|_width$|embedding_size|_inner$|dff$|d_ff$).*")
_LENGTHS = re.compile(r"(?!max_window_layers|.*pattern).*(window|chunk_size|index_topk|floor_scale|max_position).*")
_EXPERTS = re.compile(r"(num|n|moe_num)_(local_|routed_)?experts")
_TOKEN_IDS = re.compile(r".*_token_(id|index)")
_NOT_ARCHITECTURE = ("model_type", "transformers_version", "_name_or_path", "quantization_config")


@dataclass(frozen=True, kw_only=True)
class Target:
    """The run that a tiny config must suit."""

    seq_len: int  # of the run
    tp: int = 1
    ep: int = 1
    length: int = 24  # of the probe's rows

    @classmethod
    def of(cls, settings: Settings) -> "Target":
        unit = math.lcm(8, settings.cp * (settings.tp if settings.sequence_parallel else 1))
        length = -(-max(cls.length, 2 * settings.cp) // unit) * unit
        return cls(seq_len=BatchShape.of(settings).seq_len, tp=settings.tp, ep=settings.ep, length=length)

    @property
    def vocabulary(self) -> int:
        """A size that divides by no number of ranks, and leaves some tokens to each."""
        return self.tp * max(self.tp, 48) - 1

    @property
    def ordinary_tokens(self) -> int:
        """The ids below the special ones."""
        return self.vocabulary - 2


def tiny_configs(config: PretrainedConfig, target: Target) -> Iterator[Callable[[], PretrainedConfig]]:
    """Ways to make the copy, the smallest first. Only building and running one shows whether its fields still agree."""
    config = shallow_copy(config)[0]
    yield lambda: _rebuilt(config, _shrink(config, target, narrows=True, shrinks_towers=True))
    yield lambda: _rebuilt(config, _shrink(config, target, narrows=True, shrinks_towers=False))
    yield lambda: _rebuilt(config, _shrink(config, target, narrows=False, shrinks_towers=True))
    yield lambda: config  # It may be small enough as it is.


def _rebuilt(config: PretrainedConfig, fields: Fields) -> PretrainedConfig:
    copy = type(config)(**fields)
    copy.name_or_path = config.name_or_path  # where the code of a model that ships its own is found
    return copy


def _shrink(config: PretrainedConfig, target: Target, *, narrows: bool, shrinks_towers: bool) -> Fields:
    fields = {name: value for name, value in config.to_dict().items() if name not in _NOT_ARCHITECTURE}
    text = config.get_text_config(decoder=True)
    parts = {
        name: getattr(config, name) for name in config.sub_configs if hasattr(getattr(config, name, None), "to_dict")
    }
    for name in parts:
        del fields[name]
    if narrows:
        _narrow(fields, config.attribute_map, target)
    groups = fields.get(config.attribute_map.get("n_group", "n_group")) or fields.get("num_group") or 1
    _change(fields, lambda name, value: _trait(name, value, groups, target))
    if 0 < number(config, "unpadded_vocab_size") < number(config, "vocab_size") and config is text:
        fields["unpadded_vocab_size"] -= 1  # The model still cuts its logits short.
    for name, part in parts.items():
        is_shrunk = part is text or shrinks_towers  # Some towers' widths are bound to one another in unknown ways.
        own = _shrink(part, target, narrows=narrows, shrinks_towers=shrinks_towers) if is_shrunk else part.to_dict()
        fields[name] = (own if part is text else _with_one_layer(own)) | {"model_type": part.model_type}
    return fields


def _with_one_layer(tower: Fields) -> Fields:
    """A tower's fields, for one layer. Text never reaches them."""
    depths = {name: 1 for name in ("num_hidden_layers", "depth", "num_blocks") if name in tower}
    kinds = {name: value[:1] for name, value in tower.items() if name.endswith("layer_types") and value}
    return tower | depths | kinds


def _trait(name: str, value: float, expert_groups: int, target: Target) -> float:
    """The tiny value of a field that is not a width."""
    if "softcap" in name and value:
        return 2.0
    if not isinstance(value, int):
        return value
    if name.startswith("vocab_size") or name == "unpadded_vocab_size":
        return target.vocabulary
    if _TOKEN_IDS.fullmatch(name) and value >= target.ordinary_tokens:
        return target.vocabulary - (1 if name == "pad_token_id" else 2)
    if (_LENGTHS.fullmatch(name) or name in ("n_positions", "max_seq_len")) and value > 0:
        return min(value, 8) if value < target.seq_len else min(max(value, target.length), 4 * target.length)
    if _EXPERTS.fullmatch(name):
        unit = math.lcm(target.ep * target.tp, 2 * expert_groups)
        return min(value, -(-4 // unit) * unit)
    if name in TOP_K_FIELDS:
        return min(value, 2)
    return value


def _narrow(fields: Fields, aliases: dict[str, str], target: Target) -> None:
    """Make the heads fewer and narrower, and the other widths to match."""
    hidden_name, heads_name = (aliases.get(name, name) for name in ("hidden_size", "num_attention_heads"))
    hidden, heads = fields.get(hidden_name), fields.get(heads_name)
    if not isinstance(hidden, int):
        return

    def is_query_count(name: str) -> bool:
        return name == heads_name or bool(_QUERY_HEADS.fullmatch(name))

    heads = heads if isinstance(heads, int) and heads > 0 else 1
    fewer_kv, fewer = _head_divisors(
        _values(fields, is_query_count) or [1], _values(fields, _KV_HEADS.fullmatch), target
    )
    narrower = _width_divisor(fields, hidden // heads, target)
    # Exact where the heads make up the hidden size, on which many families count.
    small_hidden = heads // fewer * max(2, min(hidden // heads // narrower, 32) // 2 * 2)
    if hidden % (fewer * narrower) == 0 and hidden // heads // narrower <= 32:
        small_hidden = hidden // (fewer * narrower)
    if small_hidden % (heads // fewer) or small_hidden % 4:
        small_hidden = 8 * (heads // fewer)

    def narrowed(name: str, value: float) -> float:
        if not isinstance(value, int) or value <= 0:
            return value
        if is_query_count(name):
            return value // fewer
        if _KV_HEADS.fullmatch(name):
            return value // fewer_kv
        if _HEAD_WIDTHS.fullmatch(name):
            return value // narrower
        if _MIXER_WIDTHS.fullmatch(name):
            return min(value, 8)
        if _MIXER_HEADS.fullmatch(name):
            return min(value, 2)
        if name == hidden_name or (_WIDTHS.fullmatch(name) and value == hidden):
            return small_hidden
        if name == "attention_hidden_size":  # Zamba attends to the hidden states joined with the embeddings.
            return small_hidden * value // hidden
        return min(value, 24 * target.tp) if _WIDTHS.fullmatch(name) else value

    _change(fields, narrowed)
    _fit_rotary_tables(fields, narrower)
    _fit_mamba_heads(fields, small_hidden)


def _head_divisors(query_counts: list[int], kv_counts: list[int], target: Target) -> tuple[int, int]:
    """By how much the KV heads can be divided, and the query heads. Only large groups get smaller."""

    def keeps_traits(counts: list[int], divisor: int) -> bool:
        least = min(count for count in counts)
        divides_alike = all(math.gcd(count // divisor, target.tp) == math.gcd(count, target.tp) for count in counts)
        return divides_alike and least // divisor >= min(least, 2)

    counts = [*query_counts, *kv_counts]
    fewer = fewer_kv = max(divisor for divisor in divisors(math.gcd(*counts)) if keeps_traits(counts, divisor))
    group = math.gcd(*query_counts) // math.lcm(*kv_counts) if kv_counts else 1
    for divisor in divisors(group)[1:-1]:
        if max(query_counts) // fewer > _MOST_HEADS and keeps_traits(query_counts, fewer_kv * divisor):
            fewer = fewer_kv * divisor
    return fewer_kv, fewer


def _width_divisor(fields: Fields, implied: int, target: Target) -> int:
    """By how much every head's width can be divided, so that each stays even, and its rotated part too."""
    widths = _values(fields, _HEAD_WIDTHS.fullmatch)
    main = fields.get("qk_nope_head_dim") or fields.get("head_dim") or implied
    shares = _values(fields, re.compile("partial_rotary_factors?|rotary_pct").fullmatch)
    rotated = [int(width * share) // 2 * 2 for width in (main, *widths) for share in shares]
    common = math.gcd(main, *widths, *rotated)
    least = min(main, math.lcm(_LEAST_HEAD_WIDTH, target.tp))
    fitting = [
        divisor
        for divisor in divisors(common)
        if common // divisor % 2 == 0
        and main // divisor >= least
        and math.gcd(main // divisor, target.tp) == math.gcd(main, target.tp)
    ]
    return max(fitting, default=1)


def _fit_rotary_tables(fields: Fields, narrower: int) -> None:
    """Shorten the lists with an entry for each frequency, or with how many frequencies each axis gets."""
    for name, value in fields.items():
        if isinstance(value, dict):
            _fit_rotary_tables(value, narrower)
        elif name in ("short_factor", "long_factor") and value:
            fields[name] = value[::narrower]
        elif name == "mrope_section" and value:
            each, spare = divmod(sum(value) // narrower, len(value))
            fields[name] = [each + (index < spare) for index in range(len(value))]


def _fit_mamba_heads(fields: Fields, hidden: int) -> None:
    """Keep a Mamba layer's heads a multiple of the hidden size."""
    inner = hidden * (fields.get("mamba_expand") or fields.get("expand") or 1)
    if fields.get("mamba_d_ssm"):
        fields["mamba_d_ssm"] = inner
    widths = {"mamba_n_heads": "mamba_d_head", "mamba_num_heads": "mamba_head_dim", "n_mamba_heads": "mamba_headdim"}
    if "expand" in fields:
        widths["num_heads"] = "head_dim"
    for heads, width in widths.items():
        if isinstance(fields.get(heads), int) and width in fields:
            fields[width] = inner // fields[heads]


def _change(fields: Fields, change: Callable[[str, float], float]) -> None:
    """Apply `change` to every number, also in lists and nested dictionaries, with the name of its field."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(str(key), inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(changed(name, inner) for inner in value)
        return change(name, value) if type(value) in (int, float) else value

    fields.update(changed("", fields))


def _values(fields: Fields, is_wanted: Callable[[str], Any]) -> list[Any]:
    found = []

    def note(name: str, value: float) -> float:
        if value > 0 and is_wanted(name):
            found.append(value)
        return value

    _change(fields, note)
    return found
