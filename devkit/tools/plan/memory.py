"""The most bytes of tensors that a rank holds during a step."""

from dataclasses import dataclass

from backends.base import Backend
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.tools.plan.anatomy import Anatomy

FP32 = 4


@dataclass(frozen=True)
class Memory:
    state: float  # weights, gradients and AdamW's two moments
    peak: float


def estimate_memory(model: Anatomy, settings: Settings, layout: Layout, backend: Backend) -> Memory:
    """On the rank with the most. The first stage of a pipeline has the most activations, and the last has the head."""
    stages = (_stage_memory(model, settings, layout, backend, stage) for stage in {0, layout.pp - 1})
    return max(stages, key=lambda memory: memory.peak)


def stage_parameters(model: Anatomy, layout: Layout, stage: int) -> tuple[float, float]:
    """Those of one block and those outside the blocks, after tensor parallelism."""
    outside = model.parameters - model.blocks * model.block_parameters
    if layout.pp > 1:
        on_first = outside - model.head_parameters * (not model.is_tied)
        outside = on_first if stage == 0 else model.head_parameters * (stage == layout.pp - 1)
    return model.block_parameters / layout.tp, outside / layout.tp


def _stage_memory(model: Anatomy, settings: Settings, layout: Layout, backend: Backend, stage: int) -> Memory:
    assert settings.batch_size and settings.micro_batch_size and settings.seq_len
    blocks, (block, outside) = len(layout.stage_blocks(stage, model.blocks)), stage_parameters(model, layout, stage)
    parameters, head = blocks * block + outside, model.head_parameters / layout.tp
    tokens = settings.micro_batch_size * settings.seq_len // layout.cp
    micro_batches = settings.batch_size // layout.dp // settings.micro_batch_size
    is_first, is_last = stage == 0, stage == layout.pp - 1
    weight_bytes = model.compute_bytes if layout.shards > 1 else FP32
    cast_bytes = model.compute_bytes * (weight_bytes != model.compute_bytes)  # autocast's copy of a weight

    # What is held throughout, and the gradients, which DDP keeps and the others make anew in each step.
    held, gradients = 3 * FP32 * parameters / layout.shards, FP32 * parameters / layout.shards
    state = held + gradients
    if layout.uses_fsdp and layout.pp > 1:  # A stage stays gathered, and sums its gradients after the last pass.
        held, gradients = held + weight_bytes * parameters, FP32 * parameters
    elif layout.uses_fsdp:
        held += weight_bytes * outside
    keeps_gradients = micro_batches > 1 or (layout.replicas > 1 and not layout.uses_fsdp)

    kept = model.kept_when_sharded if layout.shards > 1 else model.kept
    inputs = kept.inputs if layout.tp == 1 else 2 * model.width * model.compute_bytes
    by_position = layout.tp if settings.sequence_parallel else 1
    in_block = tokens * (kept.outer / by_position + inputs + kept.inner / layout.tp) + cast_bytes * block
    residual = tokens * model.width * weight_bytes
    activations = blocks * (residual / by_position if settings.activation_checkpointing else in_block)
    activations *= min(layout.pp - stage, micro_batches)
    # A pipeline has a buffer for what it receives in each micro-batch, from either side.
    held += residual * micro_batches * (2 - is_first - is_last)
    before_backward = held + keeps_gradients * gradients + activations + is_last * (3 * residual + FP32 * head)

    logits = min(tokens * model.vocabulary / layout.tp, backend.chunk_logits)
    in_loss = FP32 * logits + cast_bytes * head
    if backend.tile_tokens is None:  # The head's product, and the logits in the compute format, are then made whole.
        in_loss += model.compute_bytes * (head + logits * (model.compute_bytes != FP32))
    # Until the forward pass ends, autocast keeps the copies that checkpointing has dropped.
    in_loss = is_last * in_loss + bool(settings.activation_checkpointing) * cast_bytes * blocks * block
    # A block's backward pass: its activations again if they were dropped, and the gradients of its widest ones.
    in_backward = bool(settings.activation_checkpointing) * in_block + tokens * kept.inner / layout.tp / 3
    exchange = layout.uses_fsdp and layout.pp == 1
    in_backward += exchange * block * (3 * weight_bytes + 2 * FP32)
    # At the end the embedding's gradient is made whole, beside the head's, and both are copied to be summed.
    at_end = is_first * head * weight_bytes * (1 + (model.is_tied or exchange)) + exchange * FP32 * (outside + block)
    return Memory(state, max(before_backward + max(in_loss, in_backward), held + gradients + at_end))
