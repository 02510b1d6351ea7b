"""What a checkpoint holds of a model, its optimizer and the random generators, under names that no layout changes."""

from typing import Any

import torch

from devkit.core.errors import Refusal
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.loop.checkpoint.storage import Piece, TensorReader
from devkit.runtime.runtime import Runtime

WEIGHTS = "model."
OPTIMIZER = "optimizer."


class TrainingState:
    """This rank's part. The schedule and the position in the data need no entry: both follow from the step."""

    def __init__(self, rt: Runtime, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self._rt, self._model, self._optimizer = rt, model, optimizer

    def collect(self) -> tuple[dict[str, Piece], dict[str, Any]]:
        """Views of the tensors, and the plain values, which go in the manifest."""
        entries: dict[str, Any] = {}
        for name, tensor in self._model.tensors().items():
            entries[WEIGHTS + name] = tensor
            entries |= {f"{OPTIMIZER}{name}.{key}": item for key, item in self._optimizer.state.get(tensor, {}).items()}
        entries[self._generator("host")] = torch.get_rng_state()
        entries[self._generator("device")] = self._rt.backend.rng_state()
        if self._rt.scaler:
            entries["loss_scaler"] = self._rt.scaler.state_dict()
        pieces = {name: Piece.of(entry) for name, entry in entries.items() if isinstance(entry, torch.Tensor)}
        return pieces, {name: entry for name, entry in entries.items() if name not in pieces}

    def buffers(self) -> set[str]:
        """These may hold infinities on purpose, as a mask does."""
        tensors = self._model.tensors().items()
        return {WEIGHTS + name for name, tensor in tensors if not isinstance(tensor, torch.nn.Parameter)}

    def restore(self, checkpoint: Checkpoint) -> None:
        reader, values = TensorReader(checkpoint), checkpoint.manifest["values"]
        tensors = self._model.tensors()
        targets = {WEIGHTS + name: tensor for name, tensor in tensors.items()}
        self._check_weights(checkpoint, reader, targets)
        groups = {parameter: group for group in self._optimizer.param_groups for parameter in group["params"]}
        for entry in (*reader.entries, *values):
            name, _, key = entry.removeprefix(OPTIMIZER).rpartition(".")
            if not entry.startswith(OPTIMIZER) or (parameter := tensors.get(name)) not in groups:
                continue
            if entry in reader.entries:
                targets[entry] = _empty_state(key, reader.entries[entry], parameter, groups[parameter])
            self._optimizer.state[parameter][key] = targets[entry] if entry in targets else values[entry]
        reader.fill({name: Piece.of(tensor) for name, tensor in targets.items()})
        if self._rt.scaler and "loss_scaler" in values:
            self._rt.scaler.load_state_dict(values["loss_scaler"])
        saved_on = (checkpoint.manifest["backend"]["name"], checkpoint.manifest["world_size"])
        if saved_on == (self._rt.backend.name, self._rt.world_size):
            torch.set_rng_state(reader.read(self._generator("host")))
            self._rt.backend.set_rng_state(reader.read(self._generator("device")))

    def _generator(self, where: str) -> str:
        return f"rng.{self._rt.rank}.{where}"  # DCP keeps a single copy of a name that several ranks write.

    def _check_weights(self, checkpoint: Checkpoint, reader: TensorReader, targets: dict[str, torch.Tensor]) -> None:
        """The configs were equal, but an edited recipe or another transformers can build another model from one."""
        own = {name: tuple(tensor.shape) for name, tensor in targets.items()}
        built = {name: shape for shapes in self._rt.gather(own) for name, shape in shapes.items()}
        saved = {name: tuple(entry.size) for name, entry in reader.entries.items() if name.startswith(WEIGHTS)}
        for name in sorted(built.keys() | saved.keys()):
            if built.get(name) != saved.get(name):
                raise Refusal(
                    f"{checkpoint.path} does not fit this --model: {name.removeprefix(WEIGHTS)} is "
                    f"{saved.get(name, 'absent')} there and {built.get(name, 'absent')} here. Build it as before "
                    f"(with transformers {checkpoint.manifest['versions']['transformers']}), or give another --out."
                )


def _empty_state(key: str, entry: Any, parameter: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """A place for one of the optimizer's tensors, where the optimizer itself would have made it."""
    dtype = entry.properties.dtype
    if key != "step" and entry.size == parameter.shape:
        return torch.zeros_like(parameter, dtype=dtype)  # sharded as the parameter is
    on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
    return torch.zeros(entry.size, dtype=dtype, device="cpu" if on_host else parameter.device)
