"""Finding the column that holds the text, or the token ids."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.formats.conversation import Conversation, Labelled

IDS, MASK = "input_ids", "attention_mask"

# A text file comes in chunks, a row that is tokenised already as an array, and a null row as None.
Document = str | Iterator[str] | np.ndarray | Conversation | Labelled | None


def matching_columns(names: Sequence[str], wanted: str | None) -> list[int]:
    """The positions of the wanted column. Letter case and surrounding spaces count only if that settles it."""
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
        "Name the one that holds the text, or a list of messages, with --text-column. Questions and answers need "
        "rows under both 'prompt' and 'completion'."
    )


def wants_ids(names: Sequence[str], wanted: str | None) -> bool:
    """Whether a table has token ids in place of text."""
    return wanted is None and IDS in names and not matching_columns(names, None)


def token_row(ids: np.ndarray, mask: np.ndarray | None, place: str) -> np.ndarray:
    """The ids without their padding."""
    if mask is not None:
        if len(mask) != len(ids):
            raise Refusal(f"{place} has {len(ids)} token ids, but an {MASK} of {len(mask)}. Repair or remove it.")
        ids = ids[mask != 0]
    if len(ids) and not (ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < 1 << 32):
        raise Refusal(f"{place} holds values that are not token ids. Name the column of ids with --text-column.")
    return ids


def note_labels(names: Sequence[str], place: str) -> None:
    if "labels" in names:  # a classifier's, or beside the column that --text-column names
        say(f"{place}: the column 'labels' is not read. Every token id is trained on.")
