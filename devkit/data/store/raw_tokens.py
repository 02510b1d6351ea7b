"""Opening the user's own files of token ids, and checking them before training."""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from devkit.core.errors import Refusal
from devkit.data.formats.files import unopenable
from devkit.data.sources.objects import AnyPath
from devkit.data.store.token_headers import Header, read_header
from devkit.data.store.tokens import TokenFile, TokenFiles, unfit_ids

_READ_IN_FULL = 1 << 29  # tokens. Of a longer stream, evenly spaced samples are read.
_SAMPLES, _SAMPLE_TOKENS = 512, 1 << 13


def open_raw_tokens(
    paths: Sequence[AnyPath], width: str | None, vocab_size: int, in_full: bool
) -> tuple[TokenFiles, str]:
    """The files as one stream, and a digest of it. `in_full` checks every id, however long that takes."""
    try:
        headers = [read_header(path) for path in paths]
        for path, header in zip(paths, headers, strict=True):
            if bool(header) != bool(headers[0]):
                raise Refusal(f"Of {paths[0]} and {path}, only one says how wide its tokens are. Give each to --mix.")
        files = [_open(*each, width, vocab_size) for each in zip(paths, headers, strict=True)]
        tokens = TokenFiles.of(files, vocab_size)
    except OSError as error:
        raise unopenable(error.filename, error) from error
    digest, previous = xxhash.xxh3_128(), None
    for file, block in _blocks(tokens):
        if file is not previous and not headers[0]:
            _check_width(file, block, is_given=width is not None)
        previous = file
        _check_ids(file, block, vocab_size, has_header=bool(headers[0]))
        digest.update(block.tobytes())
    if in_full and len(tokens) > _READ_IN_FULL:
        for file, _, _ in tokens.spans:
            for block in file.scan():
                _check_ids(file, block, vocab_size, has_header=bool(headers[0]))
    return tokens, digest.hexdigest()


def read_raw_tokens(path: AnyPath, start: int, stop: int, width: str | None, vocab_size: int) -> np.ndarray:
    """The checked ids that begin within these bytes of a file."""
    try:
        file = _open(path, header := read_header(path), width, vocab_size)
    except OSError as error:
        raise unopenable(path, error) from error
    first, last = (max(0, -((file.header_bytes - at) // file.dtype.itemsize)) for at in (start, stop))
    if len(block := file[first:last]):
        if not header:
            _check_width(file, block, is_given=width is not None)
        _check_ids(file, block, vocab_size, has_header=bool(header))
    return block


def _open(path: AnyPath, header: Header | None, width: str | None, vocab_size: int) -> TokenFile:
    bare = np.dtype(width or ("uint16" if vocab_size <= 1 << 16 else "uint32")).newbyteorder("<")
    if header and width and header.dtype.itemsize != bare.itemsize:
        raise Refusal(
            f"The {header.project} header of {path} says {header.dtype.name}, but --token-dtype is {width}. "
            "Leave the flag out."
        )
    file = TokenFile(path, header.dtype, header.size) if header else TokenFile(path, bare)
    if (size := file.status.st_size - file.header_bytes) % file.dtype.itemsize:
        raise Refusal(
            f"{path} has {size:,} bytes, which is not a whole number of {file.dtype.name} tokens of "
            f"{file.dtype.itemsize} bytes. Pass the --token-dtype that it was written with, or copy it again if it "
            "was cut short."
        )
    return file


def _blocks(tokens: TokenFiles) -> Iterator[tuple[TokenFile, np.ndarray]]:
    if len(tokens) <= _READ_IN_FULL:
        yield from ((file, block) for file, _, _ in tokens.spans for block in file.learn())
        return
    for sample in range(_SAMPLES):
        start = (len(tokens) - _SAMPLE_TOKENS) * sample // (_SAMPLES - 1)
        yield from tokens.pieces(start, start + _SAMPLE_TOKENS)


def _check_ids(file: TokenFile, block: np.ndarray, vocab_size: int, has_header: bool) -> None:
    if problem := unfit_ids(file.name, block, vocab_size):
        raise Refusal(
            problem if has_header else f"{problem} If the file is not {block.dtype.name}, pass its --token-dtype."
        )


def _check_width(file: TokenFile, block: np.ndarray, is_given: bool) -> None:
    halves = block.view(np.uint8)[: block.nbytes // 8 * 8].view("<u4")
    if len(halves) >= 32 and not halves[1::2].any() and int(np.count_nonzero(halves)) > len(halves) // 4:
        raise Refusal(f"{file.name} seems to hold 64-bit token ids. Save them as uint32, or as uint16 if they fit.")
    # Every second id could be the high half of a wider one.
    if not is_given and len(block) >= 16 and block[1::2].max() <= 3 < block[0::2].max():
        raise Refusal(
            f"Read as {block.dtype.name}, every second token of {file.name} is close to 0, so its tokens seem to be "
            f"wider. Pass --token-dtype uint32, or --token-dtype {block.dtype.name} if that is right."
        )
