"""An estimate of the peak of a rank's allocator in a step: the largest of the moments at which memory is highest."""

import math
from dataclasses import dataclass, replace

from devkit.config.layout import Layout
from devkit.config.settings import BatchShape, Settings
from devkit.lm.parallel.pipeline_schedule import PipelineSchedule, choose_schedule
from devkit.models.config import facts
from devkit.run.memory.model_profile import ModelProfile
from devkit.run.memory.state import FP32, Weights

_WORKSPACES = 2**27  # that an accelerator's matrix multiplies take from the allocator, for each thread and stream
_POOL_SLACK = 0.1  # of a graph's tensors, in the gaps between them
_MUON_ROUND = 2**25  # the values that a rank orthogonalises at once, and then one matrix more


@dataclass(frozen=True)
class Memory:
    state: float  # weights, gradients and the optimizer's moments
    peak: float


def estimate_memory(model: ModelProfile, settings: Settings, layout: Layout) -> Memory:
    """The memory of the rank that needs most. A pipeline's first stage has most activations, and its last the head."""
    schedule = choose_schedule(settings, model.config, layout.dp) if layout.pp > 1 else None
    stages = [_StageMemory(model, settings, layout, schedule, index) for index in range(layout.pp)]
    return max((Memory(each.stage.sharded.state_bytes, each.peak()) for each in stages), key=lambda each: each.peak)


class _StageMemory:
    """The bytes of one rank of a pipeline stage."""

    def __init__(
        self, model: ModelProfile, settings: Settings, layout: Layout, schedule: PipelineSchedule | None, index: int
    ) -> None:
        self._blocks_in_flight = blocks = model.state.blocks
        self._stages_a_rank = 1
        if schedule is not None:
            blocks, self._blocks_in_flight = len(schedule.blocks_of(index)), schedule.blocks_in_flight(index)
            self._stages_a_rank = schedule.stages_a_rank
        self.stage, self._index = model.state.stage(layout, index, blocks), index
        self._model, self._settings, self._layout = model, settings, layout
        shape = BatchShape.of(settings)
        self._rows, self._tokens = shape.micro_batch_size, shape.micro_batch_size * shape.seq_len // layout.cp
        self._micro_batches = shape.batch_size // layout.dp // shape.micro_batch_size
        self._is_first, self._is_last = index == 0, index == layout.pp - 1
        self._head = model.state.head * (1 / layout.tp)
        # Mixed precision adds to gradients that stay allocated. Otherwise autograd makes each one, and then adds it.
        self._adds_in_place = layout.shards == 1 and model.casts_weights(layout.shards)

    def peak(self) -> float:
        peak = max(self.moments())
        if self._settings.graphs:  # A graph keeps its pool whole, and a validation's loss comes on top.
            peak += _POOL_SLACK * (peak - self._held_and_gradients()[0]) + self._loss(0)
        return max(peak, self._start_up_check()) + _WORKSPACES * (self._model.backend.device_type != "cpu")

    def _start_up_check(self) -> float:
        """The plain path on one row, in checkpointed blocks. Under LoRA its loss or attention can outgrow a step."""
        held, gradients = self._held_and_gradients()
        held += self._teacher()[0] - FP32 * self.stage.sharded.moments + gradients * (self._rows > 1)
        plain = replace(self._settings, compile=False, activation_checkpointing=True)
        row = self._model.without_kernel().activations(plain, self._layout.shards)
        in_loss = self._loss(row.residual, is_plain_row=True) * self._is_last
        return held + self.stage.blocks * row.residual + max(in_loss, row.working + self._unpacked())

    def moments(self) -> list[float]:
        """The bytes in the loss, in the last and the first block's backward pass, at its end, in the update, and in
        any teacher's pass."""
        model, stage, layout = self._model, self.stage, self._layout
        activations = model.activations(self._settings, layout.shards)
        saved, residual = self._rows * activations.saved, self._rows * activations.residual
        held, gradients = self._held_and_gradients()
        of_teacher, in_teachers_pass = self._teacher()
        held += of_teacher
        pass_blocks = stage.blocks / self._stages_a_rank
        if layout.pp > 1:  # each pass's output, and what has arrived for the next passes from either side
            held += residual * (self._blocks_in_flight / pass_blocks + 2)
        others = (self._blocks_in_flight - pass_blocks) * saved
        before_backward = held + self._blocks_in_flight * saved + gradients * (self._micro_batches > 1)
        in_block = self._rows * activations.working + self._block_weights() + self._unpacked()
        return [
            before_backward + self._loss(residual) * self._is_last,
            before_backward + in_block + self._head_gradient(),
            held + gradients + others + saved + in_block + self._head_gradient(),
            held + gradients + others + self._end_of_backward() + residual,
            held + gradients + self._optimizer(),
            held + in_teachers_pass,
        ]

    def _held_and_gradients(self) -> tuple[float, float]:
        """What is held throughout, and the gradients that each step makes anew."""
        model, stage, layout = self._model, self.stage, self._layout
        held, gradients = stage.sharded.state_bytes - FP32 * stage.sharded.trained, 0.0
        experts = stage.experts * stage.blocks
        for weights, shards in ((stage.dense, layout.shards), (experts, stage.expert_ranks.shards)):
            if shards > 1 and layout.pp > 1:  # A stage stays gathered, and sums its gradients after the last pass.
                held, shards = held + weights.nbytes_as(model.gathered_bytes), 1
            gradients += FP32 * weights.trained / shards
        if stage.expert_ranks.shards == 1:
            held += self._cast(experts)
        if layout.shards > 1:
            held += model.gathers_fp8(self._settings) * stage.blocks * stage.block.count / layout.shards  # cast once
            return held + model.gathered_bytes * stage.outside.count * (layout.pp == 1), gradients
        if self._adds_in_place or layout.replicas > 1:  # The buckets stay allocated.
            held, gradients = held + FP32 * stage.dense.trained, gradients - FP32 * stage.dense.trained
        unsplit_experts = model.state.experts * (not stage.experts.count)
        # An FP8 weight's copies, by rows and by columns, are as large as a 16-bit one.
        held += stage.blocks * self._cast(stage.block) + self._cast(self._head) * self._is_last
        if self._adds_in_place and model.compute_bytes == FP32:  # Layers with one input are joined in a copy.
            held += stage.blocks * FP32 * (stage.block.trained - unsplit_experts.trained) * 2 / 3
        return held, gradients

    def _teacher(self) -> tuple[float, float]:
        """What a teacher holds through a step, and what its forward pass adds: one block's activations and weights."""
        teacher, layout, low = self._model.state.teacher, self._layout, self._model.compute_bytes
        if teacher is None:
            return 0, 0
        stage = teacher.stage(layout, self._index)
        held = stage.sharded.nbytes
        if self._is_last:  # its hidden states for the whole step, and a copy of a head that is sharded or cast
            is_copied = layout.shards > 1 or teacher.head.nbytes > low * teacher.head.count
            held += low * (
                self._tokens * self._micro_batches * teacher.width + is_copied * teacher.head.count / layout.tp
            )
        # A token's outputs in a block are about as many as the weights that it meets there, over the width.
        routed = facts.experts_per_token(teacher.config) / max(teacher.expert_count, 1)
        outputs = (teacher.block + teacher.experts * routed).count / teacher.width / layout.tp
        gathered = stage.outside + (stage.block + stage.experts) * (2 if layout.pp == 1 else stage.blocks)
        return held, low * self._tokens * outputs + gathered.nbytes_as(self._model.gathered_bytes) * (layout.shards > 1)

    def _cast(self, weights: Weights) -> float:
        """The copy of fp32 weights in a 16-bit compute format. Frozen weights may be stored in it already."""
        return weights.nbytes - weights.nbytes_as(2) if self._model.compute_bytes < FP32 else 0

    def _head_gradient(self) -> float:
        """FSDP holds the head's whole gradient until the backward pass ends."""
        return self._model.gathered_bytes * self._head.trained * self._is_last * (self._layout.shards > 1)

    def _sharded_block(self) -> Weights:
        """The part of a block that FSDP gathers."""
        return self.stage.block * (self._layout.shards > 1) + self.stage.experts * (self.stage.expert_ranks.shards > 1)

    def _block_weights(self) -> float:
        """The gathered weights and the new gradients of the block whose backward pass is under way."""
        model, stage, layout = self._model, self.stage, self._layout
        sharded = self._sharded_block()
        if sharded.count and layout.pp == 1:  # FSDP gathers the next block early, and copies gradients to sum them.
            made = 2 * sharded.nbytes_as(model.gathered_bytes) + (model.gathered_bytes + FP32) * sharded.trained
            return made + FP32 * stage.experts.trained * (stage.expert_ranks.shards == 1)
        if self._adds_in_place and self._settings.fp8 == "off":
            return (FP32 + model.compute_bytes / 2) * (stage.experts.trained or model.state.experts.trained)
        return (FP32 if layout.shards == 1 else model.gathered_bytes) * (stage.block + stage.experts).trained

    def _unpacked(self) -> float:
        """The largest NF4 matrix in the compute format, while it is multiplied."""
        ranks = self.stage.expert_ranks.ep_size if self.stage.experts.count else self._layout.tp
        return self._model.compute_bytes * self._model.state.largest_packed / ranks

    def _end_of_backward(self) -> float:
        """The embedding's gradient, which is made whole, and FSDP's copy of the gradients outside the blocks."""
        model, stage, layout = self._model, self.stage, self._layout
        made = 0.0 if self._adds_in_place else FP32 * self._head.trained * self._is_first
        if layout.shards > 1:
            summed = FP32 * (stage.outside + stage.block).trained  # Their gathered weights have made room for the rest.
            return max(made + self._head_gradient() + model.gathered_bytes * self._head.trained, summed)
        if layout.pp > 1 and model.state.is_tied:  # the other stage's gradient of the tied weight
            return FP32 * self._head.trained
        return made

    def _loss(self, residual: float, *, is_plain_row: bool = False) -> float:
        """The final norm, the logits of a chunk, and the gradients that the loss makes in its forward pass."""
        model, backend, low = self._model, self._model.backend, self._model.compute_bytes
        vocabulary = model.vocabulary / (self._layout.tp if self._settings.loss_parallel else 1)
        tokens = self._tokens / self._rows if is_plain_row else self._tokens
        held = 2 * residual + tokens * model.width * (FP32 + low)
        if not self._adds_in_place:
            held += FP32 * self._head.trained
        if self._layout.shards > 1 and self._layout.pp == 1:  # FSDP has yet to free the last block's gather buffer.
            held += self._sharded_block().nbytes_as(model.gathered_bytes)
        if not model.has_plain_head:  # The model makes all the logits, and autograd keeps fp32 copies.
            copies = 6 if model.head.adds_loss_terms else 3  # Its own loss runs too, and a cross-entropy to subtract.
            return held + tokens * vocabulary * (low + copies * FP32)
        is_fused = backend.compiles_by_default and model.is_compiled(self._settings) and not is_plain_row
        most = backend.chunk_logits * (2 * FP32 // low if is_fused else 1)
        logits = tokens * vocabulary / math.ceil(tokens * vocabulary / most)
        if is_fused:  # It works in place. A vocabulary that is no multiple of 64 has its head padded in a copy.
            working = low * (logits + self._head.count * (vocabulary % 64 > 0))
        elif backend.tile_tokens is not None:
            working = FP32 * logits
        else:  # the logits in both formats, and the product for the head's gradient
            working = (FP32 + low * (low < FP32)) * logits + low * self._head.trained * (not self._adds_in_place)
        if model.head.cap is not None and not is_fused:  # the cap's derivative
            working += FP32 * logits
        return held + max(working, self._head_gradient())

    def _optimizer(self) -> float:
        """Muon's whole matrices: gathered, stacked, normalised in fp32, and cast back."""
        if self._settings.optimizer != "muon":
            return 0
        state, stage = self._model.state, self.stage
        at_once = _MUON_ROUND + state.largest_matrix / stage.expert_ranks.ep_size
        return 5 * self._model.gathered_bytes * min(at_once, stage.blocks * (stage.block + stage.experts).trained)
