"""A transformers model as the module that FSDP or a pipeline stage wraps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.core.seeds import derive_seed
from devkit.lm.attention.block_masks import BlockMasks
from devkit.lm.attention.interface import as_mask, switch_attention
from devkit.lm.attention.rotary import RotaryTable, document_lengths, length_dependent
from devkit.lm.moe.balance import LoadBalancing
from devkit.lm.moe.expert_parallel import ExpertLayout
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.parallel.sequence import SequenceParallel
from devkit.lm.plans.plan import Plan
from devkit.lm.private import replace_call
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """The tensors of one forward pass on one rank. Every pipeline stage gets all of it."""

    tokens: torch.Tensor  # [row, position]
    targets: torch.Tensor  # the same shape
    positions: torch.Tensor  # [1 or row, position], counted from the start of the whole sequence, or of the document
    documents: torch.Tensor | None = None  # the positions of the whole rows, where documents do not see each other
    index: int | None = None  # within the step. It seeds dropout; None leaves the generators as they are.
    weights: torch.Tensor  # of the targets' losses
    weigh: Callable[[torch.Tensor], torch.Tensor] | None = None  # from this pass's log-probabilities to more weights
    taught: torch.Tensor | None = None  # the inputs of a teacher's head, [row, position, feature], on the last stage

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "MicroBatch":
        """A copy with `change` applied to each tensor that has a row for each sequence."""
        shared = ("positions",) if self.documents is None else ()
        changed: dict[str, Any] = {name: change(each) for name, each in self.tensors().items() if name not in shared}
        return replace(self, **changed)


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks of a pipeline, and what stands in for the other layers while they run."""

    index: int
    blocks: Sequence[nn.Module]
    stand_ins: Mapping[nn.Module, Callable[..., Any]]


class Reached(Exception):
    """Leaves a model whose plan names no decoder, with the hidden states at that point of its forward pass."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


def leave_with(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    raise Reached(hidden)


def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[object]:
    return mock.patch.object(module, "forward", forward)


class Network(nn.Module):
    """Maps a micro-batch to its summed loss, or on a pipeline stage before the last, to hidden states."""

    def __init__(
        self,
        rt: Runtime,
        model: PreTrainedModel,
        plan: Plan | None,
        *,
        stages: Sequence[Stage],
        experts: ExpertLayout,
        balance: LoadBalancing | None,
        sequence: SequenceParallel,
        meshes: Meshes,
        seed: int,
    ) -> None:
        """`stages` are this rank's. Without a pipeline there is one."""
        super().__init__()
        self.model, self.plan, self.experts, self.balance = model, plan, experts, balance
        self.sequence = sequence
        self.stages = {stage.index: stage for stage in stages}
        self.blocks = blocks = [block for stage in stages for block in stage.blocks]
        self._every_block = plan.blocks_of(model) if plan else blocks
        self.is_first, self.is_last = meshes.at.pp == 0, meshes.at.pp == meshes.layout.pp - 1
        self.is_running = False  # inside a pass of devkit's own, and not a user's call of the model
        # The gradient of a summed loss. It changes in place, so that a recorded graph reads each step's.
        self.loss_weight = torch.ones((), device=rt.device)
        self._rt, self._meshes, self._seed, self._step = rt, meshes, seed, 0
        self._block_masks = BlockMasks(model, meshes.layout.tp)
        in_blocks = {module for block in blocks for module in block.modules()}
        self._rotary = [RotaryTable(module) for module in length_dependent(model) if module not in in_blocks]

    @property
    def width(self) -> int:
        """The width of the hidden states that pass between pipeline stages."""
        return self.model.config.get_text_config(decoder=True).hidden_size

    def switch_attention(self, *, on: bool) -> None:
        """Give a user's own calls the model's own attention, unless the ranks share its heads or positions."""
        switch_attention(self.model, on=on or self._meshes.layout.tp * self._meshes.layout.cp > 1)

    def begin_step(self, step: int, loss_weight: torch.Tensor) -> None:
        self._step = step
        self.loss_weight.copy_(loss_weight)
        if self.balance is not None:
            self.balance.begin_step(self.sequence.is_on)

    def seed_dropout(self, micro_batch: MicroBatch, stage: int | None = None) -> None:
        """Seed by step and micro-batch, so that dropout has no history, and tensor-parallel ranks agree on it."""
        if micro_batch.index is not None:
            at = self._meshes.at
            place = (at.pp if stage is None else stage, at.dp, at.cp)
            self._rt.backend.seed(derive_seed(self._seed, *place, self._step, micro_batch.index))

    @contextmanager
    def without_dropout(self, *, training: bool = False) -> Iterator[None]:
        """Run the layers as in inference. In `training` the routers still record, so that their load is balanced."""
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        if training:
            for module in (self, *(self.balance.modules() if self.balance else ())):
                module.training = True
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode

    def objective(self, summed: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate. If it is not finite neither are its gradients, so every rank learns of it."""
        return summed * (summed.detach() * 0 + self.loss_weight)

    def forward(
        self, inputs: torch.Tensor, micro_batch: MicroBatch, criterion: Callable[..., Any], stage: int | None = None
    ) -> Any:
        """`criterion(self, micro_batch)` on the last stage. `inputs` are the tokens, or an earlier stage's output.

        Without a `stage`, as in the start-up checks, all this rank's blocks run one after the other.
        """
        own = Stage(self._meshes.at.pp, self.blocks, {}) if stage is None else self.stages[stage]
        earlier = self._every_block[: self._every_block.index(own.blocks[0])] if own.blocks else []
        stand_ins = {**own.stand_ins, **dict.fromkeys(earlier, lambda *args, **kwargs: inputs)}
        is_last = self._every_block[-1:] == own.blocks[-1:]
        self.is_running = True
        try:
            self.seed_dropout(micro_batch, stage)
            with self._rt.autocast(), ExitStack() as replaced:
                for module, stand_in in stand_ins.items():
                    replaced.callback(replace_call(module, stand_in))
                self._rotate_by_document(micro_batch, replaced)
                if is_last:
                    output = criterion(self, micro_batch)
                else:
                    output = self.hidden_states(micro_batch).to(self._rt.dtype).contiguous()
            if self.balance is None or not self.training:
                return output
            return self.balance.attach(output, micro_batch.targets, None if is_last else self.loss_weight, stand_ins)
        finally:
            self.is_running = False

    def call_model(self, micro_batch: MicroBatch, **options: Any) -> Any:
        return self._call(self.model, micro_batch, **options)

    def hidden_states(self, micro_batch: MicroBatch, *, from_decoder: bool = True) -> torch.Tensor:
        """The input of the head, or of the next stage. `from_decoder` allows calling the plan's decoder alone."""
        if from_decoder and self.plan and self.plan.decoder is not None:
            return self._call(self.model.get_submodule(self.plan.decoder), micro_batch).last_hidden_state
        try:
            with forward_replaced(self.model.get_output_embeddings(), leave_with):
                self.call_model(micro_batch)
        except Reached as reached:
            return reached.hidden
        raise RuntimeError("The model did not call its head.")

    def _call(self, module: nn.Module, micro_batch: MicroBatch, **options: Any) -> Any:
        if self.plan is not None:
            options["position_ids"] = micro_batch.positions
        if micro_batch.documents is not None:
            options["attention_mask"] = as_mask(micro_batch.documents)
        if masks := self._block_masks.of(micro_batch.tokens, micro_batch.documents):
            options["devkit_block_masks"] = masks
        return module(input_ids=micro_batch.tokens, use_cache=False, **options)

    def _rotate_by_document(self, micro_batch: MicroBatch, replaced: ExitStack) -> None:
        if self._rotary:
            lengths = document_lengths(micro_batch.tokens, micro_batch.targets, micro_batch.documents, self._meshes.cp)
            own = lengths.chunk(self._meshes.layout.cp, 1)[self._meshes.at.cp]
            for table in self._rotary:
                replaced.enter_context(forward_replaced(table.module, partial(table.look_up, own, lengths.size(1))))
