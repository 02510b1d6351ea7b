"""Moves pieces of tensors to and from the files of torch.distributed.checkpoint (DCP), which does the resharding."""

import hashlib
import io
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from devkit.core import durable
from devkit.core.shards import local, local_region, plain
from devkit.loop.checkpoint.manifest import Checkpoint, Damaged, FileRecord, shared_name
from devkit.loop.checkpoint.metadata import read_metadata
from devkit.loop.private import file_prefix


@dataclass(frozen=True)
class Piece:
    """The block of a tensor that one rank holds. Unlike a DTensor, it is safe to use from another thread."""

    data: torch.Tensor
    offsets: torch.Size
    whole: torch.Size

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Piece":
        """This rank's block of a tensor, sharing its memory."""
        data, region = local(plain(tensor).detach()), local_region(tensor)
        if data.numel() and data.shape != tuple(span.stop - span.start for span in region):
            raise RuntimeError(f"A shard of {data.shape} is not the block {region} of a tensor of {tensor.shape}.")
        return cls(data, torch.Size([span.start for span in region]), tensor.shape)

    @property
    def chunk(self) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(self.offsets, self.data.shape)


@dataclass(frozen=True)
class Written:
    """What one rank has written, for rank 0 to put in the index."""

    items: list[dcp.WriteItem]
    results: list[WriteResult]
    files: dict[str, FileRecord]  # the size and checksum of each


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index.fqn].data


class _HashedFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self.digest = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> int:
        self.digest.update(data)
        self.size += (count := super().write(data))
        return count


class _HashingFileSystem(FileSystem):
    """Takes each checksum from the bytes on their way out, so that nothing is read back."""

    def __init__(self) -> None:
        self.written: dict[str, FileRecord] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike, mode: str) -> Iterator[io.IOBase]:
        try:
            with _HashedFile(Path(path)) as file:
                yield file
            durable.sync(Path(path))
        except RuntimeError as error:  # torch's, around the filesystem's
            raise OSError(durable.explain(error)) from error
        self.written[Path(path).name.removesuffix(".tmp")] = {"bytes": file.size, "sha256": file.digest.hexdigest()}


class _Writer(dcp.FileSystemWriter):
    """DCP's writer, used without `dcp.save`, which needs a process group and sends each rank the whole index."""

    fs: _HashingFileSystem

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)  # Copying ahead would use the GPU.
        self.fs = _HashingFileSystem()

    def storage_meta(self) -> None:
        """Nothing, where DCP would pickle the path of the staging folder."""


def write_pieces(pieces: Mapping[str, Piece], names: Iterable[str], folder: Path, label: str) -> Written:
    """Write some pieces to a file with this label, without the help of other ranks."""
    items = [
        dcp.WriteItem(
            index=MetadataIndex(name, piece.offsets),
            type=WriteItemType.SHARD,
            tensor_data=TensorWriteData(piece.chunk, TensorProperties(piece.data.dtype), piece.whole),
        )
        for name, piece in ((name, pieces[name]) for name in names)
    ]
    folder.mkdir(parents=True, exist_ok=True)
    writer, plan = _Writer(folder), dcp.SavePlan(items, storage_data=file_prefix(label))
    return Written(items, writer.write_data(plan, _SavePlanner(pieces)).wait(), writer.fs.written)


def write_shared(pieces: Mapping[str, Piece], names: Iterable[str], checkpoint: Path) -> Written:
    """Write some pieces to a file beside `checkpoint`, which later checkpoints can point at too."""
    staged = durable.partial_path(checkpoint)
    try:
        written = write_pieces(pieces, names, staged, "frozen")
        ((own_name, record),) = written.files.items()
        name = shared_name(record)
        (path := checkpoint.parent / name.removeprefix("../")).parent.mkdir(exist_ok=True)
        durable.publish(staged / own_name, path)
    finally:
        durable.erase(staged)
    moved = [replace(each, storage_data=replace(each.storage_data, relative_path=name)) for each in written.results]
    return Written(written.items, moved, {name: record})


def write_index(by_rank: Sequence[Written], folder: Path) -> dict[str, FileRecord]:
    """Write the index, on one rank, once all have written. Returns the size and checksum of every file."""
    entries: dict[str, Any] = {}
    for item in (item for written in by_rank for item in written.items):
        assert item.tensor_data
        entry = entries.setdefault(
            item.index.fqn, TensorStorageMetadata(item.tensor_data.properties, item.tensor_data.size, [])
        )
        entry.chunks.append(item.tensor_data.chunk)
    for name, entry in entries.items():
        if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
            raise RuntimeError(f"The ranks' pieces of {name} do not add up to a tensor of {tuple(entry.size)}.")
    writer = _Writer(folder)
    metadata = dcp.Metadata(entries, planner_data={name: (name,) for name in entries})
    writer.finish(metadata, [written.results for written in by_rank])
    return {name: file for written in by_rank for name, file in written.files.items()} | writer.fs.written


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__()
        self._pieces = pieces

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._pieces[index.fqn].data


class TensorReader:
    """Reads any block of any tensor of a verified checkpoint, without the help of other ranks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        metadata = read_metadata(checkpoint)
        self.entries: dict[str, Any] = metadata.state_dict_metadata
        self._path = checkpoint.path
        self._reader = dcp.FileSystemReader(checkpoint.path)
        self._reader.set_up_storage_reader(metadata, False)

    def fill(self, pieces: dict[str, Piece]) -> None:
        items = [item for name, piece in pieces.items() if piece.data.numel() for item in self._plan(name, piece)]
        try:
            self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(pieces)).wait()  # with weights_only=True
        except pickle.UnpicklingError:
            raise Damaged(self._path, "it holds objects that are not tensors, which could run code") from None

    def read(self, name: str) -> torch.Tensor:
        """A whole tensor, on the host."""
        tensor = torch.empty(self.entries[name].size, dtype=self.entries[name].properties.dtype)
        self.fill({name: Piece.of(tensor)})
        return tensor

    def _plan(self, name: str, piece: Piece) -> list[dcp.ReadItem]:
        items = create_read_items_for_chunk_list(name, self.entries[name], [piece.chunk])
        # DCP would leave a gap as it found it.
        if sum(item.lengths.numel() for item in items) != piece.data.numel():
            raise Damaged(self._path, f"it does not hold all of {name}")
        return items
