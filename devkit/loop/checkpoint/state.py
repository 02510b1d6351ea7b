"""What a checkpoint holds of a loop's state, under names that no layout changes."""

import json
from typing import Any

import torch
import xxhash
from torch import nn

from devkit.core.messages import say
from devkit.core.shards import local, reduce_partial
from devkit.loop.checkpoint.entries import MAIN_MODEL, RESERVED, StateEntries
from devkit.loop.checkpoint.generators import collect_generators, restore_generators
from devkit.loop.checkpoint.loading import Loading, of_rank
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.optimizer_state import OptimizerState
from devkit.loop.checkpoint.storage import Piece, TensorReader
from devkit.loop.checkpoint.tree import Encoder, decode
from devkit.runtime.runtime import Runtime
from devkit.runtime.spikes import SpikeDetector

WEIGHTS = f"{MAIN_MODEL}."
_SAMPLES = 64


class TrainingState:
    """This rank's share of a loop's state. The position in the data needs no entry: it follows from the step."""

    def __init__(self, rt: Runtime, parts: StateEntries, spikes: SpikeDetector | None) -> None:
        self._rt, self._parts = rt, parts
        self._own_entries = {name: each for name, each in [("loss_scaler", rt.scaler), ("spikes", spikes)] if each}
        self._names = parts.weight_names()
        self._optimizers = [OptimizerState(name, each, self._names) for name, each in parts.optimizers.items()]
        self._may_be_infinite: set[str] = set()
        self._reader: TensorReader | None = None
        self._encode()  # What cannot be stored is refused now, and not at the first save.

    def collect(self) -> tuple[dict[str, Piece], dict[str, Any]]:
        """Views of the tensors, and the plain values, which go in the manifest. All ranks call it together."""
        tensors, values, trained, may_differ = self._encode()
        if self._rt.world_size > 1:
            digests = _digests(may_differ, tensors | values)
            of_optimizers = self._sample_optimizers(tensors, values, trained)
            main = self._rt.broadcast(digests | of_optimizers)
            digests |= {name: digest for name, digest in of_optimizers.items() if name in main}
            for name in (name for name, digest in digests.items() if main.get(name) != digest):
                table = tensors if name in tensors else values
                table[of_rank(self._rt.rank, name)] = table.pop(name)
        tensors |= collect_generators(self._rt)
        values |= {name: each.state_dict() for name, each in self._own_entries.items()}
        self._may_be_infinite = tensors.keys() - trained
        return {name: Piece.of(reduce_partial(tensor)) for name, tensor in tensors.items()}, values

    def buffers(self) -> set[str]:
        """The tensors of the last `collect` that may hold infinities on purpose, as a mask does."""
        return self._may_be_infinite

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load all but the random generators."""
        loading, parts = Loading(self._rt, checkpoint), self._parts
        self._reader = loading.reader
        stored = {name.partition(".")[0] for name in (*loading.reader.entries, *loading.values)}
        is_format_1 = checkpoint.manifest["format_version"] == 1
        for name in (*parts.models, *parts.others, *(() if is_format_1 else parts.optimizers)):
            if name not in stored:
                raise loading.refuse(f"holds nothing for {name}. Take it out of the loop's state")
        for name in sorted(stored - {*parts.models, *parts.others, *parts.optimizers, *RESERVED}):
            if not is_format_1:
                say(f"warning: {checkpoint.path} holds {name}, which is not in the loop's state now, and is left out.")
        for name in parts.models:
            self._restore_model(loading, name)
        for name, other in parts.others.items():
            tree = decode(loading.value(name), other.state_dict(), loading.tensor)
            loading.fill()
            other.load_state_dict(tree)
            self._warn_of_other_ranks(loading, name)
        # After the schedulers, some of which set the rate as they load.
        for note in dict.fromkeys(note for optimizer in self._optimizers for note in optimizer.restore(loading)):
            say(f"warning: {note}")
        for name in parts.optimizers:
            self._warn_of_other_ranks(loading, name)
        for name, each in self._own_entries.items():
            if name in loading.values:
                each.load_state_dict(loading.values[name])

    def restore_generators(self, checkpoint: Checkpoint) -> None:
        """Load the random generators, after `restore`, whose index it uses and then lets go of."""
        assert self._reader is not None
        restore_generators(self._rt, self._reader, checkpoint.manifest)
        self._reader = None

    def _encode(self) -> tuple[dict[str, torch.Tensor], dict[str, Any], set[str], list[str]]:
        """The tensors, the values, the names of what is trained, and those of what ranks may hold differently."""
        encoder, values, parts = Encoder(), {}, self._parts
        self._names |= parts.weight_names()
        for name, model in parts.models.items():
            tree = encoder.encode(dict(parts.tensors_of(name)), name)
            if isinstance(model, nn.Module):  # Of any other model, each pipeline stage knows only its own tensors.
                values[name] = tree
        trained = {name for name, tensor in encoder.tensors.items() if isinstance(tensor, nn.Parameter)}
        of_models, records, rests = set(encoder.tensors), dict[str, Any](), dict[str, Any]()
        for optimizer in self._optimizers:
            rests[optimizer.name], own_records = optimizer.split(encoder)
            records |= own_records
        trained |= encoder.tensors.keys() - of_models
        rests |= {name: other.state_dict() for name, other in parts.others.items()}
        values |= {name: encoder.encode(tree, name) for name, tree in rests.items()}
        may_differ = [
            name
            for name, tensor in encoder.tensors.items()
            if name not in trained and local(tensor) is tensor and name.partition(".")[0] in values
        ]
        return encoder.tensors, values | records, trained, [*values, *may_differ]

    def _sample_optimizers(
        self, tensors: dict[str, torch.Tensor], values: dict[str, Any], trained: set[str]
    ) -> dict[str, int]:
        """Digests that tell whether ranks keep different optimizer state, as distributed Muons do.

        Which weights have state shows that, and a few values show the copies that an earlier resume left elsewhere.
        """
        prefixes = tuple(f"{name}." for name in self._parts.optimizers)
        digests = {name: int("state" in record) for name, record in values.items() if name.startswith(prefixes)}
        if all(isinstance(model, nn.Module) for model in self._parts.models.values()):
            samples = {
                name: tensor.reshape(-1)[:: tensor.numel() // _SAMPLES + 1].clone()
                for name, tensor in tensors.items()
                if name in trained and name.startswith(prefixes) and local(tensor) is tensor
            }
            digests |= _digests(list(samples), samples)
        return digests

    def _restore_model(self, loading: Loading, name: str) -> None:
        model, current = self._parts.models[name], self._parts.tensors_of(name)
        if not isinstance(model, nn.Module):
            self._check_stage(loading, name, current)
            for key, tensor in current.items():
                loading.into(f"{name}.{key}", tensor)
            return loading.fill()
        if name not in loading.values:
            raise loading.refuse(f"holds a {name} that devkit.prepare_model built. Resume it with its recipe")
        stored = loading.value(name)
        saved = {key: _stored_shape(loading, item) for key, item in stored.items()}
        _check_fit(loading, name, saved, {key: _shape(item) for key, item in current.items()})
        tree = decode(stored, current, loading.tensor)
        loading.fill()
        state_dict = model.state_dict()  # It carries the layers' versions, which `load_state_dict` reads.
        state_dict.update({key: item for key, item in tree.items() if item is not current[key]})
        model.load_state_dict(state_dict)

    def _check_stage(self, loading: Loading, name: str, tensors: dict[str, torch.Tensor]) -> None:
        """Refuse other weights. An edited recipe or another transformers can build them from the same config."""
        entries = loading.reader.entries
        saved = {key.partition(".")[2]: tuple(entries[key].size) for key in entries if key.startswith(f"{name}.")}
        built = {key: _shape(tensor) for key, tensor in tensors.items()}
        anywhere = self._rt.job.cpu_collectives.start_maximum([0, *(int(key in built) for key in sorted(saved))])()
        elsewhere = {key: saved[key] for key, held in zip(sorted(saved), anywhere[1:], strict=True) if held}
        _check_fit(loading, name, saved, elsewhere | built)

    def _warn_of_other_ranks(self, loading: Loading, name: str) -> None:
        owners = {key.split(".")[2] for key in (*loading.values, *loading.reader.entries) if key.startswith("rank.")}
        if name in owners and not loading.has_same_ranks:
            ranks = loading.checkpoint.manifest["world_size"]
            say(f"warning: {name} differed between the {ranks} ranks that saved it. Every rank now has rank 0's.")


def _shape(item: Any) -> object:
    return tuple(item.shape) if isinstance(item, torch.Tensor) else "no tensor"


def _stored_shape(loading: Loading, item: Any) -> object:
    is_tensor = isinstance(item, dict) and item.get("$") == "tensor"
    return tuple(loading.entry(item["entry"])[0]) if is_tensor else "no tensor"


def _check_fit(loading: Loading, name: str, saved: dict[str, Any], built: dict[str, Any]) -> None:
    for key in sorted(built.keys() | saved.keys()):
        # A module's own extra state may change its shape as it likes.
        if built.get(key) != saved.get(key) and not (key.endswith("_extra_state") and key in saved and key in built):
            library = loading.checkpoint.manifest["versions"].get("transformers")
            raise loading.refuse(
                f"does not fit this {name}: {key} is {saved.get(key, 'absent')} there and {built.get(key, 'absent')} "
                f"here. Build it as before{f' (with transformers {library})' if library else ''}"
            )


def _digests(names: list[str], entries: dict[str, Any]) -> dict[str, int]:
    def digest(entry: Any) -> int:
        if not isinstance(entry, torch.Tensor):
            return xxhash.xxh3_64_intdigest(json.dumps(entry).encode())
        return xxhash.xxh3_64_intdigest(entry.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)

    return {name: digest(entries[name]) for name in names}
