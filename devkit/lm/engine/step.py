"""One rank's forward and backward passes, on whichever fast paths are switched on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from devkit.core.messages import say
from devkit.lm.amp.grad_buckets import GradientBuckets
from devkit.lm.amp.mixed_precision import MixedPrecision
from devkit.lm.engine.criterion import Criterion
from devkit.lm.engine.graph_capture import Graph
from devkit.lm.engine.network import MicroBatch, Network
from devkit.lm.moe.experts import weights_cast
from devkit.runtime.compiling import Compiler
from devkit.runtime.fp8 import precompute_fp8_scales
from devkit.runtime.runtime import Runtime


class StepRunner:
    def __init__(
        self,
        rt: Runtime,
        network: Network,
        criterion: Criterion,
        replicas: dist.ProcessGroup | None,
        precision: MixedPrecision | None,
        compiler: Compiler | None,
        *,
        writes_gradients: bool,
        has_fp8: bool,
    ) -> None:
        """`writes_gradients`: whether kernels or a graph will add to gradients that autograd has not made."""
        self.network, self.criterion, self.precision, self.compiler = network, criterion, precision, compiler
        self.graph: Graph | None = None
        self.uses_precision, self.uses_compiler = precision is not None, compiler is not None
        self._has_fp8 = has_fp8
        self._rt, self._replicas, self._writes_gradients = rt, replicas, writes_gradients
        self._weights = list(network.parameters())
        self._buckets: GradientBuckets | None = None
        self._trained: list[bool] = []
        self._switch(on=False)
        if writes_gradients:
            self._lay_out_gradients()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Switch the fast paths on for a step or a validation. Outside it, the model is plain eager PyTorch."""
        if self._has_fp8:
            precompute_fp8_scales(self.network)
        if self.precision is not None and self.uses_precision and self._has_changed_weights(self.precision):
            say("note: a weight has been replaced or given a hook, so autocast casts them from here on.")
            self.uses_precision = False
            self._drop_graph()
            self.precision.free_copies()
        experts = self.network.experts
        self._switch(on=True)
        try:
            if self.precision is not None and self.uses_precision:
                self.precision.cast_weights()
            with weights_cast(() if experts.are_gathered else experts.modules, self._rt.dtype):
                yield
        finally:
            self._switch(on=False)
            if self.precision is not None:
                self.precision.end_step()

    def _has_changed_weights(self, precision: MixedPrecision) -> bool:
        return not precision.is_intact() or (self._buckets is not None and self._buckets.has_other_hooks())

    def _switch(self, *, on: bool) -> None:
        self.network.switch_attention(on=on)
        if self.precision is not None:
            self.precision.switch.is_on = on and self.uses_precision
        if self.compiler is not None:
            self.compiler.is_on = on and self.uses_compiler

    def begin_gradients(self) -> None:
        if self._replicas is None and not self._writes_gradients:
            return
        # A recipe may freeze or thaw weights as it goes.
        if self._buckets is None or self._trained != [weight.requires_grad for weight in self._weights]:
            self._drop_graph()
            self._lay_out_gradients()
        assert self._buckets is not None
        self._buckets.begin()

    def finish_gradients(self) -> None:
        if self._buckets is not None:
            self._buckets.finish()

    def _lay_out_gradients(self) -> None:
        if self._buckets is not None:
            self._buckets.remove_hooks()
        joined = self.precision.joined_weights() if self.precision else []
        unit_of = {weight: unit for unit in joined for weight in unit}
        units: dict[nn.Parameter, list[nn.Parameter]] = {}
        summed_apart = set(self.network.experts.split_weights())
        for weight in reversed(self._weights):
            if weight.requires_grad and weight not in summed_apart:
                unit = unit_of.get(weight, [weight])
                units.setdefault(unit[0], unit)
        self._trained = [weight.requires_grad for weight in self._weights]
        self._buckets = GradientBuckets(
            self._rt.backend, list(units.values()), self._replicas, written_directly=self._writes_gradients
        )
        if self.precision is not None and self._writes_gradients:
            self.precision.write_to(self._buckets)

    def train(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Each micro-batch's summed loss, after its backward pass, without a pipeline."""
        if self.graph is not None and not self.graph.is_current(micro_batches[0]):
            self._drop_graph()
        if self.graph is not None:
            losses = [self.graph.replay(micro_batch) for micro_batch in micro_batches]
            if self._buckets is not None:
                self._buckets.start_marked_sums()
            return losses
        losses = []
        for micro_batch in micro_batches:
            # Replicas exchange gradients in the last pass only. Shards do in every pass, to stay small.
            is_last = micro_batch is micro_batches[-1]
            if isinstance(self.network, FSDPModule):
                self.network.set_requires_all_reduce(is_last)
                # The embedding and the head are held through each pass anyway, and nothing would hide their gather.
                self.network.set_reshard_after_backward(is_last, recurse=False)
            elif is_last and self._buckets is not None:
                self._buckets.expect_last_pass()
            losses.append(self.forward_backward(micro_batch))
        return losses

    def forward_backward(self, micro_batch: MicroBatch) -> torch.Tensor:
        summed = self.network(micro_batch.tokens, micro_batch, self.criterion)
        if micro_batch.index is not None:  # A graph's has none, and a timer must not be recorded.
            self._rt.note_backward()
        self.network.objective(summed).backward()
        return summed.detach()

    def record_pass(self, micro_batch: MicroBatch) -> torch.Tensor:
        """`forward_backward` for a graph, whose replays can then overlap with the replicas' sums."""
        with nullcontext() if self._buckets is None else self._buckets.marking():
            return self.forward_backward(micro_batch)

    def check_marks(self) -> None:
        if self._buckets is not None:
            self._buckets.check_marks()

    def _drop_graph(self) -> None:
        if self.graph is not None:
            self.graph = None
            say("note: the model or the batch's shape has changed since it was recorded, so --graphs ends.")
