"""Finding the column that holds the text."""

import re
from collections.abc import Sequence

from devkit.core.errors import Refusal


def matching_columns(names: Sequence[str], wanted: str | None) -> list[int]:
    """Where the wanted name stands. Letter case and surrounding spaces count only if that settles it."""
    wanted = wanted or "text"
    exact = [index for index, name in enumerate(names) if name == wanted]
    return exact or [index for index, name in enumerate(names) if name.strip().casefold() == wanted.strip().casefold()]


def choose_column(names: Sequence[str], wanted: str | None, place: str) -> int:
    matches = matching_columns(names, wanted)
    if len(matches) == 1:
        return matches[0]
    if len(names) == 1 and wanted is None:
        if re.search(r"[;\t|]", names[0]):
            raise Refusal(f"{place} was read as the one column {names[0]!r}. Give --data its files by a pattern.")
        return 0
    raise unclear_column(names, wanted, place)


def unclear_column(names: Sequence[str], wanted: str | None, place: str) -> Refusal:
    count = "more than one column" if matching_columns(names, wanted) else "no column"
    found = ", ".join(repr(name[:40]) for name in names[:30]) + (", ..." if len(names) > 30 else "")
    return Refusal(
        f"{place} has {count} named {wanted or 'text'!r}. The columns are: {found or 'none'}. "
        "Name the one that holds the text with --text-column."
    )
