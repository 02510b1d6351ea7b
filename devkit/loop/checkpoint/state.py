"""What a checkpoint holds of a loop's state, under names that no layout changes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import nn

from devkit.core.errors import Refusal, option
from devkit.core.fingerprint import checksums
from devkit.core.messages import say
from devkit.core.optimizers import parameters_of
from devkit.core.shards import expert_parallel_size, local, local_region, reduce_partial
from devkit.core.urls import shown
from devkit.loop.checkpoint.entries import MAIN_MODEL, RESERVED, StateEntries
from devkit.loop.checkpoint.generators import collect_generators, restore_generators
from devkit.loop.checkpoint.host_room import require_host_room
from devkit.loop.checkpoint.loading import Loading, of_rank
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.optimizer_state import OptimizerState
from devkit.loop.checkpoint.replicas import Copies
from devkit.loop.checkpoint.storage import Piece, TensorReader
from devkit.loop.checkpoint.tree import Encoder, decode
from devkit.runtime.runtime import Runtime
from devkit.runtime.spikes import SpikeDetector

WEIGHTS = f"{MAIN_MODEL}."
_SAMPLES = 64
_LEAST_FROZEN_SHARE = 0.1  # of the state. Less is not worth a checkpoint that needs a file outside its folder.

Values = dict[str, Any]  # the JSON of each entry, and of each weight's optimizer state


@dataclass(frozen=True)
class Snapshot:
    """What one rank holds of the state at one moment."""

    pieces: Mapping[str, Piece]
    values: Values
    trained: set[str]  # The other tensors may hold infinities on purpose, as a mask does.
    frozen: dict[str, int]  # the checksums of the weights that are stored once for all checkpoints
    copies: Copies
    digest: int


@dataclass(frozen=True)
class _Encoded:
    tensors: dict[str, torch.Tensor]
    values: Values
    trained: set[str]  # the names of the weights and of their optimizer state
    replicated: list[str]  # those of the weights that all their ranks must hold alike
    may_differ: list[str]  # those of the values and tensors that a rank may hold differently


class TrainingState:
    """This rank's share of a loop's state. The position in the data needs no entry: it follows from the step."""

    def __init__(self, rt: Runtime, entries: StateEntries, spikes: SpikeDetector | None) -> None:
        self._rt, self._entries = rt, entries
        self._own_entries = {name: each for name, each in [("loss_scaler", rt.scaler), ("spikes", spikes)] if each}
        self._names = entries.weight_names()
        self._optimizers = [OptimizerState(name, each, self._names) for name, each in entries.optimizers.items()]
        self._at_start: dict[str, int] = {}
        self._reader: TensorReader | None = None
        self._encode()  # What cannot be stored is refused now, and not at the first save.

    def begin(self) -> int:
        """Note the weights with which this launch begins, and return the state's `digest`."""
        encoded = self._encode()
        self._at_start = checksums(encoded.tensors)
        return _hash([encoded.values, sorted(self._at_start.items())])

    def require_host_room(self) -> None:
        """Refuse a host that cannot hold a save's copy. All ranks call it together."""
        to_come = {name: weight for each in self._optimizers for name, weight in each.moments_to_come().items()}
        require_host_room(self._rt, self._encode().tensors, to_come)

    def digest(self) -> int:
        """A number that changes with any entry of the state. It needs no other rank."""
        encoded = self._encode()
        return _hash([encoded.values, sorted(checksums(encoded.tensors).items())])

    def collect(self) -> Snapshot:
        """Views of the tensors, and the plain values, which go in the manifest. All ranks call it together."""
        encoded = self._encode()
        tensors, values, sums = dict(encoded.tensors), dict(encoded.values), checksums(encoded.tensors)
        if self._rt.world_size > 1:
            digests = {name: sums[name] if name in sums else _hash(values[name]) for name in encoded.may_differ}
            of_optimizers = self._sample_optimizers(tensors, values, encoded.trained)
            main = self._rt.broadcast(digests | of_optimizers)
            digests |= {name: digest for name, digest in of_optimizers.items() if name in main}
            for name in (name for name, digest in digests.items() if main.get(name) != digest):
                table = tensors if name in tensors else values
                table[of_rank(self._rt.rank, name)] = table.pop(name)
        frozen = self._frozen(tensors, sums)
        tensors |= collect_generators(self._rt)
        values |= {name: each.state_dict() for name, each in self._own_entries.items()}
        return Snapshot(
            pieces={name: Piece.of(reduce_partial(tensor)) for name, tensor in tensors.items()},
            values=values,
            trained=encoded.trained,
            frozen=frozen,
            copies=_copies({name: encoded.tensors[name] for name in encoded.replicated}, sums),
            digest=_hash([encoded.values, sorted(sums.items())]),
        )

    def restore(self, checkpoint: Checkpoint, is_branch: bool) -> None:
        """Load all but the random generators. Only a branch may leave state behind, since its trunk keeps that."""
        loading, entries = Loading(self._rt, checkpoint), self._entries
        self._reader = loading.reader
        stored = {name.partition(".")[0] for name in (*loading.reader.entries, *loading.values)}
        if checkpoint.manifest["format_version"] == 1:  # It had one table for all optimizers.
            stored = stored & {*entries.models, *entries.others} | entries.optimizers.keys()
        for name in (*entries.models, *entries.others):
            if name not in stored:
                raise loading.refuse(f"holds nothing for {name}. Take it out of the loop's state")
        for name in entries.models:
            self._restore_model(loading, name)
        for cause, fix, outcome in self._losses(loading, stored):
            if not is_branch:
                branch = f"branch into another folder with {option('resume', shown(checkpoint.path))}"
                raise Refusal(f"{checkpoint.path} {cause}, and a resume would lose that. {fix}, or {branch}.")
            say(f"{checkpoint.path} {cause}. {outcome}.")
        for name, other in entries.others.items():
            tree = decode(loading.value(name), other.state_dict(), loading.tensor)
            loading.fill()
            other.load_state_dict(tree)
        for optimizer in self._optimizers:  # after the schedulers, some of which set the rate as they load
            if optimizer.name in stored:
                optimizer.restore(loading)
            else:
                say(f"{optimizer.name} was not in the loop's state at step {checkpoint.step}, so it starts afresh.")
        for name, each in self._own_entries.items():
            if name in loading.values:
                each.load_state_dict(loading.values[name])

    def restore_generators(self, checkpoint: Checkpoint) -> None:
        """Load the random generators, after `restore`, whose index it uses and then lets go of."""
        assert self._reader is not None
        restore_generators(self._rt, self._reader, checkpoint.manifest)
        self._reader = None

    def _losses(self, loading: Loading, stored: set[str]) -> Iterator[tuple[str, str, str]]:
        """For each stored entry that this job cannot take whole: the cause, the fix, and what a branch does."""
        entries, ranks = self._entries, loading.checkpoint.manifest["world_size"]
        for name in sorted(stored - {*entries.models, *entries.others, *entries.optimizers, *RESERVED}):
            yield f"holds {name}, which is not in the loop's state now", "Put it back", "This branch leaves it out"
        for name in sorted(loading.tied_to_ranks() & {*entries.others, *entries.optimizers}):
            cause = f"holds a {name} that differed between its {ranks} ranks"
            yield cause, f"Start {ranks} ranks", "In this branch every rank has rank 0's"

    def _frozen(self, tensors: dict[str, torch.Tensor], sums: dict[str, int]) -> dict[str, int]:
        """The checksums of the weights that no optimizer trains and that, unlike a moving average, have not changed."""
        optimized = {id(each) for each in parameters_of(list(self._entries.optimizers.values())) if each.requires_grad}
        weights = [
            name for name, each in tensors.items() if isinstance(each, nn.Parameter) and id(each) not in optimized
        ]
        frozen = {name: sums[name] for name in weights if name in sums and sums[name] == self._at_start.get(name)}
        sizes = {name: tensor.numel() * tensor.itemsize for name, tensor in tensors.items()}
        return frozen if sum(sizes[name] for name in frozen) >= _LEAST_FROZEN_SHARE * sum(sizes.values()) else {}

    def _encode(self) -> _Encoded:
        encoder, values, entries = Encoder(), {}, self._entries
        self._names |= entries.weight_names()
        for name, model in entries.models.items():
            tree = encoder.encode(dict(entries.tensors_of(name)), name)
            if isinstance(model, nn.Module):  # Of any other model, each pipeline stage knows only its own tensors.
                values[name] = tree
        trained = {name for name, tensor in encoder.tensors.items() if isinstance(tensor, nn.Parameter)}
        kept_equal = entries.kept_equal() - entries.renormalised()
        replicated = [name for name in trained if id(encoder.tensors[name]) in kept_equal]
        alike = set(replicated)
        of_models, records, rests = set(encoder.tensors), dict[str, Any](), dict[str, Any]()
        for optimizer in self._optimizers:
            rests[optimizer.name], own_records = optimizer.split(encoder)
            records |= own_records
        alike |= encoder.tensors.keys() - of_models
        rests |= {name: other.state_dict() for name, other in entries.others.items()}
        values |= {name: encoder.encode(tree, name) for name, tree in rests.items()}
        may_differ = [
            name
            for name, tensor in encoder.tensors.items()
            if name not in alike and local(tensor) is tensor and name.partition(".")[0] in values
        ]
        return _Encoded(encoder.tensors, values | records, trained | alike, replicated, [*values, *may_differ])

    def _sample_optimizers(
        self, tensors: dict[str, torch.Tensor], values: dict[str, Any], trained: set[str]
    ) -> dict[str, int]:
        """Digests that tell whether ranks keep different optimizer state, as distributed Muons do.

        Which weights have state shows that, and a few values show the copies that an earlier resume left elsewhere.
        """
        prefixes = tuple(f"{name}." for name in self._entries.optimizers)
        digests = {name: int("state" in record) for name, record in values.items() if name.startswith(prefixes)}
        if all(isinstance(model, nn.Module) for model in self._entries.models.values()):
            samples = {
                name: tensor.reshape(-1)[:: tensor.numel() // _SAMPLES + 1].clone()
                for name, tensor in tensors.items()
                if name in trained and name.startswith(prefixes) and local(tensor) is tensor
            }
            digests |= checksums(samples)
        return digests

    def _restore_model(self, loading: Loading, name: str) -> None:
        model, current = self._entries.models[name], self._entries.tensors_of(name)
        if not isinstance(model, nn.Module):
            # What the run begins to train only now is in no checkpoint yet, and stays as it was built.
            current = {key: tensor for key, tensor in current.items() if not getattr(tensor, "devkit_is_new", False)}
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
        index = loading.reader.entries
        saved = {key.partition(".")[2]: tuple(index[key].size) for key in index if key.startswith(f"{name}.")}
        built = {key: _shape(tensor) for key, tensor in tensors.items()}
        anywhere = self._rt.job.cpu_collectives.start_maximum([0, *(int(key in built) for key in sorted(saved))])()
        elsewhere = {key: saved[key] for key, held in zip(sorted(saved), anywhere[1:], strict=True) if held}
        _check_fit(loading, name, saved, elsewhere | built)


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


def _copies(weights: dict[str, torch.Tensor], sums: dict[str, int]) -> Copies:
    """One checksum for this rank's experts, and one for its other weights.

    Only ranks that hold just the same shards are compared. Those of one tensor-parallel group each compute the
    gradient of a norm for themselves, and a device's kernels need not repeat bit for bit.
    """
    copies = {}
    for of_experts in (False, True):
        names = sorted(name for name in weights if (expert_parallel_size(weights[name]) is not None) == of_experts)
        shards = [(name, str(local_region(weights[name]))) for name in names]
        copies[_hash(shards)] = _hash([sums[name] for name in names])
    return copies


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value).encode())
