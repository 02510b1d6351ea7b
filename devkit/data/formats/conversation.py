"""The rows of data in which only some tokens are trained on."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from devkit.core.errors import Refusal
from devkit.core.messages import say

IGNORE = -100  # the label of a token that is not trained on, which cross-entropy skips


Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # as templates know them
PARTS = "devkit_parts"  # of an answer that is trained on in part: [text, whether it is trained on] for each
# Which is read of a table that has both a column 'text' and conversations. It is part of the token cache's keys.
# A tolerant reading is for a run that release 0.2 began on rows that are refused today.
# "pairs" reads each row as a preference pair.
Reading = Literal["pairs", "text first", "conversations first", "text first, tolerant", "conversations first, tolerant"]
TOLERANT: dict[Reading, Reading] = {
    "text first": "text first, tolerant",
    "conversations first": "conversations first, tolerant",
}


@dataclass(frozen=True)
class Conversation:
    place: str  # its file and line
    messages: list[Message]  # as transformers' templates take them, each with a role and with text as its content
    answers: list[int]  # the messages that the loss falls on
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # variables for the template, such as enable_thinking
    is_plain_pair: bool = False  # a prompt and its completion as two strings, which can do without a template
    is_revised: bool = False  # whether release 0.2 read its row otherwise
    may_be_left_out: bool = False  # where it would be refused, under a tolerant reading


@dataclass(frozen=True)
class Labelled:
    """A row that is tokenised already."""

    place: str
    ids: np.ndarray
    is_trained: np.ndarray


def left_out(place: str, refusal: Refusal) -> Labelled:
    """A row with no target. It keeps the place of one that release 0.2 trained on, so that the same rows validate."""
    say(f"note: From here on, this run leaves out a row for which a new run is refused. {refusal}")
    return Labelled(place, np.zeros(1, np.int64), np.zeros(1, bool))


def edges_of(mask: np.ndarray) -> list[int]:
    """Where each run of true values starts and stops."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()


def bad_row(place: str, problem: str) -> Refusal:
    return Refusal(f"{place}: {problem}. Repair or remove the row.")


def text_and_conversations(place: str) -> Refusal:
    return Refusal(f"{place} has both conversations and plain documents. Give each kind on its own, through --mix.")
