"""An estimate of the peak memory of a rank's tensors during a step."""

from dataclasses import dataclass

from backends.base import Backend
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.lm.plans.derive import needs_plan
from devkit.lm.plans.plan import find_plan
from devkit.run.memory.model_profile import ModelProfile
from devkit.run.memory.state import FP32, Stage


@dataclass(frozen=True)
class Memory:
    state: float  # weights, gradients and the optimizer's moments
    peak: float


def estimate_memory(model: ModelProfile, settings: Settings, layout: Layout, backend: Backend) -> Memory:
    """The memory of the rank that needs most. A pipeline's first stage has most activations, and its last the head."""
    stages = (_stage_memory(model, settings, layout, backend, index) for index in {0, layout.pp - 1})
    return max(stages, key=lambda memory: memory.peak)


def unfused_attention(model: ModelProfile, settings: Settings, backend: Backend) -> str | None:
    """Why the backend would hold all of this model's attention scores, if it would."""
    # Under a plan, the tuned path's kernel takes the windows and documents that would need a mask.
    has_kernel = backend.compiles_by_default and (needs_plan(settings) or find_plan(model.config) is not None)
    masks = (model.masks_attention or settings.document_attention) and not has_kernel
    return backend.unfused_attention(
        model.dtype, dropout=model.drops_attention, masks=masks, deterministic=settings.deterministic
    )


def _stage_memory(model: ModelProfile, settings: Settings, layout: Layout, backend: Backend, index: int) -> Memory:
    assert settings.batch_size and settings.micro_batch_size and settings.seq_len
    stage, head = model.state.stage(layout, index), model.state.head.trained / layout.tp
    is_first, is_last = index == 0, index == layout.pp - 1
    tokens = settings.micro_batch_size * settings.seq_len // layout.cp
    micro_batches = settings.batch_size // layout.dp // settings.micro_batch_size
    held, gradients = _weight_memory(model, layout, stage)
    residual = tokens * model.width * model.compute_bytes
    if layout.pp > 1:  # a buffer for what it receives in each micro-batch, from either side
        held += residual * micro_batches * (2 - is_first - is_last)
    kept, in_backward = (tokens * each for each in _block_activations(model, settings, layout, backend))
    before_backward = held + stage.blocks * min(layout.pp - index, micro_batches) * kept
    if micro_batches > 1:
        before_backward += gradients
    in_loss = 0.0
    if is_last:
        before_backward += 3 * residual + (FP32 * head if gradients else 0)
        in_loss = _loss_memory(model, layout, backend, tokens)

    at_end = 0.0
    exchanges = layout.shards > 1 and layout.pp == 1
    if is_first and gradients:  # The embedding's gradient is made whole, beside the head's.
        at_end = head * model.gathered_bytes * (2 if model.state.is_tied or exchanges else 1)
    if exchanges:  # FSDP gathers the next block early, and copies gradients to sum them.
        block = stage.block + stage.experts * (stage.expert_ranks.shards > 1)
        in_backward += 3 * model.gathered_bytes * block.count + 2 * FP32 * block.trained
        at_end += FP32 * (stage.outside + block).trained
    # A layer's experts make a gradient of their own, which is then added to the step's.
    if micro_batches > 1 and stage.expert_ranks.shards == 1:
        in_backward += FP32 * (stage.experts.trained or model.state.experts.trained)
    peak = max(before_backward + max(in_loss, in_backward), held + gradients + at_end)
    return Memory(stage.sharded.state_bytes, peak)


def _weight_memory(model: ModelProfile, layout: Layout, stage: Stage) -> tuple[float, float]:
    """The bytes that are held throughout, and those of the gradients that each step makes anew."""
    held, gradients = stage.sharded.state_bytes - FP32 * stage.sharded.trained, 0.0
    for weights, shards in ((stage.dense, layout.shards), (stage.experts * stage.blocks, stage.expert_ranks.shards)):
        if shards > 1 and layout.pp > 1:  # A stage stays gathered, and sums its gradients after the last pass.
            held, shards = held + model.gathered_bytes * weights.count, 1
        elif shards == 1 and model.compute_bytes < FP32:  # one copy of the fp32 weights in the compute format
            held += model.compute_bytes * (weights.nbytes - 2 * weights.count) / 2
        gradients += FP32 * weights.trained / shards
    if layout.shards > 1 and layout.pp == 1:
        held += model.gathered_bytes * stage.outside.count
    elif layout.shards == 1 and (model.compute_bytes < FP32 or layout.replicas > 1):  # The buckets stay allocated.
        held, gradients = held + FP32 * stage.dense.trained, gradients - FP32 * stage.dense.trained
    return held, gradients


def _block_activations(
    model: ModelProfile, settings: Settings, layout: Layout, backend: Backend
) -> tuple[float, float]:
    """The bytes a token that one block saves for its backward pass, and those that the pass needs besides."""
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
        return whole, working
    kept = model.width * model.compute_bytes / by_position
    if settings.activation_checkpointing == "selective":
        kept += model.products.outer + model.products.inner / layout.tp
    return kept, whole + working


def _loss_memory(model: ModelProfile, layout: Layout, backend: Backend, tokens: int) -> float:
    logits = tokens * model.vocabulary / layout.tp
    if backend.compiles_by_default:  # The fused pass works in place, on as many bytes as the tiled one holds in all.
        return min(model.compute_bytes * logits, 2 * FP32 * backend.chunk_logits)
    logits = min(logits, backend.chunk_logits)
    if backend.tile_tokens is not None:
        return FP32 * logits
    # The head's product, and the logits in the compute format, are made whole.
    head = model.state.head.count / layout.tp
    return FP32 * logits + model.compute_bytes * (head + (logits if model.compute_bytes < FP32 else 0))
