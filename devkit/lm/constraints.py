"""Whether a language model can be cut as a layout asks."""

import math
from typing import Any

from devkit.config.layout import Layout, LayoutRefusal, batch_problem, candidate_layouts, nearest_layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.plans import find_plan, planned_model_types


def model_problem(settings: Settings, config: Any) -> str | None:
    """Why this model and sequence length cannot be cut as the settings say, if they cannot."""
    tp, cp, pp, seq_len = settings.tp, settings.cp, settings.pp, settings.seq_len or 0
    if tp * cp * pp == 1:
        return None
    if find_plan(config) is None:
        return (
            f"--tp, --cp and --pp need a plan for the architecture, and {config.model_type} has none. Built in are "
            f"{', '.join(planned_model_types())}; devkit.register_plan adds one"
        )
    heads = config.num_attention_heads
    widths = {
        "attention heads": heads,
        "KV heads": getattr(config, "num_key_value_heads", None) or heads,
        "MLP features": getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None) or 0,
    }
    for name, count in widths.items():
        if count % tp:
            return f"--tp {tp} does not divide the model's {count} {name} ({count} / {tp} = {count / tp:.4g})"
    if (tp - 1) * math.ceil(config.vocab_size / tp) >= config.vocab_size:
        return f"--tp {tp} leaves a rank with none of the vocabulary's {config.vocab_size} tokens"
    if pp > config.num_hidden_layers:
        return f"--pp {pp} needs a layer for each stage, but the model has {config.num_hidden_layers}"
    cuts, flags = (
        (cp * tp, f"--cp {cp} x --tp {tp} with --sequence-parallel")
        if settings.sequence_parallel
        else (cp, f"--cp {cp}")
    )
    if seq_len % cuts:
        return f"{flags} does not divide --seq-len {seq_len} ({seq_len} / {cuts} = {seq_len / cuts:.4g})"
    if cp > 1 and (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return f"--cp {cp} cannot cut a sequence whose rotary frequencies depend on its length (longrope)"
    return None


def check_layout(settings: Settings, config: Any, world_size: int) -> Layout:
    """The layout, or a refusal with the arithmetic and settings that would work."""
    if settings.document_attention and find_plan(config) is None:
        raise Refusal(
            f"--document-attention needs a plan for the architecture, and {config.model_type} has none. Built in are "
            f"{', '.join(planned_model_types())}; devkit.register_plan adds one. Or use --no-packing."
        )
    workable = [other for other in candidate_layouts(settings, world_size) if not model_problem(other, config)]
    try:
        layout = Layout.of(settings, world_size)
    except LayoutRefusal as refusal:
        # Its advice knew the ranks alone. This advice suits the model too.
        raise Refusal(f"{refusal.cause}, or use {nearest_layout(settings, workable)}.") from None
    if problem := model_problem(settings, config):
        whole = [other for other in workable if not batch_problem(other, other.dp or 1)]
        raise Refusal(f"{problem}. Use {nearest_layout(settings, whole or workable)}.")
    if problem := batch_problem(settings, layout.dp):
        unit = layout.dp * (settings.micro_batch_size or 1)
        below = (settings.batch_size or 0) // unit
        sizes = sorted({max(count, layout.pp) * unit for count in (below, below + 1)})
        raise LayoutRefusal("batch_size", problem, f". Use --batch-size {' or '.join(map(str, sizes))}.")
    return layout
