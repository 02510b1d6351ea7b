"""Reads torch.distributed.checkpoint's index, which is a pickle, without letting it run code."""

import pickle
from importlib import import_module

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from devkit.loop.checkpoint.manifest import Checkpoint, Damaged
from devkit.loop.private import INDEX_RECORDS

# Plain records, none of which does anything when it is made.
_RECORDS = ("ChunkStorageMetadata", "Metadata", "MetadataIndex", "TensorProperties", "TensorStorageMetadata")
_ALLOWED = {
    *INDEX_RECORDS,
    *(("torch.distributed.checkpoint.metadata", name) for name in _RECORDS),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype) or value is torch.Size),
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return getattr(import_module(module), name)


def read_metadata(checkpoint: Checkpoint) -> Metadata:
    try:
        with (checkpoint.path / checkpoint.index).open("rb") as file:
            metadata = _RecordsOnly(file).load()
        # torch would unpickle any other kind of entry with no restriction.
        if not all(isinstance(entry, TensorStorageMetadata) for entry in metadata.state_dict_metadata.values()):
            raise ValueError("it lists objects that are not tensors")
        if not {place.relative_path for place in metadata.storage_data.values()} <= checkpoint.files.keys():
            raise ValueError("it points at files that have no checksum")
    except Exception as error:  # Unpickling bad bytes can raise anything.
        raise Damaged(checkpoint.path, f"{checkpoint.index} is not an index of tensors ({error})") from None
    return metadata
