"""Loading from a folder or the Hub: one clear message when that fails, and no network once it has worked."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import disable_progress_bars

from devkit.core.errors import Refusal, causes
from devkit.core.urls import cache_folder

T = TypeVar("T")
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What a model that takes images or sound needs beside its tokenizer.
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)


loaded_parts: set[tuple[str, str]] = set()  # what this process has loaded from the Hub, each with its id there
may_ask = True  # False on a rank for which another asks the Hub


def load(part: str, name: str, loader: Callable[..., T], alternative: str = "") -> T:
    """What `loader(local_files_only=...)` returns for a model's "config", "tokenizer", "weights" and so on."""
    # The Hub's cache may hold some of the files only, so it is trusted alone only after a load that succeeded.
    fetched = cache_folder() / "fetched" / hashlib.sha256(f"{part} {name}".encode()).hexdigest()[:32]
    is_folder = os.path.isdir(name)
    if not is_folder:
        loaded_parts.add((part, name))
    if not is_folder and os.path.exists(fetched):
        with suppress(Exception):
            return loader(local_files_only=True)
    if not sys.stderr.isatty() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        disable_progress_bars()
    try:
        loaded = loader(local_files_only=is_folder or not may_ask)
    except Refusal:
        raise
    except Exception as error:  # transformers passes on the errors of every library below it
        raise Refusal(f"{_explain(part, name, error)} {alternative}".strip()) from error
    if not is_folder:
        with suppress(OSError):
            fetched.parent.mkdir(parents=True, exist_ok=True)
            fetched.touch()
    return loaded


def weights_folder(source: str) -> str:
    """The local folder with the weights of a folder or a Hub model. Only the first call downloads anything."""
    return source if os.path.isdir(source) else load("weights", source, partial(_fetch_weights, source))


def lasting_name(source: str) -> str:
    """A name for a folder or a Hub model that holds in any working directory."""
    folder = os.path.expanduser(source)
    return os.path.abspath(folder) if os.path.isdir(folder) else source


def processor_files(source: str) -> list[Path]:
    def fetch(local_files_only: bool) -> str:
        folder = snapshot_folder(source, local_files_only)
        for file in PROCESSOR_FILES:
            _fetch_if_there(source, folder, file, local_files_only)
        return folder

    folder = Path(source if os.path.isdir(source) else load("processor", source, fetch))
    return [folder / file for file in PROCESSOR_FILES if (folder / file).is_file()]


def snapshot_folder(name: str, local_files_only: bool = True) -> str:
    """Where the Hub's cache keeps the files of this model that have been downloaded."""
    return os.path.dirname(hf_hub_download(name, "config.json", local_files_only=local_files_only))


def _fetch_weights(name: str, local_files_only: bool) -> str:
    """The snapshot's folder. It fetches file by file, because many repositories hold several formats."""
    folder = snapshot_folder(name, local_files_only)
    _fetch_if_there(name, folder, "generation_config.json", local_files_only)
    for file in WEIGHT_FILES:
        if _fetch_if_there(name, folder, file, local_files_only):
            break
    for shard in list_weight_files(Path(folder)):
        file = shard.relative_to(folder).as_posix()
        hf_hub_download(name, file, revision=os.path.basename(folder), local_files_only=local_files_only)
    return folder


def list_weight_files(folder: Path) -> list[Path]:
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if first is None:
        raise ValueError(f"it has no {WEIGHT_FILES[0]} or {WEIGHT_FILES[2]}")
    if first.suffix != ".json":
        return [first]
    return [folder / name for name in sorted(set(json.loads(first.read_bytes())["weight_map"].values()))]


def _fetch_if_there(name: str, snapshot: str, file: str, local_files_only: bool) -> str | None:
    try:
        return hf_hub_download(name, file, revision=os.path.basename(snapshot), local_files_only=local_files_only)
    except errors.EntryNotFoundError as error:
        if isinstance(error, errors.LocalEntryNotFoundError) and not local_files_only:
            raise  # The Hub gave no answer, so the file may well be there.
        return None


def is_unreachable(error: BaseException) -> bool:
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or "Connect" in type(cause).__name__
        for cause in causes(error)
    )


def is_unknown_architecture(error: BaseException) -> bool:
    return "does not recognize this architecture" in str(error)  # transformers raises a plain ValueError.


def _explain(part: str, name: str, error: Exception) -> str:
    def caused_by(kind: type[Exception]) -> bool:
        return any(isinstance(cause, kind) for cause in causes(error))

    if "trust_remote_code" in str(error):
        return f"{name} needs to run code that ships with it. Read that code, then add --trust-remote-code."
    if is_unknown_architecture(error):
        return (
            f"transformers does not know the model_type of {name}. Upgrade transformers, or for a class of your own, "
            "call AutoConfig.register and AutoModelForCausalLM.register at the top of your recipe."
        )
    if caused_by(errors.GatedRepoError):
        return (
            f"{name} is gated, so its {part} cannot be downloaded. Accept its licence on the Hub, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    if caused_by(errors.RepositoryNotFoundError) or caused_by(errors.HFValidationError):
        return f"{name} is neither a folder nor a model on the Hub. Check the name; if private, run `hf auth login`."
    for cause in causes(error):
        if isinstance(cause, errors.HfHubHTTPError) and not isinstance(cause, errors.EntryNotFoundError):
            return (
                f"{name} is not a folder, and the Hub answered HTTP {cause.response.status_code} for its {part}. "
                "Check the name and your access (`hf auth login`), or try again later."
            )
    if is_unreachable(error) or caused_by(errors.LocalEntryNotFoundError):
        return (
            f"This machine does not have the {part} of {name}, and the Hub cannot be reached. Run `devkit prepare` "
            "with the same flags on a machine that has a network and shares HF_HOME and DEVKIT_CACHE, or give a folder."
        )
    detail = " ".join(str(error).split())[:300].rstrip(".")
    return f"The {part} of {name} cannot be loaded: {detail}. Check that transformers saved the model."
