"""--graphs: one micro-batch's forward and backward pass, recorded once and replayed without Python."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import torch

from backends.base import Backend
from devkit.config.layout import Layout
from devkit.config.options import PrepareOptions
from devkit.lm.engine.network import MicroBatch, Network
from devkit.lm.private import gradient_hook_count, module_hook_count

# What Python and the launches cost the host for one block, forward and backward: a generous round figure.
_HOST_SECONDS_A_BLOCK = 1e-3
_SHARE_OF_PEAK, _UNKNOWN_PEAK_TFLOPS = 0.5, 100.0
RESTORES_RANDOM_STATE = (
    "--activation-checkpointing restores the random state in mid-pass, unless selective and compiled"
)


def graph_obstacle(backend: Backend, settings: PrepareOptions, layout: Layout, network: Network) -> str | None:
    """Why this run's micro-batch cannot be recorded, if it cannot."""
    if obstacle := backend.graph_obstacle():
        return obstacle
    if layout.shards * layout.tp * layout.cp * layout.pp > 1:
        return "with FSDP, --tp, --cp or --pp, ranks talk to each other in the middle of a pass"
    if settings.activation_checkpointing and not (
        settings.activation_checkpointing == "selective" and settings.compile
    ):
        return RESTORES_RANDOM_STATE
    if network.balance is not None:
        return "no graph is recorded for an MoE, where the host may have to learn how many tokens the experts get"
    if network.plan is None:
        return "an architecture without a plan may decide on the host what each pass does"
    return None


def launches_dominate(backend: Backend, precision: str, flops: float, blocks: int) -> bool:
    """Whether the device would finish a micro-batch of so many FLOPs before the host has launched it."""
    speed = (backend.peak_tflops(precision) or _UNKNOWN_PEAK_TFLOPS) * 1e12 * _SHARE_OF_PEAK
    return flops / speed < blocks * _HOST_SECONDS_A_BLOCK


class Graph:
    def __init__(
        self, backend: Backend, network: Network, run: Callable[[MicroBatch], torch.Tensor], example: MicroBatch
    ) -> None:
        """`run` adds to gradients that must already exist. Recording runs it, so clear them afterwards."""
        self._network = network
        self._static = static = replace(example.map_rows(torch.clone), index=None)
        self._replay = backend.capture(lambda: run(static))
        self._recorded = self._circumstances()

    def is_current(self, micro_batch: MicroBatch) -> bool:
        """Whether a replay is still right: no hook was added, no weight moved or frozen, and the shape is the same."""
        is_alike = micro_batch.tokens.shape == self._static.tokens.shape and micro_batch.weigh is None
        is_alike = is_alike and micro_batch.tensors().keys() == self._static.tensors().keys()
        return is_alike and self._circumstances() == self._recorded

    def replay(self, micro_batch: MicroBatch) -> torch.Tensor:
        for name, static in self._static.tensors().items():
            static.copy_(getattr(micro_batch, name))
        self._network.seed_dropout(micro_batch)
        return self._replay().clone()

    def _circumstances(self) -> list[Hashable]:
        modules = [
            (each, each.training, module_hook_count(each), getattr(each, "p", None)) for each in self._network.modules()
        ]
        tensors = (*self._network.parameters(), *self._network.buffers())
        return [*modules, *((each.data_ptr(), each.requires_grad, gradient_hook_count(each)) for each in tensors)]
