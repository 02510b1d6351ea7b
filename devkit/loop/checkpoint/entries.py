"""Sorts the things in a loop's `state` by how they are stored, and checks that they hold all that is trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from devkit.core.errors import Refusal
from devkit.core.optimizers import inner_optimizers, is_optimizer, parameters_of
from devkit.core.shards import local
from devkit.loop.private import has_optimizer_hooks, has_scheduler
from devkit.runtime.prepare import unwrap
from devkit.runtime.runtime import Runtime

MAIN_MODEL = "model"
RESERVED = ("rng", "rank", "loss_scaler", "spikes")


@runtime_checkable
class NamedTensors(Protocol):
    """A model of which a rank may hold only some weights, such as `devkit.prepare_model` returns."""

    def tensors(self) -> dict[str, torch.Tensor]: ...


@dataclass(frozen=True)
class Stateful:
    """An entry that is neither a model nor an optimizer, as its two calls."""

    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], object]


class StateEntries:
    """The entries of a loop's `state`, by name: its models, its optimizers and the others."""

    def __init__(self, rt: Runtime, state: Mapping[str, object]) -> None:
        self.models: dict[str, nn.Module | NamedTensors] = {}
        self.optimizers: dict[str, Any] = {}
        self.others: dict[str, Stateful] = {}
        self._rt, self._given = rt, dict(state)
        for name, part in state.items():
            if not isinstance(name, str) or not name or "." in name or name in RESERVED:
                raise Refusal(
                    f"state cannot have the key {name!r}. Use a name without dots, other than {', '.join(RESERVED)}."
                )
            self._add(name, part)

    def holds(self, part: object) -> bool:
        return any(part is each for each in self._given.values())

    def tensors_of(self, name: str) -> dict[str, Any]:
        model = self.models[name]
        return model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else model.tensors()

    def weight_names(self) -> dict[int, str]:
        """Each weight's name, by its `id`. A tied weight goes by its first name."""
        names: dict[int, str] = {}
        for name in self.models:
            for key, tensor in self.tensors_of(name).items():
                if isinstance(tensor, torch.Tensor):
                    names.setdefault(id(tensor), key if name == MAIN_MODEL else f"{name}:{key}")
        return names

    def check_trained_weights(self) -> None:
        names, kept_equal = self.weight_names(), self.kept_equal()
        for name, optimizer in self.optimizers.items():
            for weight in parameters_of(optimizer):
                if id(weight) not in names:
                    raise Refusal(
                        f"{name} holds a weight of shape {tuple(weight.shape)} that no checkpoint would, so its "
                        "training would be lost. Add layers to a model before it is prepared (with "
                        "devkit.prepare_model, in its transform=), build the optimizer from the prepared model, and "
                        "put every model in the loop's state."
                    )
                if weight.requires_grad and self._rt.world_size > 1 and id(weight) not in kept_equal:
                    raise Refusal(
                        f"{name} trains {names[id(weight)]}, whose copies on the ranks would drift apart. Pass its "
                        "model through rt.prepare once it has all its layers, and build the optimizer afterwards."
                    )

    def check_schedulers(self) -> None:
        scheduled = [name for name, optimizer in self.optimizers.items() if has_scheduler(optimizer)]
        if scheduled and not any(_holds_scheduler(other.state_dict()) for other in self.others.values()):
            raise Refusal(
                f"{scheduled[0]} has a learning-rate scheduler that is not in the loop's state, so a resume would "
                "start its schedule again. Put the scheduler in state."
            )

    def kept_equal(self) -> set[int]:
        """The `id` of each weight whose copies on the ranks stay equal."""
        wrapped = [each for each in self._given.values() if isinstance(each, DistributedDataParallel)]
        kept = {id(weight) for weight in self._rt.replicas.weights()}
        kept |= {id(weight) for model in wrapped if model not in self._rt.replicas for weight in model.parameters()}
        for name, model in self.models.items():
            tensors = [tensor for tensor in self.tensors_of(name).values() if isinstance(tensor, torch.Tensor)]
            kept |= {id(each) for each in tensors if local(each) is not each or not isinstance(model, nn.Module)}
        return kept

    def renormalised(self) -> set[int]:
        """The `id` of each embedding with `max_norm`, in which a rank changes the rows that it alone looks up."""
        modules = [each for model in self.models.values() if isinstance(model, nn.Module) for each in model.modules()]
        tables = [each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        return {id(table.weight) for table in tables if table.max_norm}

    def _add(self, name: str, part: object) -> None:
        if isinstance(part, nn.Module):
            self.models[name] = unwrap(part)
        elif isinstance(part, NamedTensors):
            self.models[name] = part
        elif isinstance(part, list | tuple) and part:
            for index, each in enumerate(part):
                self._add(f"{name}-{index + 1}" if index else name, each)
        elif is_optimizer(part):
            self._add_optimizer(name, part)
        elif hasattr(part, "state_dict") and hasattr(part, "load_state_dict"):
            self.others[name] = Stateful(part.state_dict, part.load_state_dict)
        elif isinstance(part, dict):
            self.others[name] = Stateful(part.copy, part.update)
        elif isinstance(part, torch.Generator):
            self.others[name] = Stateful(part.get_state, part.set_state)
        else:
            raise Refusal(
                f"state[{name!r}] is a {type(part).__name__}, which cannot be restored. Give something with "
                "state_dict() and load_state_dict(), or a dict that you change in place."
            )

    def _add_optimizer(self, name: str, optimizer: Any) -> None:
        inner = inner_optimizers(optimizer)
        method = getattr(type(optimizer), "state_dict", None)
        if method is not None and hasattr(optimizer, "load_state_dict"):
            self.optimizers[name] = optimizer
            if method is not torch.optim.Optimizer.state_dict:
                return
            # It inherited a state_dict that knows nothing of the optimizers inside it.
            inner = [each for each in inner if each.state is not getattr(optimizer, "state", None)]
            if not has_optimizer_hooks(optimizer):
                del self.optimizers[name]
                inner = inner_optimizers(optimizer)
        if not inner and name not in self.optimizers:
            raise Refusal(
                f"{type(optimizer).__name__} would lose its state at a resume. Give it state_dict and load_state_dict."
            )
        self.optimizers |= {f"{name}-inner-{index}": each for index, each in enumerate(inner, 1)}


def _holds_scheduler(state: object) -> bool:
    if isinstance(state, Mapping):
        return "last_epoch" in state or _holds_scheduler(list(state.values()))
    return isinstance(state, list | tuple) and any(map(_holds_scheduler, state))
