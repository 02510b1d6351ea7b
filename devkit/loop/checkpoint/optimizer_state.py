"""An optimizer's `state_dict`, stored by the names of its weights, so that it loads under any layout.

torch numbers the weights in the order of the groups, which differs between layouts and between pipeline stages.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from devkit.core.errors import Refusal
from devkit.core.optimizers import inner_optimizers, parameter_groups, with_inner_optimizers
from devkit.core.shards import is_dtensor, local, shard_count, with_sharding_of
from devkit.loop.checkpoint.loading import Loading
from devkit.loop.checkpoint.tree import Encoder, decode

# Put in each group while `state_dict` runs. torch copies it along, however a wrapper nests or merges the results.
_MARK = "devkit_group"
_NOT_OPTIONS = ("params", "param_names", _MARK)

Place = tuple[Any, ...]  # the keys that lead to a part of a state dict


class OptimizerState:
    def __init__(self, name: str, optimizer: Any, names: Mapping[int, str]) -> None:
        """`names` has each weight's name by its `id`."""
        self.name, self.optimizer, self._names = name, optimizer, names
        self._as_built = {id(group): copy.deepcopy(_options(group)) for group in parameter_groups(optimizer)}

    def split(self, encoder: Encoder) -> tuple[Any, dict[str, Any]]:
        """What the state dict holds beside torch's own tables, and an encoded record for each weight in those."""
        records = {}
        with self._marked() as groups:
            tree = self.optimizer.state_dict()
            tables = list(_find_tables(tree))
            for place, table in tables:
                state = table.pop("state")
                for packed in table.pop("param_groups"):
                    group = groups[packed[_MARK]]
                    for key, weight in zip(packed["params"], group["params"], strict=True):
                        path = self._path(place, weight)
                        records[path] = self._record(encoder, path, weight, state.get(key, {}), group)
        if not tables and any(shard_count(weight) > 1 for group in groups for weight in group["params"]):
            raise Refusal(
                f"The state_dict() of {type(self.optimizer).__name__} does not say which weight each tensor belongs "
                "to, so it cannot be sharded. Have it hold the state_dict() of each torch optimizer that it wraps."
            )
        return tree, records

    def moments_to_come(self) -> dict[str, torch.Tensor]:
        """For each moment that the first step will surely make, a name and the weight whose size it has."""
        return {
            f"{self._path((), weight)}.{number}": weight
            for member in with_inner_optimizers(self.optimizer)
            if type(member).__module__.startswith(("torch.optim", "devkit."))  # Others may keep theirs in 8 bits.
            for group in member.param_groups
            for weight in group["params"]
            if weight.requires_grad and not member.state.get(weight)
            for number in range(2 if "betas" in group and not group.get("muon") else bool(group.get("momentum")))
        }

    def restore(self, loading: Loading) -> None:
        with self._marked() as groups:
            current = self.optimizer.state_dict()
            tables = {place: self._load_table(loading, place, table, groups) for place, table in _find_tables(current)}
        # Format 1 had torch's tables alone.
        tree = decode(loading.value(self.name), current, loading.tensor) if self.name in loading.values else current
        if self.name in loading.values and not all(isinstance(_at(tree, place), dict) for place in tables):
            raise loading.refuse(f"holds the state of another kind of {self.name}. Build it as before")
        for place, table in tables.items():
            _at(tree, place).update(table)
        loading.fill()
        with _groups_kept(self.optimizer):
            self.optimizer.load_state_dict(tree)

    def _path(self, place: Place, weight: torch.Tensor) -> str:
        return ".".join([self.name, *map(str, place), self._names[id(weight)]])

    @contextmanager
    def _marked(self) -> Iterator[list[dict[str, Any]]]:
        groups = parameter_groups(self.optimizer)
        for index, group in enumerate(groups):
            group[_MARK] = index
        try:
            yield groups
        finally:
            for group in groups:
                del group[_MARK]

    def _record(self, encoder: Encoder, path: str, weight: torch.Tensor, state: Any, group: dict[str, Any]) -> Any:
        """A weight's state, and the options that training has changed. The others come from the program each time."""
        built = self._as_built.get(id(group), {})
        changed = {
            key: value for key, value in _options(group).items() if key not in built or _differ(value, built[key])
        }
        record: dict[str, Any] = {}
        if isinstance(state, Mapping):  # An optimizer that works on a rank's own shard keeps plain tensors.
            record["local"] = [key for key, value in state.items() if _is_own_shard(value, weight)]
            state = {key: with_sharding_of(weight, v) if key in record["local"] else v for key, v in state.items()}
        record |= {"state": encoder.encode(state, path), "options": encoder.encode(changed, f"{path}.options")}
        if "lr" in changed and "lr" in built and "peak_lr" not in group:
            record["built_with_lr"] = float(built["lr"])
        return {key: value for key, value in record.items() if value}

    def _load_table(
        self, loading: Loading, place: Place, table: dict[str, Any], groups: list[dict[str, Any]]
    ) -> dict[str, Any]:
        state, packed_groups = {}, []
        for packed in table["param_groups"]:
            group = groups[packed[_MARK]]
            records = [self._stored_record(loading, place, weight) for weight in group["params"]]
            for key, weight, record in zip(packed["params"], group["params"], records, strict=True):
                if "state" in record:
                    state[key] = decode(record["state"], table["state"].get(key), partial(_place_like, loading, weight))
                    for own in record.get("local", ()):
                        state[key][own] = local(state[key][own])
            first = next(filter(None, records), {})
            options = decode(first.get("options", {}), packed, loading.tensor)
            if first.get("built_with_lr", (lr := float(packed.get("lr", 0)))) != lr:
                raise Refusal(
                    f"{self.name} was built with lr={lr:g}, which would have no effect: its schedule goes on from "
                    f"{loading.checkpoint.path}, and began at lr={first['built_with_lr']:g}. Build it with that rate. "
                    "To change the rate, set it once the Loop has been entered."
                )
            packed_groups.append({key: value for key, value in packed.items() if key != _MARK} | options)
        return {"state": state, "param_groups": packed_groups}

    def _stored_record(self, loading: Loading, place: Place, weight: torch.Tensor) -> dict[str, Any]:
        if loading.checkpoint.manifest["format_version"] > 1:
            return loading.optimizer_record(self._path(place, weight))
        # Format 1 listed no records: it had optimizer.WEIGHT.KEY, as a tensor or among the values.
        path, state = f"optimizer.{self._names[id(weight)]}", {}
        for entry in (*loading.reader.entries, *loading.values):
            owner, _, key = entry.rpartition(".")
            if owner == path:
                state[key] = loading.values.get(entry, {"$": "tensor", "entry": entry, "host": key == "step"})
        return {"state": state} if state else {}


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_OPTIONS}


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return True
    return first != second and not callable(first)


def _is_own_shard(value: Any, weight: torch.Tensor) -> bool:
    is_plain = isinstance(value, torch.Tensor) and local(value) is value
    return is_plain and shard_count(weight) > 1 and value.shape == local(weight).shape


def _find_tables(tree: Any, place: Place = ()) -> Iterator[tuple[Place, dict[str, Any]]]:
    """The parts of a state dict that torch's own `state_dict` made."""
    if isinstance(tree, dict) and "state" in tree and isinstance(groups := tree.get("param_groups"), list):
        if all(_MARK in group for group in groups):
            yield place, tree
    elif isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _find_tables(item, (*place, key))


def _at(tree: Any, place: Place) -> Any:
    try:
        for key in place:
            tree = tree[key]
    except (LookupError, TypeError):
        return None
    return tree


def _place_like(loading: Loading, weight: torch.Tensor, name: str, on_host: bool, current: Any) -> torch.Tensor:
    """A place for one of the optimizer's tensors, where the optimizer itself would have made it."""
    size, dtype = loading.entry(name)
    if is_dtensor(current) and not is_dtensor(weight):  # Replicas share it.
        return loading.tensor(name, on_host, current)
    if size == weight.shape and not name.endswith(".step"):
        return loading.into(name, torch.zeros_like(weight, dtype=dtype))  # sharded as the weight is
    if len(size) == weight.dim() > 0:  # such as Adafactor's statistics of rows and columns
        return loading.into(name, weight.new_zeros(size, dtype=dtype))
    return loading.tensor(name, on_host, None)


@contextmanager
def _groups_kept(optimizer: Any) -> Iterator[None]:
    """Keep the group objects, which torch's `load_state_dict` replaces, and which a wrapper may share."""
    members = [each for each in (optimizer, *inner_optimizers(optimizer)) if "param_groups" in vars(each)]
    before = [(each, each.param_groups, list(each.param_groups)) for each in members]
    yield
    for each, groups, originals in before:
        for original, loaded in zip(originals, each.param_groups, strict=True):
            original.update(loaded)
        groups[:] = originals
        each.param_groups = groups
