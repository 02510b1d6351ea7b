"""Runs each kind of block of a model, forward and backward, on fake tensors, the way that a run would call it."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.amp.mixed_precision import shared_inputs
from devkit.lm.attention.interface import AttentionContext, use_shared_attention
from devkit.lm.lora.experts import add_adapter_to_experts
from devkit.lm.moe.experts import ExpertContext, replace_forward
from devkit.lm.parallel.tensor import outer_layers
from devkit.lm.plans.plan import Plan, rebuild_layers
from devkit.models.config.moe import find_experts
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import choose_matrices
from devkit.models.weights.build import template_of
from devkit.run.memory.exchange import without_experts
from devkit.run.memory.liveness import ROWS, Buffer, Recorder, Region, Trace, TraceTooLong
from devkit.run.memory.private import FakeTensorMode, uses_sdpa
from devkit.runtime.blocks import find_blocks

_SHORT_ROW = 32


@dataclass(frozen=True, kw_only=True)
class Route:
    """What decides which operators a block runs, besides the model."""

    plan: Plan | None
    dtype: torch.dtype  # of the arithmetic
    stream_dtype: torch.dtype  # of the residual stream
    has_kernel: bool  # for attention with a window
    takes_caps_and_sinks: bool  # whether that kernel does
    groups_heads: bool
    fuses_dropout: bool  # into attention
    is_unfused: bool  # whether SDPA holds its scores
    exchanges_tokens: bool  # between the ranks' experts, which the trace then leaves out


def trace_blocks(spec: ModelSpec, settings: Settings, route: Route, seq_len: int) -> list[tuple[Trace, float]]:
    """A trace of each kind of block, with the share of the blocks that are of that kind."""
    try:
        try:
            return _trace_model(spec, settings, route, seq_len)
        except TraceTooLong:  # A block that loops over its positions takes memory in proportion to them.
            short = _trace_model(spec, settings, route, _SHORT_ROW)
            for trace, _ in short:
                trace.scale(seq_len / _SHORT_ROW)
            return short
    except Exception as error:
        raise Refusal(
            f"A {spec.config.model_type} model cannot be sized without running it ({type(error).__name__}). Train two "
            "steps with fewer layers instead, and read their peak memory."
        ) from error


class _ReachedHead(Exception):
    pass


def _trace_model(spec: ModelSpec, settings: Settings, route: Route, length: int) -> list[tuple[Trace, float]]:
    model = _build(spec, settings, route)
    blocks, text = list(find_blocks(model).values()), model.config.get_text_config(decoder=True)
    layer_types = iter(getattr(text, "layer_types", None) or ())
    traces: dict[object, tuple[Trace, object]] = {}
    calls: Counter[object] = Counter()

    def run_once(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> object:
        layer_type = next(layer_types, None)
        kind = (type(block), layer_type, *((weight.shape, weight.requires_grad) for weight in block.parameters()))
        calls[kind] += 1
        if kind not in traces:
            _make_fake(block.modules(), route.stream_dtype, trains=True)
            window = None if layer_type == "full_attention" else getattr(text, "sliding_window", None)
            # transformers makes no mask for plain causal SDPA, unless its tensors are fake.
            if uses_sdpa(text) and (window or length + 1) > length and "attention_mask" in kwargs:
                kwargs["attention_mask"] = None
            hidden = (args[0] if args else kwargs.pop("hidden_states")).detach().to(route.stream_dtype)
            traces[kind] = _trace_block(block, route.plan, lambda given: forward(given, *args[1:], **kwargs), hidden)
        return traces[kind][1]

    def leave(*_: object) -> None:
        raise _ReachedHead

    for block in blocks:
        vars(block)["forward"] = functools.partial(run_once, block, block.forward)
    model.get_output_embeddings().register_forward_pre_hook(leave)
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        sdpa_kernel(SDPBackend.MATH) if route.is_unfused else contextlib.nullcontext(),
        torch.autocast("cpu", route.dtype) if route.dtype != torch.float32 else contextlib.nullcontext(),
        contextlib.suppress(_ReachedHead),
    ):
        _make_fake(
            set(model.modules()).difference(*(block.modules() for block in blocks)), route.stream_dtype, trains=False
        )
        positions = {"position_ids": torch.arange(length).unsqueeze(0)} if route.plan else {}
        model(input_ids=torch.zeros(ROWS, length, dtype=torch.long), use_cache=False, **positions)
    return [(trace, calls[kind] / len(blocks)) for kind, (trace, _) in traces.items()]


def _build(spec: ModelSpec, settings: Settings, route: Route) -> PreTrainedModel:
    model = template_of(spec)
    adapted = choose_matrices(model, settings) if settings.lora_rank else {}
    if adapted:
        model.requires_grad_(False)
    rebuild_layers(model)
    for name, shape in adapted.items():
        if len(shape) == 3:
            owner, _, key = name.rpartition(".")
            add_adapter_to_experts(model.get_submodule(owner), key, settings.lora_rank or 0, 1.0)
            continue
        for layer in model.get_submodule(name).modules():
            if not list(layer.children()):
                layer.register_forward_hook(functools.partial(_add_adapter, settings.lora_rank or 0))
    if route.plan is not None:
        kernel = _Kernel(route.takes_caps_and_sinks, route.groups_heads) if route.has_kernel else None
        context = AttentionContext(backend=CpuBackend(), groups_heads=route.groups_heads, kernel=kernel)
        use_shared_attention(model, context)
    replace_forward(find_experts(model), ExpertContext())
    for stack in find_experts(model) if route.exchanges_tokens else ():
        vars(stack)["forward"] = without_experts
    for module in model.modules() if route.fuses_dropout else ():  # The CPU's attention would hold its scores.
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
        if isinstance(getattr(module, "attn_dropout", None), nn.Dropout):
            module.attn_dropout.p = 0.0
    return model


@dataclass(frozen=True)
class _Kernel:
    """Stands for a backend's attention kernel, which saves the same tensors with or without a window or a cap."""

    takes_caps_and_sinks: bool
    groups_heads: bool

    def __call__(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> Any:
        if not (self.groups_heads or options["window"] or "sinks" in options):
            return None  # SDPA takes plain calls, with the KV heads repeated.
        output = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output if options.get("sinks") is None else output * options["sinks"].view(-1, 1, 1)


def _add_adapter(rank: int, layer: nn.Module, args: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    down = torch.empty(args[0].size(-1), rank, requires_grad=True)
    return output + args[0] @ down @ torch.empty(rank, output.size(-1), requires_grad=True)


def _make_fake(modules: Iterable[nn.Module], dtype: torch.dtype, *, trains: bool) -> None:
    """Replaces tensors on the meta device with fake ones on the CPU, where autocast and SDPA's kernels work."""
    for module in modules:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            fake = torch.empty(tensor.shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype)
            is_weight = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(fake, tensor.requires_grad and trains) if is_weight else fake)


def _trace_block(
    block: nn.Module, plan: Plan | None, forward: Callable[[torch.Tensor], Any], hidden: torch.Tensor
) -> tuple[Trace, object]:
    """The trace, and the block's output."""
    hidden, length = hidden.clone().requires_grad_(), hidden.numel() / ROWS / hidden.size(-1)
    most_operators = math.inf if length <= _SHORT_ROW else 2500 + length / 2  # Attention may go in chunks of 512.
    with Recorder(hidden, most_operators) as recorder:
        _mark_regions(block, plan, recorder)
        output = forward(hidden)
        result = output if isinstance(output, torch.Tensor) else output[0]
        with torch.autocast("cpu", enabled=False):
            recorder.run_backward(result, hidden)
    return recorder.trace, result.detach() if output is result else (result.detach(), *output[1:])


def _mark_regions(block: nn.Module, plan: Plan | None, recorder: Recorder) -> None:
    """Adds hooks that tell the recorder how tensor parallelism would cut each result."""

    def enter(region: Region, *_: object) -> None:
        recorder.region = region

    def mark_gathered(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        given, recorder.region = recorder.buffer_of(args[0]), "inner"
        given.region = "whole" if given.region == "whole" else "gathered"

    def mark_whole(layer: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        recorder.buffer_of(args[0]).region = recorder.region = "whole"

    def mark_summed(layer: nn.Module, args: object, output: torch.Tensor) -> None:
        recorder.buffer_of(output).region = recorder.region = "outer"

    for stack in find_experts(block):
        stack.register_forward_pre_hook(functools.partial(enter, "inner"))
        stack.register_forward_hook(mark_summed)
    for group in shared_inputs([block], plan):
        outputs: list[Buffer] = []
        recorder.trace.joined.append(outputs)
        for layer in group:
            layer.register_forward_pre_hook(mark_gathered)
            layer.register_forward_hook(
                lambda _, args, output, into=outputs: into.append(recorder.buffer_of(output)), prepend=True
            )
    for name in plan.within(block).rows if plan else ():
        block.get_submodule(name).register_forward_hook(mark_summed)
    if plan is not None:
        outer, cut = outer_layers([block], plan), (*plan.columns, *plan.rows)
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear) and layer not in outer and name not in cut:
                layer.register_forward_pre_hook(mark_whole)
