"""Loading from a folder or the Hub: one clear message when that fails, and no network once it has worked."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import errors

from devkit.errors import Refusal

T = TypeVar("T")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "devkit")
    return Path(os.environ.get("DEVKIT_CACHE") or default).expanduser()


def load(part: str, name: str, loader: Callable[..., T], alternative: str = "") -> T:
    """`loader(local_files_only=...)` for a model's "config", "tokenizer" or "weights"."""
    # The Hub's cache may hold some of the files only, so it is trusted alone only after a load that succeeded.
    fetched = cache_folder() / "fetched" / hashlib.sha256(f"{part} {name}".encode()).hexdigest()[:32]
    is_folder = os.path.isdir(name)
    if not is_folder and os.path.exists(fetched):
        with suppress(Exception):
            return loader(local_files_only=True)
    try:
        loaded = loader(local_files_only=is_folder)
    except Exception as error:  # transformers passes on the errors of every library below it
        raise Refusal(f"{_explain(part, name, error)} {alternative}".strip()) from error
    if not is_folder:
        with suppress(OSError):
            fetched.parent.mkdir(parents=True, exist_ok=True)
            fetched.touch()
    return loaded


def is_unreachable(error: BaseException) -> bool:
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or "Connect" in type(cause).__name__
        for cause in _causes(error)
    )


def _explain(part: str, name: str, error: Exception) -> str:
    def caused_by(kind: type[Exception]) -> bool:
        return any(isinstance(cause, kind) for cause in _causes(error))

    if "trust_remote_code" in str(error):
        return (
            f"The {part} of {name} needs to run code that ships with it. Read that code, then add --trust-remote-code."
        )
    if caused_by(errors.GatedRepoError):
        return (
            f"The {part} of {name} is gated. Accept its licence on the Hub, then run `hf auth login` or set HF_TOKEN."
        )
    if caused_by(errors.RepositoryNotFoundError) or caused_by(errors.HFValidationError):
        return f"{name} is neither a folder nor a model on the Hub. Check the name; if private, run `hf auth login`."
    for cause in _causes(error):
        if isinstance(cause, errors.HfHubHTTPError) and not isinstance(cause, errors.EntryNotFoundError):
            return (
                f"{name} is not a folder, and the Hub answered HTTP {cause.response.status_code} for its {part}. "
                "Check the name and your access (`hf auth login`), or try again later."
            )
    if is_unreachable(error) or caused_by(errors.LocalEntryNotFoundError):
        return (
            f"The {part} of {name} is not on this machine, and the Hub cannot be reached. Run `devkit prepare` with "
            "the same flags on a machine that has a network and shares HF_HOME and DEVKIT_CACHE, or give a folder."
        )
    detail = " ".join(str(error).split())[:300].rstrip(".")
    return f"The {part} of {name} cannot be loaded: {detail}. Check that it was saved by transformers."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
