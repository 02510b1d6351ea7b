"""Whether a language model can be cut as a layout asks."""

import math

import torch
from transformers import PretrainedConfig, PreTrainedModel

from backends.cpu import CpuBackend
from devkit.config.layout import Layout, LayoutRefusal, candidate_layouts, nearest_layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal, summarise
from devkit.core.extras import require_bitsandbytes
from devkit.core.seeds import host_generators_kept
from devkit.lm.attention.interface import AttentionContext, as_mask, can_share_attention, use_shared_attention
from devkit.lm.attention.rotary import length_dependent
from devkit.lm.parallel.tensor import outer_layers, vocabulary_problem
from devkit.lm.plans.derive import survey
from devkit.lm.plans.plan import find_plan, is_built_in
from devkit.lm.plans.tp_shapes import cutting_problem
from devkit.lm.verify.tiny_config import Target
from devkit.lm.verify.tiny_model import NoTinyModel, TinyModel
from devkit.models.config.facts import max_positions
from devkit.models.config.moe import expert_problem
from devkit.runtime.blocks import find_blocks
from devkit.runtime.fp8 import FP8_MULTIPLE

_OWN_ATTENTION = "its layers do not call transformers' attention interface"


def model_problem(settings: Settings, config: PretrainedConfig) -> str | None:
    """Why this model and sequence length cannot be cut as the settings say, if they cannot."""
    if problem := expert_problem(config, settings.ep):
        return problem
    tp, cp, pp, seq_len = settings.tp, settings.cp, settings.pp, settings.seq_len or 0
    if tp * cp * pp == 1:
        return None
    text = config.get_text_config(decoder=True)
    if problem := _plan_problem(settings, config):
        return problem
    if (tp - 1) * math.ceil(text.vocab_size / tp) >= text.vocab_size:
        return f"--tp {tp} leaves a rank with none of the vocabulary's {text.vocab_size} tokens"
    if pp > text.num_hidden_layers:
        return f"--pp {pp} needs a layer for each stage, but the model has {text.num_hidden_layers}"
    cuts, flags = (
        (cp * tp, f"--cp {cp} x --tp {tp} with --sequence-parallel")
        if settings.sequence_parallel
        else (cp, f"--cp {cp}")
    )
    if seq_len % cuts:
        return f"{flags} does not divide --seq-len {seq_len} ({seq_len} / {cuts} = {seq_len / cuts:.4g})"
    return None


def position_multiple(settings: Settings) -> int:
    """What a row's length must be a multiple of to be cut. An uncut FP8 layer may get only one rank's positions."""
    return settings.tp * (1 if settings.fp8 == "off" or settings.sequence_parallel else FP8_MULTIPLE)


def splits_positions(settings: Settings, config: PretrainedConfig) -> bool:
    """Whether a run has sequence parallelism, as far as its settings and the model's shape can tell."""
    if settings.tp == 1 or settings.sequence_parallel is not None:
        return settings.tp > 1 and bool(settings.sequence_parallel)
    if (settings.seq_len or 0) % (settings.cp * position_multiple(settings)):
        return False
    if is_built_in(find_plan(config)):
        return True
    found, text = survey(config, settings.trust_remote_code), config.get_text_config(decoder=True)
    # Ranks that draw their own dropout masks would also skip other blocks.
    if found.plan is None or any(getattr(text, name, 0) for name in ("layerdrop", "decoder_layerdrop")):
        return False
    if not all("." in name for name in found.plan.columns):  # A block that is its own MLP may flatten its rows for it.
        return False
    # Norms and MoE layers take each position alone. Any other matrix may be a convolution's, or a recurrence's.
    outer = outer_layers(found.plan.blocks_of(found.model), found.plan)
    outer -= {part for layer in outer if hasattr(layer, "experts") for part in layer.modules()}
    return all(weight.dim() < 2 for layer in outer for weight in layer.parameters(recurse=False))


def _plan_problem(settings: Settings, config: PretrainedConfig) -> str | None:
    found = survey(config, settings.trust_remote_code)
    if found.plan is None:
        return (
            f"--tp, --cp and --pp need a plan, and none can be derived for {config.model_type}: {found.obstacle}. "
            "devkit.register_plan adds one"
        )
    if settings.cp > 1 and not can_share_attention(found.model):
        return f"--cp cannot cut the sequences of {config.model_type}: {_OWN_ATTENTION}"
    if settings.tp == 1:
        return None
    if settings.tp not in found.cutting_problems:
        blocks = found.plan.blocks_of(found.model)
        found.cutting_problems[settings.tp] = cutting_problem(blocks, found.plan, settings.tp)
    return found.cutting_problems[settings.tp] or vocabulary_problem(found.model)


def documents_problem(
    config: PretrainedConfig, trust_remote_code: bool = False, seq_len: int | None = None
) -> str | None:
    """Why the model cannot have --document-attention, if it cannot. It needs no other rank.

    For a family without a written plan, a tiny model runs packed rows, and then each document alone.
    """
    if is_built_in(find_plan(config)):
        return None
    if obstacle := _documents_obstacle(config, trust_remote_code):
        return obstacle
    target, cpu = Target(seq_len=seq_len or max_positions(config) or 2**31), CpuBackend()
    with host_generators_kept(), torch.enable_grad():
        try:
            whole = TinyModel(config, target, torch.device("cpu"), True, trust_remote_code)
        except NoTinyModel as error:
            return f"no tiny copy of it runs, on which that could be checked ({error})"
    probe = whole.first_probe
    assert probe.documents is not None
    use_shared_attention(whole.model, AttentionContext(backend=cpu, groups_heads=False))
    packed = {"position_ids": probe.documents, "attention_mask": as_mask(probe.documents)}
    try:
        with torch.no_grad():
            logits = whole.model(input_ids=probe.tokens, use_cache=False, **packed).logits
    except Exception as error:
        return f"given the documents' bounds, it raises {summarise(error)}".split(". ")[0]
    # Most tokens, not all: rounding can tip a router's choice.
    gaps = (logits - probe.logits).norm(dim=-1) / probe.logits.norm(dim=-1)
    if not (gaps <= 1e-4).sum() >= gaps.numel() - 2:
        return "a packed document gets other logits than it does alone"
    return None


def _documents_obstacle(config: PretrainedConfig, trust_remote_code: bool) -> str | None:
    if is_built_in(find_plan(config)):
        return None
    found = survey(config, trust_remote_code)
    return found.obstacle or (None if can_share_attention(found.model) else _OWN_ATTENTION)


def batch_problem(settings: Settings, dp: int) -> str | None:
    """Why the batch cannot be cut among `dp` ranks and into micro-batches, if it cannot."""
    batch, micro = settings.batch_size, settings.micro_batch_size or 1
    if batch is None:
        return None
    unit = dp * micro
    parts = []
    if dp > 1:
        parts.append(f"{dp} data-parallel ranks")
    if micro > 1:
        parts.append(f"--micro-batch-size {micro}")
    if batch % unit:
        return f"--batch-size {batch} does not divide by {' x '.join(parts)} ({batch} / {unit} = {batch / unit:.4g})"
    if batch // unit < settings.pp:
        return (
            f"--pp {settings.pp} needs a micro-batch for each stage, but --batch-size {batch} makes only "
            f"{batch // unit}" + (f" with {' x '.join(parts)}" if parts else "")
        )
    return None


def check_quantisation(settings: Settings, world_size: int, *, trains: bool = True) -> None:
    if not settings.quantize:
        return
    require_bitsandbytes()
    if not settings.pretrained or (trains and not settings.lora_rank):
        lacking = ["--pretrained"] * (not settings.pretrained) + ["--lora-rank 16"] * (not settings.lora_rank)
        raise Refusal(f"--quantize is for pretrained weights that LoRA freezes. Add {' '.join(lacking)}, or drop it.")
    if Layout.of(settings, world_size).shards > 1 and torch.__version__ < "2.12":
        raise Refusal(
            f"--quantize stores bytes, which FSDP shards from torch 2.12 on, and this is {torch.__version__}. Upgrade "
            "torch, or use --dp-mode ddp, with --tp or --pp to save memory."
        )


def check_layout(settings: Settings, config: PretrainedConfig, world_size: int) -> Layout:
    """The layout, or a refusal with the arithmetic and settings that would work."""
    if settings.document_attention and (obstacle := _documents_obstacle(config, settings.trust_remote_code)):
        raise Refusal(f"--document-attention cannot serve {config.model_type}: {obstacle}. Use --no-packing.")

    def workable() -> list[Settings]:
        return [other for other in candidate_layouts(settings, world_size) if not model_problem(other, config)]

    try:
        layout = Layout.of(settings, world_size)
    except LayoutRefusal as refusal:
        # Its advice knew the ranks alone. This advice suits the model too.
        raise Refusal(f"{refusal.cause}, or use {nearest_layout(settings, workable())}.") from None
    if problem := model_problem(settings, config):
        whole = [other for other in workable() if not batch_problem(other, other.dp or 1)]
        raise Refusal(f"{problem}. Use {nearest_layout(settings, whole or workable())}.")
    if settings.shard_optimizer and layout.shards == 1 and (settings.optimizer != "adamw" or layout.tp > 1):
        raise Refusal("--shard-optimizer is for AdamW without --tp. Use --dp-mode fsdp, which shards any optimizer.")
    if settings.pp_schedule == "interleaved" and layout.pp > 1:
        layers = config.get_text_config(decoder=True).num_hidden_layers
        if layers < 2 * layout.pp:
            raise Refusal(
                f"--pp-schedule interleaved needs two layers for each rank of --pp {layout.pp}, but the model has "
                f"{layers}. Use --pp-schedule auto."
            )
    if problem := batch_problem(settings, layout.dp):
        unit = layout.dp * (settings.micro_batch_size or 1)
        below = (settings.batch_size or 0) // unit
        sizes = sorted({max(count, layout.pp) * unit for count in (below, below + 1)})
        raise LayoutRefusal("batch_size", problem, f". Use --batch-size {' or '.join(map(str, sizes))}.")
    return layout


def check_rotary(model: PreTrainedModel, seq_len: int) -> None:
    """Refuse the frequencies that would follow a row's padding and neighbours, and that `RotaryTable` cannot give."""
    in_blocks = {module for block in find_blocks(model).values() for module in block.modules()}
    for module in length_dependent(model):
        config = vars(module)["config"]
        most = max_positions(config)
        if module in in_blocks:
            most = config.rope_parameters.get("original_max_position_embeddings", most)
        if seq_len > (most or seq_len):
            raise Refusal(
                f"Beyond {most} positions, padding and packing would change {config.model_type}'s rotary frequencies. "
                f"Use --seq-len {most} or less."
            )
