"""Puts a laid-out model on the tuned path: mixed precision, compiling, activation checkpointing and graphs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig

from devkit.config.settings import BatchShape, Settings, first_given
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.private import fp8_gathered_shard
from devkit.lm.amp.fp8 import COMPILER_OPTIONS
from devkit.lm.amp.mixed_precision import MixedPrecision, downcast_output, downcast_residual_stream, shared_inputs
from devkit.lm.attention.interface import AttentionContext
from devkit.lm.build.fast_paths import choose_fast_paths, fast_paths, switch_on
from devkit.lm.engine.criterion import Criterion
from devkit.lm.engine.graph_capture import graph_obstacle, launches_dominate
from devkit.lm.engine.network import Network
from devkit.lm.engine.step import StepRunner
from devkit.lm.moe.exchange import compile_exchange
from devkit.lm.parallel.meshes import Meshes
from devkit.lm.parallel.overlap import can_overlap, overlap_collectives
from devkit.lm.verify.kernel_parity import TrialPass
from devkit.models.config.facts import attention_heads
from devkit.runtime.compiling import Compiler, wrap_blocks
from devkit.runtime.runtime import Runtime


def tune(
    rt: Runtime,
    network: Network,
    criterion: Criterion,
    meshes: Meshes,
    settings: Settings,
    *,
    attention: AttentionContext | None,
    tables: Sequence[nn.Embedding],
    vocabulary: int,
    flops_per_token: float,
    has_user_code: bool,
    trains: bool = True,
) -> tuple[StepRunner, dict[str, Any]]:
    """The runner of the model's steps, and for run.json the fast paths that it takes."""
    backend, model, blocks, batch = rt.backend, network.model, network.blocks, BatchShape.of(settings)
    shape = (batch.micro_batch_size, batch.seq_len // settings.cp)
    if not blocks and (settings.activation_checkpointing or settings.compile):
        raise Refusal(
            f"--compile and --activation-checkpointing work block by block, but {model.config.model_type} has no list "
            "of blocks. Turn them off."
        )
    compiles = first_given(settings.compile, backend.compiles_by_default and bool(blocks))
    # A recipe's own loss or layers may read Python values that change, and a replay would not see that.
    is_worth_recording = not has_user_code and launches_dominate(
        backend, rt.precision, flops_per_token * shape[0] * shape[1], len(blocks)
    )
    graphs = _chooses_graphs(rt, replace(settings, compile=compiles), meshes, network, is_worth_recording)

    head_loss = criterion.head_loss
    precision = _mix_precision(rt, network, meshes, settings, has_chunked_head=head_loss is not None)
    if precision is not None and head_loss is not None and (meshes.tp is None or head_loss.group is not None):
        criterion = replace(criterion, cast_head=precision.head)
    if trains and network.plan is not None and network.sequence.is_used and can_overlap(backend, settings):
        overlap_collectives(backend, blocks, network.plan, network.sequence)
        network.sequence.uses_overlap = True
    options = None if settings.fp8 == "off" else COMPILER_OPTIONS
    has_collectives = meshes.layout.tp * meshes.layout.cp * meshes.layout.ep > 1
    compiler = Compiler(refuses=False, options=options, has_collectives=has_collectives) if compiles else None
    wrap_blocks(backend, blocks, compile=compiler or False, activation_checkpointing=settings.activation_checkpointing)
    tables = [table for table in tables if hasattr(table, "weight")]  # Another stage may have them.
    if compiler is not None:
        for module in (*tables, *_final_norms(network)):
            compiler.compile(module)
        compile_exchange(network.experts.modules, compiler, settings.activation_checkpointing == "selective")
        if precision is not None:
            compiler.compile(precision.fp8_cast)
    if precision is not None and meshes.fsdp is None:
        for table in tables:
            precision.scatter_gradient(table)

    writes, has_fp8 = trains and meshes.fsdp is None and (precision is not None or graphs), settings.fp8 != "off"
    runner = StepRunner(
        rt, network, criterion, meshes.replicas, precision, compiler, writes_gradients=writes, has_fp8=has_fp8
    )
    paths, trial = fast_paths(rt, runner, attention), None
    if not trains:  # Checking a fast path takes a backward pass, and none is taken unchecked.
        switch_on([], paths)
        paths, graphs = {}, False
    # The CPU's eager kernels are the ones that the tests hold to plain PyTorch.
    if trains and (compiles or graphs or (paths and backend.is_accelerator)):
        trial = TrialPass(rt, runner, meshes, shape, vocabulary, settings.document_attention)
    chosen = choose_fast_paths(rt, settings, runner, paths, trial, graphs=graphs)
    if network.balance is not None:
        chosen["grouped_experts"] = network.experts.kernel
    _note_unfused_attention(rt, model.config, settings, has_kernel=chosen["attention_kernel"])
    return runner, chosen


def _chooses_graphs(rt: Runtime, settings: Settings, meshes: Meshes, network: Network, is_worth_it: bool) -> bool:
    obstacle = graph_obstacle(rt.backend, settings, meshes.layout, network)
    if settings.graphs is None:
        return all(rt.gather(is_worth_it and obstacle is None))
    if settings.graphs and obstacle is not None:
        raise Refusal(f"--graphs cannot run here: {obstacle}. Use --no-graphs.")
    return settings.graphs


def _mix_precision(
    rt: Runtime, network: Network, meshes: Meshes, settings: Settings, *, has_chunked_head: bool
) -> MixedPrecision | None:
    blocks, plan = network.blocks, network.plan
    if plan is not None and rt.dtype != torch.float32:
        downcast_residual_stream(network.model, blocks[0])
        if network.is_last:
            downcast_output(network.model.get_submodule(plan.final_norm))
    is_sharded = meshes.fsdp is not None
    postpones = meshes.pp is not None and settings.pp_schedule == "zero-bubble"
    if postpones and (is_sharded or settings.fp8 != "off" or settings.lora_rank):
        say("note: zero-bubble postpones no gradient under FSDP, FP8 or LoRA, so interleaved is likely faster.")
    gathers_fp8 = any(fp8_gathered_shard(weight) is not None for weight in network.parameters())
    if is_sharded and rt.dtype != torch.float16 and not gathers_fp8:
        return None  # FSDP casts as it gathers, and upcasts the gradients as it copies them to be summed.
    if rt.dtype == torch.float32 and not (rt.backend.is_accelerator or postpones):
        return None  # On a CPU, joined weights and gradients that stay allocated would only cost memory.
    head = network.model.get_output_embeddings() if has_chunked_head else None
    groups = shared_inputs(blocks, plan)
    return MixedPrecision(rt.backend, network.model, groups, rt.dtype, chunked_head=head, is_sharded=is_sharded)


def _final_norms(network: Network) -> list[nn.Module]:
    if network.plan is not None:
        return [network.model.get_submodule(network.plan.final_norm)] if network.is_last else []
    return [module for module in network.model.base_model.children() if type(module).__name__.endswith("Norm")]


def _note_unfused_attention(rt: Runtime, config: PretrainedConfig, settings: Settings, *, has_kernel: bool) -> None:
    config, length = config.get_text_config(), BatchShape.of(settings).seq_len
    dropout = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
    heads = attention_heads(config) // settings.tp
    masks = (getattr(config, "sliding_window", None) or length) < length or heads % settings.cp != 0
    masks = masks or settings.document_attention
    if reason := rt.backend.unfused_attention(
        rt.dtype, dropout=dropout, masks=masks and not has_kernel, deterministic=settings.deterministic
    ):
        say(f"note: attention will hold all its scores, in memory that grows with --seq-len squared: {reason}.")
