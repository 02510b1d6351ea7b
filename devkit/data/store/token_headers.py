"""What other projects write before their token ids, or beside them."""

import io
import json
import math
import struct
from contextlib import suppress
from functools import lru_cache
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from devkit.core.errors import Refusal
from devkit.data.formats.files import HEAD, refuse_lfs_pointer
from devkit.data.sources.objects import AnyPath

_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_OTHERS = (20240520, 20240801, 20240522, 20240326, 20240327, 20240328, 20240803)  # models, tokenizers, HellaSwag
_FAIRSEQ_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # Megatron and lit-llama kept its codes
_NOT_TOKENS = {
    b"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write",
    b"\x80\x02\x8a\x0a": "a pickle from torch.save",
    b"\x80\x04\x95": "a Python pickle",
    b"\x80\x05\x95": "a Python pickle",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF model",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"MMIDIDX": "a Megatron index, which belongs beside its .bin",
    b"<!DOCTYPE": "a web page",
}


class Header(NamedTuple):
    project: str
    dtype: np.dtype
    size: int  # in bytes
    tokens: int | None = None


def read_header(path: AnyPath) -> Header | None:
    """The header of a file of tokens, or None for bare ids."""
    with path.open("rb") as file:
        head = file.read(HEAD)
    size = path.stat().st_size
    for reader in (_llm_c, _numpy, _lit_llama, _litdata, _megatron, _refuse_others):
        if header := reader(path, head.ljust(HEAD, b"\0"), size):
            if header.tokens is not None and size != header.size + header.tokens * header.dtype.itemsize:
                raise Refusal(
                    f"The size of {path} does not fit the {header.tokens:,} tokens that its {header.project} header "
                    "declares. Copy it again."
                )
            return header
    return None


def _llm_c(path: AnyPath, head: bytes, size: int) -> Header | None:
    """256 int32: a magic number, a version and the number of tokens."""
    magic, version, count = struct.unpack_from("<3i", head)
    dtype = _LLM_C.get((magic, version))
    return Header("llm.c", np.dtype(dtype), 1024, count) if dtype else None


def _numpy(path: AnyPath, head: bytes, size: int) -> Header | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    stream, formats = io.BytesIO(head), np.lib.format
    try:
        read = formats.read_array_header_1_0 if formats.read_magic(stream)[0] == 1 else formats.read_array_header_2_0
        shape, is_fortran, dtype = read(stream)
    except (ValueError, SyntaxError, TokenError) as error:
        raise Refusal(f"{path} is a NumPy array that is cut short or damaged: {error}. Save it again.") from error
    if dtype.kind not in "iu" or is_fortran:
        raise Refusal(f"{path} is a NumPy array of {dtype}, not of token ids in C order. Save those as integers.")
    return Header("NumPy", dtype, stream.tell(), math.prod(shape))


def _lit_llama(path: AnyPath, head: bytes, size: int) -> Header | None:
    if not head.startswith(b"LITPKDS"):
        return None
    _, code, count = struct.unpack_from("<QBQ", head, 7)
    return Header("lit-llama", _fairseq_dtype(path, "lit-llama", code), 24, count)


def _megatron(path: AnyPath, head: bytes, size: int) -> Header | None:
    """The .bin is bare. The .idx beside it has the width, and the length of each sequence."""
    if not (index := path.with_suffix(".idx")).is_file():
        return None
    with index.open("rb") as file:
        start = file.read(HEAD).ljust(HEAD, b"\0")
        refuse_lfs_pointer(str(index), start)
        if not start.startswith(b"MMIDIDX\0\0"):
            return None
        _, code, sequences, _ = struct.unpack_from("<QBQQ", start, 9)
        dtype = _fairseq_dtype(path, "Megatron", code)
        if not 0 < 12 * sequences <= index.stat().st_size - 34:
            return Header("Megatron", dtype, 0)
        file.seek(34 + 4 * (sequences - 1))
        last_length = int.from_bytes(file.read(4), "little")
        file.seek(34 + 4 * sequences + 8 * (sequences - 1))
        return Header("Megatron", dtype, 0, int.from_bytes(file.read(8), "little") // dtype.itemsize + last_length)


def _fairseq_dtype(path: AnyPath, project: str, code: int) -> np.dtype:
    if code not in _FAIRSEQ_DTYPES:
        raise Refusal(f"{path} is a {project} file of numbers that are not token ids (its type is {code}).")
    return np.dtype(_FAIRSEQ_DTYPES[code])


def _litdata(path: AnyPath, head: bytes, size: int) -> Header | None:
    """The number of items, and the offset of each and of the end. index.json says what the items are."""
    items, first_offset = struct.unpack_from("<2I", head)
    if first_offset != 4 * (items + 2) or not 0 < items < size // 4 - 1:
        return None
    index = path.with_name("index.json")
    tokens = _litdata_tokens(index, index.stat().st_mtime_ns).get(path.name) if index.is_file() else None
    with path.open("rb") as file:
        file.seek(first_offset - 4)
        if tokens is None and int.from_bytes(file.read(4), "little") != size:
            return None  # bare ids that only begin like it
    if not tokens:
        raise Refusal(
            f"{path} is a litdata chunk, which is read only beside an index.json that says it holds tokens. "
            "Write it with item_loader=TokensLoader(), or save the ids with array.tofile."
        )
    width = max((each for each in (4, 8) if size - first_offset >= each * tokens), default=2)
    return Header("litdata", np.dtype("<u2" if width == 2 else f"<i{width}"), first_offset, tokens)


@lru_cache(maxsize=1)
def _litdata_tokens(index: AnyPath, version: int) -> dict[str, int]:
    """The number of tokens in each chunk."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        listed = json.loads(index.read_bytes())
        (kind,) = listed["config"]["data_format"]
        return {chunk["filename"]: int(chunk["dim"] or 0) if "no_header" in kind else 0 for chunk in listed["chunks"]}
    return {}


def _refuse_others(path: AnyPath, head: bytes, size: int) -> None:
    refuse_lfs_pointer(str(path), head)
    what = next((name for magic, name in _NOT_TOKENS.items() if head.startswith(magic)), None)
    if struct.unpack_from("<i", head)[0] in _LLM_C_OTHERS:
        what = "an llm.c file of another kind or version"
    if head[3:10] == b'\0\0\0\0\0{"':
        what = "a safetensors file"
    if what:
        raise Refusal(f"{path} is {what}, not raw tokens. Save the ids with array.astype('uint32').tofile('a.bin').")
