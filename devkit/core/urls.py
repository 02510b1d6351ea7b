"""Tells a URL from a path, shows one without its secrets, and names its local copy."""

import os
import re
from pathlib import Path

from devkit.core.errors import Refusal
from devkit.core.extras import require_extra

# pathlib makes `s3:/bucket` of `s3://bucket`, and fsspec chains protocols with `::`.
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
_LOGIN = re.compile(r"(:/++)(?:[^/]*:.*|[^/]*)@", re.DOTALL)  # A secret key may hold slashes.
_CLIENTS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}  # the module and its extra
_copies: dict[Path, str] = {}  # the URL of each local copy that this process has named


def is_url(place: str | Path) -> bool:
    return bool(_URL.match(str(place)))


def is_bucket(place: str | Path) -> bool:
    return is_url(place) and str(place).partition(":")[0].lower() in _CLIENTS


def redacted(place: str | Path) -> str:
    """A URL without its login and its query, either of which may hold a secret. A path as it is."""
    if not is_url(place):
        return str(place)
    return re.sub(r"\?.*", "?[hidden]", _LOGIN.sub(r"\1[hidden]@", str(place)), flags=re.DOTALL)


def without_logins(text: str) -> str:
    return " ".join(_LOGIN.sub(r"\1[hidden]@", word) for word in text.split(" "))


def checked_place(place: str | Path) -> str:
    """Where a run, a checkpoint or data lies: a path, or a bucket's URL in one spelling. Refuses any other URL."""
    if not is_url(place):
        return str(place)
    scheme, _, rest = str(place).partition(":")
    if scheme.lower() == "file" and not re.match("//[^/]", rest):
        return "/" + rest.lstrip("/")
    parts = [part for part in rest.split("/") if part]
    if scheme.lower() not in _CLIENTS or not parts or {".", ".."} & set(parts):
        raise Refusal(f"{redacted(place)} cannot be used. Give a path, s3://BUCKET/NAME or gs://BUCKET/NAME.")
    if redacted(place) != str(place):
        raise Refusal(
            f"{redacted(place)} has a login or a query, which would end up in logs and in run.json. Drop that: "
            "credentials come from the environment, the provider's files or the machine's role."
        )
    module, extra = _CLIENTS[scheme.lower()]
    require_extra(extra, module, str(place))
    return f"{scheme.lower()}://{'/'.join(parts)}"


def require_path(place: Path | None) -> None:
    if place and is_url(place):
        raise Refusal(f"{redacted(place)} is a URL, and this is written to a disk. Give a path.")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "devkit")
    return Path(os.environ.get("DEVKIT_CACHE") or default).expanduser()


def copy_of(url: str, name: Path | None = None) -> Path:
    """The place of a URL's local copy in the cache. Unless they have a `name`, copies are nested as their URLs are."""
    path = cache_folder().absolute() / "buckets" / (name or Path("fetched", url.replace("://", "/")))
    _copies[path] = url
    return path


def shown(path: str | Path) -> str:
    """A path as the user knows it: for one inside a local copy, its URL."""
    for folder in (Path(path), *Path(path).parents):
        if folder in _copies:
            return "/".join([_copies[folder], *Path(path).relative_to(folder).parts])
    return str(path)
