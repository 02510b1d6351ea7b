"""The doctor's findings as text, and with secrets taken out."""

import os
import re
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

_SECRET_NAME = re.compile(r"TOKEN(?!IZERS)|KEY|SECRET|PASS|CREDENTIAL|AUTH|COOKIE|JWT|LICEN[CS]E", re.IGNORECASE)
_URL_LOGIN, _URL_QUERY = re.compile(r"(?<=://)[^/\s]+(?=@)"), re.compile(r"(://[^\s?]+\?)\S+")
_SHORTEST_SECRET = 8  # Shorter values, such as "1" or "true", would match ordinary text.
_HIDDEN = "[hidden]"


def without_secrets(value: Any) -> Any:
    """Hides the values of variables named like secrets, wherever they appear, logins in URLs, and the home folder."""
    if isinstance(value, dict):
        return {
            key: _HIDDEN if key.isupper() and _SECRET_NAME.search(key) else without_secrets(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in os.environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, _HIDDEN)
    value = _URL_QUERY.sub(lambda match: match[1] + _HIDDEN, _URL_LOGIN.sub(_HIDDEN, value))
    return value.replace(f"{Path.home()}/", "~/")


def _row(label: str, text: str, width: int = 12) -> str:
    first, rest = f"{label:<{width - 1}} ", " " * width
    return textwrap.fill(text, 120, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def survey_text(found: dict[str, Any]) -> str:
    place = found["launcher"]
    ranks = f"{place['launcher']}, {place['world_size']} ranks, {place['local_size']} on this host"
    rows = [
        _row("system", found["system"]),
        _row("versions", _versions(found["versions"])),
        _row("launcher", "none" if place["launcher"] == "single" else ranks),
        _row("variables", " ".join(f"{name}={value}" for name, value in found["environment"].items()) or "none"),
        "",
    ]
    for name, backend in found["backends"].items():
        state = f"usable, with {backend['collective']}" if backend["usable"] else f"not usable. {backend['reason']}"
        rows.append(_row(name, state))
        rows += [_row("", f"{count} x {device}") for device, count in Counter(backend["devices"]).items()]
        rows += [_row("", _versions(backend["versions"]))] if backend["versions"] else []
    rows += ["", _row("chosen", found["chosen"] or "none")]
    rows += [_row("warning", text) for text in found["warnings"]] + [_row("FAILED", text) for text in found["errors"]]
    return "\n".join(rows)


def check_text(check: dict[str, Any]) -> str:
    status = check["status"].upper() if check["status"] == "failed" else check["status"]
    return _row(f"{status:<12}{check['name']}", check["detail"], width=42)


def summary_text(report: dict[str, Any]) -> str:
    counts = Counter(check["status"] for check in report["checks"])
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    if not report["ok"]:
        names = [check["name"] for check in report["checks"] if check["status"] == "failed"]
        if report["errors"]:
            names.insert(0, "the installation")
        return f"Problems found: {', '.join(names)}."
    doubts = ", but see the warnings above" if report["warnings"] or counts["warning"] else ""
    if not tally:
        return f"Nothing failed{doubts}. Add --spawn N to test N ranks, or --share-device for every layout on one GPU."
    return f"Nothing failed{doubts}: {tally}."
