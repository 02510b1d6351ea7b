"""Only rank 0 asks the Hub. The others read its cache, or a copy that it sends to each host without one."""

import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from devkit.config.settings import Settings
from devkit.core import durable
from devkit.core.errors import Failure
from devkit.core.messages import say
from devkit.models.config import hub
from devkit.models.config.spec import ModelSpec, resolve_model
from devkit.models.weights.weight_files import WeightFiles
from devkit.runtime.runtime import Runtime

CHUNK_BYTES = 2**26
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".ot", ".onnx", ".gguf", ".tflite")


def resolve_model_once(
    rt: Runtime, settings: Settings, *, raw_tokens: bool = False, earlier: Mapping[str, Any] | None = None
) -> ModelSpec:
    """`resolve_model`, with the digest of any pretrained weights. Call it on every rank."""
    hub.loaded_parts.clear()
    hub.may_ask, digest, are_other, files = rt.is_main, None, False, {}
    with rt.suspend_watchdog():
        if rt.is_main:
            spec = resolve_model(settings, raw_tokens=raw_tokens, earlier=earlier)
            if spec.source:
                weights, stored = WeightFiles(spec.source), (earlier or {}).get("weights_digest")
                digest = weights.digest()
                are_other = stored not in (None, digest) and not weights.has_digest(str(stored))
            files = dict(_cached_files()) if rt.world_size > 1 else {}
    digest, are_other, files = rt.broadcast((digest, are_other, files))
    if files:
        _copy_to_other_hosts(rt, files)
    with rt.suspend_watchdog():
        if not rt.is_main:
            spec = resolve_model(settings, raw_tokens=raw_tokens, earlier=earlier)
    return replace(spec, weights_digest=digest, has_other_weights=are_other)


def _cached_files() -> Iterator[tuple[str, int | bytes]]:
    """What was loaded from the Hub, by its path in the cache: each file's size, then the revision that is in use."""
    cache = Path(constants.HF_HUB_CACHE)
    for name in sorted({name for _, name in hub.loaded_parts}):
        folder = cache / repo_folder_name(repo_id=name, repo_type="model")
        if not (reference := folder / "refs" / "main").is_file():
            continue
        revision = reference.read_bytes()
        snapshot, absent = (folder / part / revision.decode().strip() for part in ("snapshots", ".no_exist"))
        paths = [path for path in snapshot.rglob("*") if path.suffix not in _WEIGHT_SUFFIXES]
        if ("weights", name) in hub.loaded_parts:
            paths += hub.list_weight_files(snapshot)
        for path in (*paths, *absent.rglob("*")):
            if path.is_file():
                yield str(path.relative_to(cache)), path.stat().st_size
        yield str(reference.relative_to(cache)), revision


def _is_there(path: Path, expected: int | bytes) -> bool:
    return path.is_file() and expected == (path.read_bytes() if isinstance(expected, bytes) else path.stat().st_size)


def _copy_to_other_hosts(rt: Runtime, files: dict[str, int | bytes]) -> None:
    cache = Path(constants.HF_HUB_CACHE)
    lacking = [not _is_there(cache / name, expected) for name, expected in files.items()]
    needed = rt.job.cpu_collectives.start_maximum([int(lacks) for lacks in lacking])()
    if not any(needed):
        return
    is_writer = rt.gather(place := (socket.gethostname(), cache)).index(place) == rt.rank
    say("Sending the model's files to the hosts that do not share this one's Hugging Face cache.")
    for (name, expected), lacks, is_needed in zip(files.items(), lacking, needed, strict=True):
        if is_needed:
            _copy(rt, cache / name, len(expected) if isinstance(expected, bytes) else expected, lacks and is_writer)


def _copy(rt: Runtime, path: Path, size: int, receives: bool) -> None:
    chunks = (rt.broadcast(_read_chunk(path, start) if rt.is_main else b"") for start in range(0, size, CHUNK_BYTES))
    try:
        if receives:
            path.parent.mkdir(parents=True, exist_ok=True)
            with durable.staging(path) as staged, staged.open("wb") as file:
                file.writelines(chunks)
        for _ in chunks:  # The other ranks only pass them on.
            pass
    except OSError as error:
        raise Failure(
            f"{path} could not be copied between hosts: {durable.explain(error)}. Set HF_HOME to a folder with room."
        ) from None
    rt.barrier()


def _read_chunk(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(CHUNK_BYTES)
