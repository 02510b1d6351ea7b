"""Tells a URL from a path, and shows one without its secrets."""

import re
from pathlib import Path

# pathlib makes `s3:/bucket` of `s3://bucket`, and fsspec chains protocols with `::`.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
_LOGIN = re.compile(r"(:/++)(?:[^/]*:.*|[^/]*)@", re.DOTALL)  # A secret key may hold slashes.


def is_url(place: str | Path) -> bool:
    return bool(_URL.match(str(place)))


def redacted(place: str | Path) -> str:
    """A URL without its login and its query, either of which may hold a secret. A path as it is."""
    if not is_url(place):
        return str(place)
    return re.sub(r"\?.*", "?[hidden]", _LOGIN.sub(r"\1[hidden]@", str(place)), flags=re.DOTALL)
