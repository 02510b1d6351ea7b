"""Rows of whole preference pairs."""

from collections.abc import Iterator

import numpy as np

from devkit.data.sampling.conversation_rows import Answers, Conversations, arrange
from devkit.data.sampling.rows import Tokens


class Pairs(Conversations):
    """Pair i is conversations 2i and 2i + 1, with the chosen and the rejected answer. They lie side by side in a row.

    A pair that does not fit is left out, because a cut could remove what made one answer the better. For a model that
    cannot keep documents apart a row is one pair, whose sides each have half of it.
    """

    def __init__(
        self,
        tokens: Tokens,
        seq_len: int,
        bounds: np.ndarray,
        answers: Answers,
        *,
        packed: bool,
        document_attention: bool,
        least_rows: int = 1,
    ) -> None:
        self.tokens, self.seq_len, self.bounds, self.answers = tokens, seq_len, bounds, answers
        self.is_packed = document_attention
        starts, through = bounds[:-1], answers.count_before(bounds[1:])
        lengths, targets = answers.position_of(through) - starts, through - answers.count_before(starts + 1)
        sides = lengths.reshape(-1, 2)
        sizes = sides.sum(1) if document_attention else 2 * sides.max(1)
        fits = sizes <= seq_len
        self.longest, self.too_long, self._available = int(sizes.max(initial=0)), int((~fits).sum()), int(targets.sum())
        row_of = arrange(sizes[fits], seq_len, least_rows) if packed and fits.any() else np.arange(fits.sum())
        self.pair_counts = np.bincount(row_of)  # in each row
        kept = fits.repeat(2)
        self._place(starts[kept], lengths[kept], targets[kept], row_of.repeat(2))

    def chosen(self) -> Conversations:
        """The same data as conversations, of which only those with the chosen answers have targets."""
        answers = chosen_answers(self.bounds, self.answers.edges)
        return Conversations(self.tokens, self.seq_len, self.bounds, answers, self.is_packed)

    def _pieces(self, indices: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
        for row, at, start, length in super()._pieces(indices):
            yield row, self.seq_len // 2 if at and not self.is_packed else at, start, length


def chosen_answers(bounds: np.ndarray, edges: np.ndarray) -> Answers:
    """Of the answers of pairs with these bounds, those in each pair's first conversation."""
    spans = edges.reshape(-1, 2)
    return Answers(spans[np.searchsorted(bounds, spans[:, 0], "right") % 2 == 1].ravel())
