"""The most bytes of tensors that a rank holds during a step."""

from dataclasses import dataclass

from backends.base import Backend
from devkit.config.layout import ExpertRanks, Layout
from devkit.config.settings import Settings
from devkit.lm.plans.derive import needs_plan
from devkit.lm.plans.plan import find_plan
from devkit.run.memory.model_profile import Anatomy

FP32 = 4


@dataclass(frozen=True)
class Memory:
    state: float  # weights, gradients and AdamW's two moments
    peak: float


@dataclass(frozen=True, kw_only=True)
class _Stage:
    """A rank's part of the model and of a step."""

    blocks: int
    block: float  # the parameters of one block,
    outside: float  # those outside the blocks,
    head: float  # and those of the head or the embedding, all after tensor parallelism
    experts: float  # the parameters of one block's experts on their holder, if they have a mesh of their own
    expert_shards: int
    tokens: int  # of a micro-batch
    micro_batches: int
    in_flight: int  # the micro-batches whose activations it holds at once
    is_first: bool
    is_last: bool

    @property
    def parameters(self) -> float:
        return self.blocks * self.block + self.outside


def estimate_memory(model: Anatomy, settings: Settings, layout: Layout, backend: Backend) -> Memory:
    """On the rank with the most. The first stage of a pipeline has the most activations, and the last has the head."""
    stages = (_describe_stage(model, settings, layout, index) for index in {0, layout.pp - 1})
    return max((_stage_memory(model, settings, layout, backend, stage) for stage in stages), key=lambda each: each.peak)


def stage_parameters(model: Anatomy, layout: Layout, stage: int) -> tuple[float, float]:
    """Those of one block and those outside the blocks, after tensor parallelism, without `held_experts`."""
    outside = model.parameters - model.blocks * model.block_parameters
    if layout.pp > 1 and stage > 0:
        outside = model.head_parameters if stage == layout.pp - 1 else 0
    elif layout.pp > 1 and not model.is_tied:
        outside -= model.head_parameters
    apart = model.expert_parameters if layout.ep * layout.tp > 1 else 0
    return (model.block_parameters - apart) / layout.tp, outside / layout.tp


def held_experts(model: Anatomy, layout: Layout) -> tuple[float, ExpertRanks]:
    """The parameters of one block's experts on their holder, before FSDP. 0 unless they have a mesh of their own."""
    if not model.experts or layout.ep * layout.tp == 1:
        return 0, ExpertRanks(1, 1, 1)
    ranks = layout.expert_ranks(model.experts)
    return model.expert_parameters / ranks.holders, ranks


def unfused_attention(model: Anatomy, settings: Settings, backend: Backend) -> str | None:
    """Why the backend would hold all of this model's attention scores, if it would."""
    # Under a plan, the tuned path's kernel takes the windows and documents that would need a mask.
    has_kernel = backend.compiles_by_default and (needs_plan(settings) or find_plan(model.config) is not None)
    masks = (model.masks_attention or settings.document_attention) and not has_kernel
    return backend.unfused_attention(
        model.dtype, dropout=model.drops_attention, masks=masks, deterministic=settings.deterministic
    )


def _describe_stage(model: Anatomy, settings: Settings, layout: Layout, index: int) -> _Stage:
    assert settings.batch_size and settings.micro_batch_size and settings.seq_len
    block, outside = stage_parameters(model, layout, index)
    micro_batches = settings.batch_size // layout.dp // settings.micro_batch_size
    experts, ranks = held_experts(model, layout)
    return _Stage(
        blocks=len(layout.stage_blocks(index, model.blocks)),
        block=block,
        outside=outside,
        head=model.head_parameters / layout.tp,
        experts=experts,
        expert_shards=ranks.shards,
        tokens=settings.micro_batch_size * settings.seq_len // layout.cp,
        micro_batches=micro_batches,
        in_flight=min(layout.pp - index, micro_batches),
        is_first=index == 0,
        is_last=index == layout.pp - 1,
    )


def _stage_memory(model: Anatomy, settings: Settings, layout: Layout, backend: Backend, stage: _Stage) -> Memory:
    state, held, gradients = _state_memory(model, settings, layout, stage)
    residual = stage.tokens * model.width * model.compute_bytes
    if layout.pp > 1:  # a buffer for what it receives in each micro-batch, from either side
        held += residual * stage.micro_batches * (2 - stage.is_first - stage.is_last)
    kept, in_backward = _block_activations(model, settings, layout, backend, stage)
    before_backward = held + stage.blocks * stage.in_flight * kept
    if stage.micro_batches > 1:
        before_backward += gradients
    in_loss = 0.0
    if stage.is_last:
        before_backward += 3 * residual + (FP32 * stage.head if gradients else 0)
        in_loss = _loss_memory(model, layout, backend, stage)

    at_end = 0.0
    exchanges = layout.shards > 1 and layout.pp == 1
    if stage.is_first and gradients:  # The embedding's gradient is made whole, beside the head's.
        at_end = stage.head * model.gathered_bytes * (2 if model.is_tied or exchanges else 1)
    if exchanges:  # FSDP gathers the next block early, and copies gradients to sum them.
        block = stage.block + (stage.experts if stage.expert_shards > 1 else 0)
        in_backward += block * (3 * model.gathered_bytes + 2 * FP32)
        at_end += FP32 * (stage.outside + block)
    # A layer's experts make a gradient of their own, which is then added to the step's.
    if stage.micro_batches > 1 and stage.expert_shards == 1 and not settings.lora_rank:
        in_backward += FP32 * (stage.experts or model.expert_parameters)
    peak = max(before_backward + max(in_loss, in_backward), held + gradients + at_end)
    return Memory(state, peak)


def _state_memory(model: Anatomy, settings: Settings, layout: Layout, stage: _Stage) -> tuple[float, float, float]:
    """The state, all that is held throughout, and the gradients if each step makes them anew."""
    own = stage.parameters / layout.shards + stage.blocks * stage.experts / stage.expert_shards
    if settings.lora_rank:  # Frozen weights stay in the format that FSDP would gather.
        adapters = stage.blocks * settings.lora_rank * model.adapter_parameters / layout.shards
        state = model.gathered_bytes * own + 4 * FP32 * adapters
        copies = 0.0
        if layout.shards > 1:
            copies = model.gathered_bytes * (stage.outside if layout.pp == 1 else stage.parameters)
        elif model.compute_bytes < model.gathered_bytes:
            copies = model.compute_bytes * own
        return state, state + copies, 0
    held, gradients = _weight_memory(model, layout, stage)
    for_experts, expert_gradients = _expert_memory(model, layout, stage)
    return 4 * FP32 * own, held + for_experts, gradients + expert_gradients


def _expert_memory(model: Anatomy, layout: Layout, stage: _Stage) -> tuple[float, float]:
    """`_weight_memory` for experts that have a mesh of their own."""
    parameters = stage.blocks * stage.experts
    own = FP32 * parameters / stage.expert_shards
    if stage.expert_shards == 1:
        return 3 * own + (model.compute_bytes * parameters if model.compute_bytes < FP32 else 0), own
    if layout.pp > 1:
        return 3 * own + model.gathered_bytes * parameters, FP32 * parameters
    return 3 * own, own


def _weight_memory(model: Anatomy, layout: Layout, stage: _Stage) -> tuple[float, float]:
    """What is held throughout, and the gradients if each step makes them anew."""
    own = FP32 * stage.parameters / layout.shards
    if layout.shards > 1 and layout.pp > 1:  # A stage stays gathered, and sums its gradients after the last pass.
        return 3 * own + model.gathered_bytes * stage.parameters, FP32 * stage.parameters
    if layout.shards > 1:
        return 3 * own + model.gathered_bytes * stage.outside, own
    if model.compute_bytes < FP32:  # Gradients stay allocated, beside one copy of the weights in the compute format.
        return 4 * own + model.compute_bytes * stage.parameters, 0
    return (4 * own, 0) if layout.replicas > 1 else (3 * own, own)


def _block_activations(
    model: Anatomy, settings: Settings, layout: Layout, backend: Backend, stage: _Stage
) -> tuple[float, float]:
    """What one block keeps for its backward pass, and what that pass needs besides."""
    assert settings.seq_len
    by_position = layout.tp if settings.sequence_parallel else 1
    inputs = model.kept.inputs if layout.tp == 1 else 2 * model.width * model.compute_bytes
    whole = model.kept.outer / by_position + inputs + model.kept.inner / layout.tp
    working = model.kept.inner / layout.tp / 3  # the gradients of its widest activations
    if unfused_attention(model, settings, backend):
        # SDPA's plain form keeps each score's softmax in fp32, and under dropout its mask and the product too.
        scores = FP32 * model.heads / layout.tp * settings.seq_len
        whole += scores * (3 if model.drops_attention else 1)
        working += 2 * scores
    if not settings.activation_checkpointing:
        return stage.tokens * whole, stage.tokens * working
    kept = model.width * model.compute_bytes / by_position
    if settings.activation_checkpointing == "selective":
        kept += model.products.outer + model.products.inner / layout.tp
    return stage.tokens * kept, stage.tokens * (whole + working)


def _loss_memory(model: Anatomy, layout: Layout, backend: Backend, stage: _Stage) -> float:
    logits = stage.tokens * model.vocabulary / layout.tp
    if backend.compiles_by_default:  # The fused pass works in place, on as many bytes as the tiled one holds in all.
        return min(model.compute_bytes * logits, 2 * FP32 * backend.chunk_logits)
    logits = min(logits, backend.chunk_logits)
    if backend.tile_tokens is not None:
        return FP32 * logits
    # The head's product, and the logits in the compute format, are made whole.
    return FP32 * logits + model.compute_bytes * (stage.head + (logits if model.compute_bytes < FP32 else 0))
