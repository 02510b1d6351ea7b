"""Runs a made-up micro-batch on the user's own device, to compare a fast path with the plain one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from devkit.core.shards import local
from devkit.data.formats.conversation import IGNORE
from devkit.lm.engine.graph_capture import Graph
from devkit.lm.engine.model import make_micro_batch
from devkit.lm.engine.network import MicroBatch
from devkit.lm.engine.step import Passes
from devkit.lm.parallel.meshes import Meshes
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime

_LOSS_WEIGHT = 2.0**-4  # In fp16 neither a row's summed gradients overflow, nor do most of a token's vanish.


@dataclass(frozen=True)
class Tolerance:
    """Relative. Wide enough for a deep model's rounding: a wrong kernel is off by far more."""

    output: float
    norm: float  # of all the gradients together
    gradient: float  # of any one weight
    floor: float = 0.1  # A gradient smaller than this share of a typical one is judged as if it were that large.


TOLERANCES = {
    "fp32": Tolerance(1e-4, 1e-3, 2e-2),
    "fp16": Tolerance(5e-3, 2e-2, 0.1),
    "bf16": Tolerance(1e-2, 5e-2, 0.3),
    "fp8": Tolerance(5e-2, 0.2, 0.8),
}
# A trained model has a few huge activations, through which rounding alone moves some gradients by half their size.
# In a mixture, rounding sends some tokens to other experts.
WIDE_TOLERANCE = Tolerance(5e-2, 0.2, 0.8, floor=1.0)


@dataclass(frozen=True)
class Reading:
    output: torch.Tensor  # the summed loss, or what a stage passes on
    gradients: dict[str, torch.Tensor]  # this rank's parts


class Trial:
    """Each pipeline stage is tried alone, on made-up hidden states. All ranks call the methods together."""

    def __init__(
        self,
        rt: Runtime,
        passes: Passes,
        meshes: Meshes,
        shape: tuple[int, int],
        vocabulary: int,
        *,
        has_documents: bool,
    ) -> None:
        self._rt, self._passes, self._network = rt, passes, passes.network
        self._meshes, self._shape, self._vocabulary, self._has_documents = meshes, shape, vocabulary, has_documents
        self._generator = torch.Generator().manual_seed(0)
        self._micro_batch = self._made_up_micro_batch(0)
        self._received = None if self._network.is_first else self._made_up_hidden_states()
        self._errors = None if self._network.is_last else self._made_up_hidden_states() * _LOSS_WEIGHT
        self.drew_random_numbers = False

    def _made_up_micro_batch(self, index: int) -> MicroBatch:
        tokens, targets = (torch.randint(self._vocabulary, self._shape, generator=self._generator) for _ in range(2))
        targets[:, 3::7] = IGNORE
        device, documents = self._rt.device, None
        if self._has_documents:  # About three to a row, of another length in each.
            length = self._shape[1] * self._meshes.layout.cp
            lengths = length // 3 + 1 + index + torch.arange(self._shape[0]).unsqueeze(1) % 5
            documents = (torch.arange(length) % lengths).to(device)
        return make_micro_batch(self._meshes, tokens.to(device), targets.to(device), documents, index)

    def _made_up_hidden_states(self) -> torch.Tensor:
        hidden = torch.randn(*self._shape, self._network.width, generator=self._generator)
        return hidden.to(self._rt.device, self._rt.dtype)

    def read(self, *, rows: int | None = None, dropout: bool = True) -> Reading:
        """One micro-batch, `rows` at a time."""
        rows, outputs, returned = rows or self._shape[0], [], []
        with self._step(_LOSS_WEIGHT, dropout=dropout):
            for start in range(0, self._shape[0], rows):
                output, for_received = self._pass(slice(start, start + rows) if rows < self._shape[0] else None)
                outputs.append(output)
                returned.append(for_received)
            gradients = self._gradients()
        if self._received is not None:
            gradients["a stage's input"] = torch.cat(returned).float()
        return Reading(torch.stack(outputs).sum() if self._network.is_last else torch.cat(outputs).float(), gradients)

    def _pass(self, rows: slice | None) -> tuple[torch.Tensor, torch.Tensor]:
        def part(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if rows is None else tensor[rows]

        network, micro_batch = self._network, self._micro_batch.map_rows(part)
        inputs = micro_batch.tokens if self._received is None else part(self._received).clone().requires_grad_()
        network.seed_dropout(micro_batch)
        seeded = self._rt.backend.rng_state()
        output = network(inputs, micro_batch)
        self.drew_random_numbers |= not torch.equal(seeded, self._rt.backend.rng_state())
        if self._errors is None:
            network.objective(output).backward()
        else:
            output.backward(part(self._errors))
        return output.detach(), inputs if inputs.grad is None else inputs.grad

    def record(self) -> tuple[Graph, Reading, Reading]:
        """A graph, its replay and the same pass unrecorded: both on other tokens, seed and weight than it recorded."""
        unrecorded = self.read()  # First: a graph keeps its memory, and two passes' worth may not fit.
        with self._step(_LOSS_WEIGHT * 4, dropout=True):
            graph = Graph(self._rt.backend, self._network, self._passes.forward_backward, self._made_up_micro_batch(1))
        with self._step(_LOSS_WEIGHT, dropout=True):
            replayed = Reading(graph.replay(self._micro_batch), self._gradients())
        return graph, replayed, unrecorded

    @contextmanager
    def _step(self, loss_weight: float, *, dropout: bool) -> Iterator[None]:
        """Leaves no trace in the gradients, or in buffers such as running means."""
        network = self._network
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        network.begin_step(0, torch.full_like(network.loss_weight, loss_weight))
        network.model.train(dropout)
        try:
            with self._passes.running():
                self._passes.begin_gradients()
                yield
        except Exception:
            if hasattr(network, "reset_iter_state"):  # FSDP's, in newer versions of torch
                network.reset_iter_state()  # type: ignore[operator]
            raise
        finally:
            release_gathered_weights(network)
            self._passes.clear_gradients()
            network.model.train()
            with torch.no_grad():
                for buffer, kept in buffers:
                    buffer.copy_(kept)

    def _gradients(self) -> dict[str, torch.Tensor]:
        weights = self._network.model.named_parameters()
        return {name: local(weight.grad).clone() for name, weight in weights if weight.grad is not None}


def disagreement(found: Reading, plain: Reading, tolerance: Tolerance) -> str | None:
    """How a fast path's reading differs from the plain one by more than rounding, if it does."""
    names = list(plain.gradients)
    ours = [found.gradients.get(name, plain.gradients[name].new_zeros(())) for name in names]
    norms, found_norms, errors = (
        [_norm(tensor) for tensor in tensors]
        for tensors in (
            plain.gradients.values(),
            ours,
            (gradient - plain.gradients[name] for name, gradient in zip(names, ours, strict=True)),
        )
    )
    total, size = math.hypot(*norms), _norm(plain.output)
    if not (0 < total < math.inf and 0 < size < math.inf):
        return None  # The model itself is at fault, and training will say so.
    is_loss = plain.output.dim() == 0
    output_gap = _norm(found.output - plain.output) / size
    gaps = [
        ("the loss", output_gap, tolerance.output) if is_loss else ("a stage's output", output_gap, tolerance.gradient)
    ]
    # Some gradients, such as a key's bias, are zero but for rounding.
    floor = tolerance.floor * total / math.sqrt(len(names))
    for name, norm, error in zip(names, norms, errors, strict=True):
        gaps.append((f"the gradient of {name}", error / max(norm, floor), tolerance.gradient))
    gaps.append(("the gradient norm", abs(math.hypot(*found_norms) / total - 1), tolerance.norm))
    for what, gap, most in gaps:
        if not gap <= most:
            return f"{what} is off by {gap:.2g} of the plain path's, where rounding explains {most:g}"
    return None


def _norm(tensor: torch.Tensor) -> float:
    return tensor.square().sum().sqrt().item()
