"""A made-up micro-batch on the user's own device, to compare a fast path with the plain one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from devkit.core.shards import local
from devkit.data.formats.conversation import IGNORE
from devkit.lm.engine.graph_capture import Graph
from devkit.lm.engine.model import make_micro_batch
from devkit.lm.engine.network import MicroBatch, forward_replaced
from devkit.lm.engine.step import StepRunner
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.verify.compare import PassResult
from devkit.runtime.data_parallel import release_gathered_weights
from devkit.runtime.runtime import Runtime

_LOSS_WEIGHT = 2.0**-4  # In fp16 neither a row's summed gradients overflow, nor do most of a token's vanish.


class TrialPass:
    """A pass on made-up tokens, or for a later pipeline stage hidden states. All ranks call the methods together."""

    def __init__(
        self, rt: Runtime, runner: StepRunner, meshes: Meshes, shape: tuple[int, int], vocabulary: int, packed: bool
    ) -> None:
        self._rt, self._runner, self._network = rt, runner, runner.network
        self._meshes, self.shape, self._vocabulary, self._packed = meshes, shape, vocabulary, packed
        self._generator = torch.Generator().manual_seed(0)
        self._micro_batch = self._made_up_micro_batch(0)
        self._received = None if self._network.is_first else self._made_up_hidden_states()
        self._grad_output = None if self._network.is_last else self._made_up_hidden_states()
        self.loss_weight, self.drew_random_numbers = _LOSS_WEIGHT, False

    def _made_up_micro_batch(self, index: int) -> MicroBatch:
        tokens, targets = (torch.randint(self._vocabulary, self.shape, generator=self._generator) for _ in range(2))
        targets[:, 3::7] = IGNORE
        device, documents = self._rt.device, None
        if self._packed:  # About three to a row, of another length in each.
            length = self.shape[1] * self._meshes.layout.cp
            lengths = length // 3 + 1 + index + torch.arange(self.shape[0]).unsqueeze(1) % 5
            documents = (torch.arange(length) % lengths).to(device)
        micro_batch = make_micro_batch(self._meshes, tokens.to(device), targets.to(device), documents, index)
        if (teacher := self._runner.criterion.teacher) is None:
            return micro_batch
        return replace(micro_batch, taught=self._made_up_hidden_states(teacher.width))

    def _made_up_hidden_states(self, width: int | None = None) -> torch.Tensor:
        hidden = torch.randn(*self.shape, width or self._network.width, generator=self._generator)
        return hidden.to(self._rt.device, self._rt.dtype)

    def read(self, *, rows: int | None = None, dropout: bool = True, recompute: bool = False) -> PassResult:
        """The result of one micro-batch, run `rows` at a time. `recompute` checkpoints each block's activations."""
        rows, outputs, returned = rows or self.shape[0], [], []
        with self._step(self.loss_weight, dropout=dropout), ExitStack() as replaced:
            for block in self._network.blocks if recompute else ():
                replaced.enter_context(forward_replaced(block, partial(checkpoint, block.forward, use_reentrant=False)))
            for start in range(0, self.shape[0], rows):
                output, for_received = self._pass(slice(start, start + rows) if rows < self.shape[0] else None)
                outputs.append(output)
                returned.append(for_received)
            gradients = self._gradients()
        if self._received is not None:
            gradients["a stage's input"] = torch.cat(returned).float()
        return PassResult(
            torch.stack(outputs).sum() if self._network.is_last else torch.cat(outputs).float(), gradients
        )

    def _pass(self, rows: slice | None) -> tuple[torch.Tensor, torch.Tensor]:
        def part(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if rows is None else tensor[rows]

        network, micro_batch = self._network, self._micro_batch.map_rows(part)
        inputs = micro_batch.tokens if self._received is None else part(self._received).clone().requires_grad_()
        network.seed_dropout(micro_batch)
        seeded = self._rt.backend.rng_state()
        output = network(inputs, micro_batch, self._runner.criterion)
        self.drew_random_numbers |= not torch.equal(seeded, self._rt.backend.rng_state())
        if self._grad_output is None:
            network.objective(output).backward()
        else:
            output.backward(part(self._grad_output) * self.loss_weight)
        return output.detach(), inputs if inputs.grad is None else inputs.grad

    def record(self) -> tuple[Graph, PassResult, PassResult]:
        """A graph, its replay and the same pass unrecorded: both on other tokens, seed and weight than it recorded."""
        unrecorded = self.read().copy()  # First: a graph keeps its memory, and two passes' worth may not fit.
        with self._step(self.loss_weight * 4, dropout=True):
            graph = Graph(self._rt.backend, self._network, self._runner.record_pass, self._made_up_micro_batch(1))
        with self._step(self.loss_weight, dropout=True):
            loss = graph.replay(self._micro_batch)
            self._runner.check_marks()
            replayed = PassResult(loss, self._gradients())
        return graph, replayed, unrecorded

    @contextmanager
    def _step(self, loss_weight: float, *, dropout: bool) -> Iterator[None]:
        """A step that leaves no trace in the gradients, or in buffers such as running means."""
        network = self._network
        buffers = [(buffer, buffer.clone()) for buffer in network.buffers()]
        network.model.train(dropout)
        try:
            with self._runner.running(), network.sequence.switched(network.sequence.is_used):
                network.begin_step(0, torch.full_like(network.loss_weight, loss_weight))
                self._runner.begin_gradients()
                yield
        except Exception:
            if hasattr(network, "reset_iter_state"):  # FSDP's, in newer versions of torch
                network.reset_iter_state()  # type: ignore[operator]
            raise
        finally:
            release_gathered_weights(network)
            network.zero_grad()
            network.model.train()
            with torch.no_grad():
                for buffer, kept in buffers:
                    buffer.copy_(kept)

    def _gradients(self) -> dict[str, torch.Tensor]:
        weights = self._network.model.named_parameters()
        return {name: local(weight.grad) for name, weight in weights if weight.grad is not None}
