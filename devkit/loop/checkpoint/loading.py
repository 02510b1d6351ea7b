"""One rank's reading of a checkpoint: where each stored tensor goes, and which copy of it is this rank's."""

from typing import Any

import torch

from devkit.core.errors import Refusal
from devkit.loop.checkpoint.folder import another_folder
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.storage import Piece, TensorReader
from devkit.runtime.runtime import Runtime


def of_rank(rank: int, name: str) -> str:
    """The name of a rank's own copy. Only one that differs from rank 0's is stored."""
    return f"rank.{rank}.{name}"


class Loading:
    """A checkpoint being read. Tensors are handed out empty, and all are read at `fill`."""

    def __init__(self, rt: Runtime, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.reader = checkpoint, TensorReader(checkpoint)
        self.values: dict[str, Any] = checkpoint.manifest["values"]
        self.has_same_ranks = checkpoint.manifest["world_size"] == rt.world_size
        self._rt = rt
        self._wanted: list[tuple[str, Piece]] = []
        self._of_other_ranks: dict[str, list[Any]] = {}  # on another number of ranks: their values, by name
        for key in () if self.has_same_ranks else self.values:
            if key.startswith("rank."):
                self._of_other_ranks.setdefault(key.split(".", 2)[2], []).append(self.values[key])

    def optimizer_record(self, name: str) -> dict[str, Any]:
        """What an optimizer kept for one weight. On other ranks it is that of the one rank that had any state."""
        own = self.values.get(self._own_copy(name, self.values), {})
        return next(iter(self._with_state(name)), own) if name in self._of_other_ranks else own

    def tied_to_ranks(self) -> set[str]:
        """The entries that ranks held in different versions, of which another number of ranks cannot take all."""
        if self.has_same_ranks:
            return set()
        names = [name for name in self._of_other_ranks if "." not in name or len(self._with_state(name)) > 1]
        names += [key.split(".", 2)[2] for key in self.reader.entries if key.startswith("rank.")]
        return {name.partition(".")[0] for name in names}

    def value(self, name: str) -> Any:
        return self.values[self._own_copy(name, self.values)]

    def entry(self, name: str) -> tuple[torch.Size, torch.dtype]:
        entry = self.reader.entries[self._own_copy(name, self.reader.entries)]
        return entry.size, entry.properties.dtype

    def into(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self._wanted.append((self._own_copy(name, self.reader.entries), Piece.of(tensor)))
        return tensor

    def tensor(self, name: str, on_host: bool, current: Any) -> torch.Tensor:
        """The object's own tensor where that fits, which keeps its sharding, or else a new one."""
        size, dtype = self.entry(name)
        if isinstance(current, torch.Tensor) and (current.shape, current.dtype) == (size, dtype):
            return self.into(name, current)
        return self.into(name, torch.empty(size, dtype=dtype, device="cpu" if on_host else self._rt.device))

    @torch.no_grad()
    def fill(self) -> None:
        while self._wanted:  # A tensor that was stored once can be wanted in several places.
            pieces = dict(self._wanted)
            self.reader.fill(pieces)
            self._wanted = [(name, piece) for name, piece in self._wanted if piece is not pieces[name]]

    def refuse(self, cause: str) -> Refusal:
        return Refusal(f"{self.checkpoint.path} {cause}, or {another_folder()}.")

    def _with_state(self, name: str) -> list[dict[str, Any]]:
        return [record for record in (self.values.get(name, {}), *self._of_other_ranks[name]) if "state" in record]

    def _own_copy(self, name: str, table: dict[str, Any]) -> str:
        own = of_rank(self._rt.rank, name)
        return own if self.has_same_ranks and own in table else name
