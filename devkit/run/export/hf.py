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
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from devkit.core import durable
from devkit.core.errors import Failure, Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.lm.plans.plan import to_transformers
from devkit.loop.checkpoint.folder import ADAPTER, MODEL
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.state import WEIGHTS
from devkit.loop.checkpoint.storage import TensorReader
from devkit.models.config.facts import text_config
from devkit.models.config.hub import is_unknown_architecture, processor_files, weights_folder
from devkit.models.config.multimodal import leaves_towers_out, other_modalities
from devkit.models.config.quantised import take_quantisation
from devkit.models.config.spec import ModelSpec
from devkit.models.config.vocabulary import SPECIAL_IDS
from devkit.models.private import detach_from_model_config
from devkit.models.weights.build import empty_model
from devkit.models.weights.init import Weights
from devkit.models.weights.load import stored_weights
from devkit.models.weights.towers import WithTowers
from devkit.run.export import adapter
from devkit.run.export.adapter import lora_record
from devkit.runtime.ties import tied_names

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
        _save_generation_config(spec, folder)
        if spec.source is not None:
            for file in processor_files(spec.source) if other_modalities(spec.config) else ():
                shutil.copyfile(file, folder / file.name)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files} | adapter.lora_files(spec)


def _save_generation_config(spec: ModelSpec, folder: Path) -> None:
    """Save the pretrained model's own. After training on conversations, it stops at the end of a turn."""

    def save(generation: GenerationConfig) -> None:
        if spec.stop_ids:
            ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
            ends = [each for each in dict.fromkeys([*ends, *spec.stop_ids]) if each is not None]
            generation.eos_token_id = ends if len(ends) > 1 else ends[0]
            detach_from_model_config(generation)
        generation.save_pretrained(folder)

    if spec.source is not None:
        with suppress(OSError, ValueError):  # Many models have none, or one that transformers will not save.
            generation = GenerationConfig.from_pretrained(weights_folder(spec.source))
            vars(generation).update(spec.changed_ids)
            return save(generation)
    if spec.stop_ids:
        text = text_config(spec.config)
        save(GenerationConfig(**{name: getattr(text, name, None) for name in SPECIAL_IDS}))


def export_run(checkpoint: Checkpoint, folder: Path, spec: ModelSpec) -> None:
    """Write what a finished run leaves in its folder."""
    if lora_record(checkpoint):
        export_adapter(checkpoint, folder / ADAPTER, spec.source)
    export(checkpoint, folder / MODEL, spec.trust_remote_code, spec.source)


def run_export_is_whole(folder: Path, checkpoint: Checkpoint) -> bool:
    own = folder / ADAPTER
    if lora_record(checkpoint) and not (
        adapter.adapter_is_whole(own, checkpoint) and _has_files(own, checkpoint, CONFIG_FILE)
    ):
        return False
    return export_is_whole(folder / MODEL, checkpoint)


def export(checkpoint: Checkpoint, out: Path, trust_remote_code: bool = False, base: str | None = None) -> None:
    """Write a verified checkpoint's weights to `out`. `base` may name the model with its frozen weights or towers."""
    with _replacing(out, checkpoint) as staged:
        config = None if _is_transformed(checkpoint) else _load_config(checkpoint, trust_remote_code)
        weights = _read_weights(TensorReader(checkpoint), out.parent)
        if lora_record(checkpoint):
            if config is None:
                raise Refusal(f"Only its recipe knows the model of {checkpoint.path}. Export it with --adapter.")
            merged = adapter.merged_weights(
                checkpoint, weights, adapter.base_spec(checkpoint, config, trust_remote_code, base)
            )
            is_large = 4 * checkpoint.manifest["model"]["parameters"] > SHARD_BYTES
            weights = dict(_spill(merged, out.parent) if is_large else merged)
        elif config is not None:
            weights = to_transformers(config, weights)
        model = None if config is None else _empty_model(checkpoint, config, trust_remote_code)
        source = None
        if config is not None and (towers := _towers(checkpoint, config)):
            try:
                spec = adapter.base_spec(checkpoint, config, trust_remote_code, base)
                model, weights, source = towers.template, _with_towers(towers, weights, spec, out.parent), spec.source
            except Refusal as refusal:  # What was trained must come out, whatever has become of the base model.
                say(f"warning: Only the language model is exported. {refusal}", stderr=True)
        if model is not None:
            _fill(model, weights, checkpoint)
        if out.suffix.lower() in (".pt", ".pth"):
            with staged.open("wb") as file:
                torch.save(weights if model is None else dict(model.state_dict()), file)
        else:
            _save_folder(model, weights, checkpoint, staged)
            for path in processor_files(source) if source else ():
                shutil.copyfile(path, staged / path.name)


def export_adapter(checkpoint: Checkpoint, out: Path, base: str | None = None) -> None:
    """Write peft's folder, with the tokenizer. A config.json would make transformers take it for a model."""
    with _replacing(out, checkpoint) as staged:
        staged.mkdir(parents=True)
        if adapter.changes_the_base(checkpoint):
            adapter.save_changed_base(checkpoint, checkpoint.path / CONFIG_FILE, staged / adapter.CHANGED_BASE, base)
            base = str(out.absolute() / adapter.CHANGED_BASE)
            say(
                f"note: --model-set changed the base model, so the adapter gives wrong results on the original. It "
                f"names the changed one, {base}. If that or the original moves, export it again."
            )
        elif base:
            base = adapter.checked_base(checkpoint, base)
        towers = None
        with suppress(Refusal):  # A model with code of its own has one class.
            towers = (config := _load_config(checkpoint, False)) and _towers(checkpoint, config)
        trained = _read_weights(TensorReader(checkpoint), out.parent)
        adapter.save_adapter(checkpoint, trained, staged, base or checkpoint.manifest["model"]["lora"]["base"], towers)
        _copy_files(checkpoint, staged, CONFIG_FILE)


def _towers(checkpoint: Checkpoint, config: PreTrainedConfig) -> WithTowers | None:
    """The base model's own class, if the run trained its language model alone."""
    return WithTowers(config) if checkpoint.manifest["settings"]["pretrained"] and leaves_towers_out(config) else None


def _with_towers(
    towers: WithTowers, trained: dict[str, torch.Tensor], base: ModelSpec, scratch: Path
) -> dict[str, torch.Tensor]:
    weights, empties = {towers.rename(name): each for name, each in trained.items()}, towers.template.state_dict()
    others = stored_weights(towers.template, base, lambda name: name not in weights)
    return dict(_spill(((name, each.to(empties[name].dtype)) for name, each in others), scratch)) | weights


@contextmanager
def _replacing(out: Path, checkpoint: Checkpoint) -> Iterator[Path]:
    """A place to write to, which replaces `out` only once all of it is on the disk."""
    try:
        with durable.staging(out, replaces_folder=True) as staged:
            yield staged
            _follow_umask(staged)
            if out.is_dir():
                _carry_over(out, staged)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Failure(
            f"{out} could not be written: {durable.explain(error)}. The weights are safe in {checkpoint.path}. "
            "Make room, and run the same command again."
        ) from None


def _follow_umask(folder: Path) -> None:
    """safetensors lets only the owner read what it writes. The new folder's mode shows the umask."""
    for file in folder.glob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)


def export_is_whole(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether no file of the checkpoint's export is missing or cut short. Of the weights it reads only the headers.

    A file that the user has edited, such as the generation config, still counts as whole.
    """
    try:
        if "towers" in checkpoint.manifest["model"] and not _is_transformed(checkpoint):
            parts = json.loads((folder / "config.json").read_bytes()).keys()
            if "text_config" not in parts:  # The base model was away, so the language model was exported alone.
                return False
        shards = {TRANSFORMED if _is_transformed(checkpoint) else "model.safetensors"}
        if (index := folder / "model.safetensors.index.json").exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        # safetensors opens only a file that is as long as its header says.
        return _has_files(folder, checkpoint) and all(safe_open(folder / shard, "pt").keys() for shard in shards)
    except (OSError, ValueError, KeyError, SafetensorError):
        return False


def describe_transformed(folder: Path) -> str:
    return (
        f"The recipe's transform changed the architecture, so transformers cannot load {folder} by itself. Build the "
        f"model from its config, apply the same transform, and load {TRANSFORMED} with safetensors.torch.load_model."
    )


def _is_transformed(checkpoint: Checkpoint) -> bool:
    return bool((checkpoint.manifest["model"].get("transform") or {}).get("changed"))


def _stored_files(checkpoint: Checkpoint, without: str | None) -> dict[Path, Path]:
    """Each of `model_files` in the checkpoint, by its name in an export."""
    names = [name for name in checkpoint.files if name.startswith(MODEL_FILES + "/") and name != without]
    return {Path(name).relative_to(MODEL_FILES): checkpoint.path / name for name in names}


def _copy_files(checkpoint: Checkpoint, folder: Path, without: str | None) -> None:
    for name, original in _stored_files(checkpoint, without).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, folder / name)


def _has_files(folder: Path, checkpoint: Checkpoint, without: str | None = None) -> bool:
    try:
        for name, original in _stored_files(checkpoint, without).items():
            if name.suffix == ".json":
                json.loads((folder / name).read_bytes())
            elif _is_cut_short((folder / name).read_bytes(), original):
                return False
    except (OSError, ValueError):
        return False
    return True


def _is_cut_short(content: bytes, original: Path) -> bool:
    return len(content) < original.stat().st_size and original.read_bytes().startswith(content)


def _carry_over(old: Path, new: Path) -> None:
    """Keep what the user has added to an earlier export, such as a model card."""
    for path in old.iterdir():
        if not (new / path.name).exists() and not re.fullmatch(_WEIGHT_FILE, path.name):
            copy: Any = shutil.copytree if path.is_dir() else shutil.copy2
            copy(path, new / path.name)


def _load_config(checkpoint: Checkpoint, trust_remote_code: bool) -> PreTrainedConfig | None:
    """The stored config, or None for a class that the recipe registered and that this process does not know."""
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


def _empty_model(checkpoint: Checkpoint, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    try:
        return empty_model(config, trust_remote_code)
    except ValueError as error:
        raise _untrusted(checkpoint, error) from None


def _fill(model: PreTrainedModel, weights: dict[str, torch.Tensor], checkpoint: Checkpoint) -> None:
    weights = dict(weights)
    for tied in tied_names(model):  # A tied weight has several names, and is stored under one.
        if stored := next((name for name in tied if name in weights), None):
            weights |= dict.fromkeys(tied, weights[stored])
    if unmatched := sorted(weights.keys() ^ model.state_dict().keys()):
        raise Refusal(
            f"{checkpoint.path} and the model that its config describes differ in {unmatched[0]}. "
            f"Export it with transformers {checkpoint.manifest['versions']['transformers']}, which trained it."
        )
    model.load_state_dict(weights, assign=True)


def _read_weights(reader: TensorReader, scratch: Path) -> dict[str, torch.Tensor]:
    entries = {name: entry for name, entry in reader.entries.items() if name.startswith(WEIGHTS)}
    large = sum(entry.size.numel() * entry.properties.dtype.itemsize for entry in entries.values()) > SHARD_BYTES
    weights = ((name.removeprefix(WEIGHTS), reader.read(name)) for name in entries)
    return dict(_spill(weights, scratch) if large else weights)


def _spill(weights: Weights, scratch: Path) -> Weights:
    """The weights, mapped from a nameless file: transformers wants all at once, and so they stay out of the heap."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        for name, tensor in weights:
            if tensor.numel():
                start = file.seek(-file.tell() % 64, 1)
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
                file.flush()
                end = file.tell()
                mapped = torch.from_numpy(np.memmap(file, mode="r+", offset=start, shape=end - start))
                tensor = mapped.view(tensor.dtype).view(tensor.shape)
                file.seek(end)
            yield name, tensor


def _save_folder(
    model: PreTrainedModel | None, weights: dict[str, torch.Tensor], checkpoint: Checkpoint, folder: Path
) -> None:
    folder.mkdir(parents=True)
    if model is not None:
        silence_libraries()
        model.save_pretrained(folder, max_shard_size=SHARD_BYTES)
    elif _is_transformed(checkpoint):  # Under the usual name, transformers would load a part of them in silence.
        save_file(weights, folder / TRANSFORMED)
    else:  # `from_pretrained` ties them again, in a process that knows the class.
        save_torch_state_dict(weights, folder, max_shard_size=SHARD_BYTES)
    _copy_files(checkpoint, folder, None if model is None else CONFIG_FILE)
