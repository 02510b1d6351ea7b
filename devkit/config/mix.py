"""--mix: the sources of a data mix, from flags or from a config file."""

import math
from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

from devkit.core.errors import Refusal, did_you_mean


@dataclass(frozen=True)
class MixSource:
    """Where an option is None, the run's setting of the same name applies."""

    source: str
    weight: float  # against the others' weights, its share of the tokens
    text_column: str | None = None
    data_config: str | None = None
    split: str | None = None
    val_data: str | None = None

    def __post_init__(self) -> None:
        if not 0 < self.weight < math.inf:
            raise Refusal(f"--mix gives {self.source} the weight {self.weight}. Give a number above 0, or drop it.")


def parse_mix(value: Any) -> tuple[MixSource, ...]:
    """Takes SOURCE=WEIGHT texts, tables with the fields of MixSource, or one table of either by source."""
    if isinstance(value, dict) and "source" not in value:
        value = [
            {"source": source, **(rest if isinstance(rest, dict) else {"weight": rest})}
            for source, rest in value.items()
        ]
    sources = tuple(map(_parse_source, value if isinstance(value, list | tuple) else [value]))
    reads = Counter((each.source, each.text_column, each.data_config, each.split) for each in sources)
    if twice := [source for (source, *_), count in reads.items() if count > 1]:
        raise Refusal(f"--mix names {twice[0]} twice. Name it once, with the sum of its weights.")
    return sources


def _parse_source(item: Any) -> MixSource:
    if isinstance(item, MixSource):
        return item
    if isinstance(item, dict):
        table = {key.replace("-", "_"): value for key, value in item.items() if value is not None}
    else:
        source, _, weight = str(item).rpartition("=")
        table = {"source": source, "weight": weight}
    try:
        share = float(str(table.pop("weight")))
    except (KeyError, ValueError):
        share = None
    if share is None or not table.get("source"):
        raise Refusal(
            f"--mix has {item!r}. Give each source with its weight, such as web.jsonl=0.7. In TOML, put a source's "
            'name in quotes: "web.jsonl" = 0.7.'
        )
    known = [field.name for field in fields(MixSource)]
    for key, value in table.items():
        if key not in known:
            raise Refusal(f"A source of --mix has no option {key!r}. {did_you_mean(key, known)}")
        if not isinstance(value, str):
            raise Refusal(f"In --mix, the {key} of {table['source']} is {value!r}. Give text.")
    return MixSource(weight=share, **table)
