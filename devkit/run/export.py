"""From a checkpoint of any layout to a transformers folder or one .pt file, in one process and with no network."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, GenerationConfig
from transformers.utils import logging as transformers_logging

from devkit.core import durable
from devkit.core.errors import Failure, Refusal
from devkit.lm.plans import to_transformers
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.state import WEIGHTS
from devkit.loop.checkpoint.storage import TensorReader
from devkit.models.build import empty_model
from devkit.models.hub import is_unknown_architecture, processor_files, weights_folder
from devkit.models.multimodal import keeps_other_modalities
from devkit.models.quantised import take_quantisation
from devkit.models.spec import ModelSpec

MODEL_FILES = "transformers"  # in a checkpoint: all of a transformers folder but the weights
CONFIG_FILE = f"{MODEL_FILES}/config.json"
TRANSFORMED = "transformed.safetensors"  # the weights of a model that its config no longer describes
SHARD_BYTES = 2 * 10**9
_WEIGHT_FILE = r"(transformed|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?"


def model_files(spec: ModelSpec) -> dict[str, bytes]:
    """The config, the tokenizer and any processor's settings, by their names in a checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, MODEL_FILES)
        spec.config.save_pretrained(folder)
        if spec.tokenizer is not None:
            spec.tokenizer.save_pretrained(folder)
        if spec.source is not None:
            with suppress(OSError, ValueError):  # Many models have none, or one that transformers will not save.
                generation = GenerationConfig.from_pretrained(weights_folder(spec.source))
                vars(generation).update(spec.changed_ids)
                generation.save_pretrained(folder)
            for file in processor_files(spec.source) if keeps_other_modalities(spec.config) else ():
                shutil.copyfile(file, folder / file.name)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}


def export(checkpoint: Checkpoint, out: Path, trust_remote_code: bool = False) -> None:
    """Write a verified checkpoint's weights to `out`, replacing what is there only once they are all on the disk."""
    staged, replaced = durable.partial_path(out), durable.partial_path(out)
    try:
        config = None if _is_transformed(checkpoint) else _load_config(checkpoint, trust_remote_code)
        weights = _read_weights(TensorReader(checkpoint), out.parent)
        model = None if config is None else _load_model(checkpoint, config, weights, trust_remote_code)
        if out.suffix.lower() in (".pt", ".pth"):
            with staged.open("wb") as file:
                torch.save(weights if model is None else dict(model.state_dict()), file)
        else:
            _save_folder(model, weights, checkpoint, staged)
        if out.is_dir():
            _carry_over(out, staged)
            out.rename(replaced)
        durable.publish(staged, out)
        durable.erase(replaced)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Failure(
            f"{out} could not be written: {durable.explain(error)}. The weights are safe in {checkpoint.path}. "
            "Make room, and run the same command again."
        ) from None
    finally:
        durable.erase(staged)


def export_is_whole(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether no file of the checkpoint's export is missing or cut short. Of the weights it reads only the headers.

    A file that the user has edited, such as the generation config, still counts as whole.
    """
    try:
        for name in filter(lambda name: name.startswith(MODEL_FILES + "/"), checkpoint.files):
            file = folder / Path(name).relative_to(MODEL_FILES)
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif _is_cut_short(file.read_bytes(), checkpoint.path / name):
                return False
        shards = {TRANSFORMED if _is_transformed(checkpoint) else "model.safetensors"}
        if (index := folder / "model.safetensors.index.json").exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        # safetensors opens only a file that is as long as its header says.
        return all(safe_open(folder / shard, "pt").keys() for shard in shards)
    except (OSError, ValueError, KeyError, SafetensorError):
        return False


def describe_transformed(folder: Path) -> str:
    return (
        f"The recipe's transform added or reshaped weights, so transformers cannot load {folder} by itself. Build the "
        f"model from its config, apply the same transform, and load {TRANSFORMED} with safetensors.torch.load_model."
    )


def _is_transformed(checkpoint: Checkpoint) -> bool:
    return bool((checkpoint.manifest["model"].get("transform") or {}).get("changed"))


def _is_cut_short(content: bytes, original: Path) -> bool:
    return len(content) < original.stat().st_size and original.read_bytes().startswith(content)


def _carry_over(old: Path, new: Path) -> None:
    """What the user has added to an earlier export, such as a model card."""
    for path in old.iterdir():
        if not (new / path.name).exists() and not re.fullmatch(_WEIGHT_FILE, path.name):
            copy: Any = shutil.copytree if path.is_dir() else shutil.copy2
            copy(path, new / path.name)


def _load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """None for a class that the recipe registered, and that this process does not know."""
    try:
        # Naming the attention keeps a config from asking for a kernel, which is code from the Hub.
        options = {"trust_remote_code": trust_remote_code, "attn_implementation": "eager", "local_files_only": True}
        config = AutoConfig.from_pretrained(checkpoint.path / MODEL_FILES, **options)
    except ValueError as error:
        if is_unknown_architecture(error):
            return None
        raise _untrusted(checkpoint, error) from None
    take_quantisation(config)
    return config


def _untrusted(checkpoint: Checkpoint, error: ValueError) -> Exception:
    if "trust_remote_code" not in str(error):
        return error
    return Refusal(f"The model in {checkpoint.path} has code of its own. To run it, add --trust-remote-code.")


def _load_model(checkpoint: Checkpoint, config: Any, weights: dict[str, torch.Tensor], trust_remote_code: bool) -> Any:
    try:
        model = empty_model(config, trust_remote_code)
    except ValueError as error:
        raise _untrusted(checkpoint, error) from None
    weights = to_transformers(config, weights)
    names: dict[torch.Tensor, list[str]] = {}  # A tied weight has several names, and is stored under one.
    for name, tensor in model.state_dict(keep_vars=True).items():
        names.setdefault(tensor, []).append(name)
    for tied in names.values():
        if stored := next((name for name in tied if name in weights), None):
            weights |= dict.fromkeys(tied, weights[stored])
    if unmatched := sorted(weights.keys() ^ model.state_dict().keys()):
        raise Refusal(
            f"{checkpoint.path} and the model that its config describes differ in {unmatched[0]}. "
            f"Export it with transformers {checkpoint.manifest['versions']['transformers']}, which trained it."
        )
    model.load_state_dict(weights, assign=True)
    return model


def _read_weights(reader: TensorReader, scratch: Path) -> dict[str, torch.Tensor]:
    entries = {name: entry for name, entry in reader.entries.items() if name.startswith(WEIGHTS)}
    large = sum(entry.size.numel() * entry.properties.dtype.itemsize for entry in entries.values()) > SHARD_BYTES
    tensors = _spill(reader, list(entries), scratch) if large else map(reader.read, entries)
    return {name.removeprefix(WEIGHTS): tensor for name, tensor in zip(entries, tensors, strict=True)}


def _spill(reader: TensorReader, names: list[str], scratch: Path) -> Iterator[torch.Tensor]:
    """transformers wants all weights at once. Mapped from a nameless file, they stay out of the heap."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        for name in names:
            tensor = reader.read(name)
            if tensor.numel():
                start = file.seek(-file.tell() % 64, 1)
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
                file.flush()
                end = file.tell()
                mapped = torch.from_numpy(np.memmap(file, mode="r+", offset=start, shape=end - start))
                tensor = mapped.view(tensor.dtype).view(tensor.shape)
                file.seek(end)
            yield tensor


def _save_folder(model: Any, weights: dict[str, torch.Tensor], checkpoint: Checkpoint, folder: Path) -> None:
    folder.mkdir(parents=True)
    if model is not None:
        with _no_progress_bars():
            model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    elif _is_transformed(checkpoint):  # Under the usual name, transformers would load a part of them in silence.
        save_file(weights, folder / TRANSFORMED)
    else:  # `from_pretrained` ties them again, in a process that knows the class.
        save_torch_state_dict(weights, folder, max_shard_size=SHARD_BYTES)
    for name in checkpoint.files:
        if name.startswith(MODEL_FILES + "/") and (name != CONFIG_FILE or model is None):
            copy = folder / Path(name).relative_to(MODEL_FILES)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkpoint.path / name, copy)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            transformers_logging.enable_progress_bar()
