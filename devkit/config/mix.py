"""--mix: the sources of a data mix, from flags or from a config file."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any

from devkit.core.errors import Refusal, did_you_mean
from devkit.core.urls import checked_place, is_bucket, is_url, redacted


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
        refuse_urls("--mix", self.source, self.val_data, but_buckets=True)
        if not 0 < self.weight < math.inf:
            raise Refusal(f"--mix gives {self.source} the weight {self.weight}. Give a number above 0, or drop it.")


def refuse_urls(flag: str, *names: object, but_buckets: bool = False) -> None:
    """Refuses a URL before anything prints or stores it, for it may hold a password."""
    for name in names:
        if isinstance(name, str) and but_buckets and is_bucket(name):
            checked_place(name)
        elif isinstance(name, str) and is_url(name):
            places = "local files, s3://, gs://" if but_buckets else "local files"
            raise Refusal(
                f"{flag} has the URL {redacted(name)}, and only {places} and the Hub can be read. Download it and "
                "give its path, or name what is on the Hub as OWNER/NAME."
            )


def shares_of(mix: Sequence[MixSource]) -> list[float]:
    """Each source's share of the tokens. The weights are added as fractions, which do not overflow."""
    weights = [Fraction(str(source.weight)) for source in mix]
    total = sum(weights)
    return [float(weight / total) for weight in weights]


def parse_mix(value: Any) -> tuple[MixSource, ...]:
    """The sources in SOURCE=WEIGHT texts, in tables with the fields of MixSource, or in one table by source."""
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
    refuse_urls("--mix", *(item.values() if isinstance(item, dict) else [item]), but_buckets=True)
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
