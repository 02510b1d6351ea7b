"""A model's profile: its state, its shape, and the activations of its blocks. Nothing is allocated."""

import copy
import functools
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from backends.base import Backend
from devkit.config.layout import Layout
from devkit.config.settings import Settings, first_given
from devkit.lm.attention.interface import choose_kernel
from devkit.lm.build.constraints import splits_positions
from devkit.lm.parallel.overlap import can_overlap
from devkit.lm.plans.derive import choose_plan, needs_plan
from devkit.lm.plans.plan import Plan, find_plan
from devkit.lm.verify.head_probe import HeadReport, probe_tiny_head
from devkit.models.config import facts
from devkit.models.config.moe import find_experts
from devkit.models.config.size import flops_per_token, shallow_copy
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import template_of
from devkit.run.memory.exchange import ExpertWidths
from devkit.run.memory.liveness import Region
from devkit.run.memory.state import FP32, measure_state
from devkit.run.memory.tracing import Route, trace_blocks
from devkit.runtime.blocks import find_blocks


@dataclass(frozen=True)
class Activations:
    """The bytes that a rank holds for each row of a micro-batch."""

    saved: float  # by the mean block, from its forward pass until its backward pass
    working: float  # beyond that, by the block that needs most, while it runs
    residual: float  # one copy of the residual stream


class ModelProfile:
    """One model on one backend, with the sequence length, optimizer and adapters of `settings`, under any layout."""

    def __init__(self, spec: ModelSpec, settings: Settings, backend: Backend, dtype: torch.dtype, seq_len: int) -> None:
        self.config, self.backend, self.dtype, self.seq_len = spec.config, backend, dtype, seq_len
        self.state = measure_state(spec, settings, dtype)
        shallow, depth = shallow_copy(spec.config)
        model = template_of(replace(spec, config=shallow))
        self.vocabulary, self.width = model.get_input_embeddings().weight.shape
        self.head = HeadReport() if find_plan(spec.config) else probe_tiny_head(spec, seq_len)
        self.has_plain_head = type(model.get_output_embeddings()) is torch.nn.Linear and self.head.obstacle is None
        self.flops_per_token = flops_per_token(model, seq_len) * depth
        # The rows that a token sends to the experts, on average over the blocks.
        moe_share = len(find_experts(model)) / max(len(find_blocks(model)), 1)
        self.routed_rows = facts.experts_per_token(spec.config) * moe_share
        self._expert_widths = {ExpertWidths.of(stack) for stack in find_experts(model)}
        self.heads, self.kv_heads = facts.attention_heads(spec.config) or 1, facts.kv_heads(spec.config) or 1
        self._attention_width = self.heads * facts.head_dim(spec.config)
        self._has_window = 0 < facts.number(spec.config, "sliding_window") < seq_len
        self._has_dropout = any(facts.number(spec.config, name) for name in ("attention_dropout", "attn_pdrop"))
        self._derives_plan = backend.is_accelerator
        self._plans: dict[tuple[bool, bool], Plan | None] = {}
        self._splits: dict[tuple[object, ...], bool] = {}
        # A plan is made with no device at hand. Where a backend cannot answer without one, it is taken to be recent.
        is_fused = backend.is_accelerator and dtype != torch.float32
        self._has_kernel = self._groups_heads = self._takes_caps_and_sinks = is_fused
        unanswered = () if hasattr(backend, "device") else (AttributeError,)
        with suppress(*unanswered):
            self._groups_heads = backend.attends_grouped_heads(dtype)
        with suppress(*unanswered):
            kernel = choose_kernel(backend, dtype, spec.config)
            self._has_kernel = kernel is not None
            self._takes_caps_and_sinks = getattr(kernel, "takes_caps_and_sinks", False)
        self._trace = functools.cache(
            functools.partial(trace_blocks, replace(spec, config=shallow), settings, seq_len=seq_len)
        )
        self._block_memory = functools.cache(self._measure_blocks)  # A plan asks about thousands of layouts.

    @property
    def compute_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def gathered_bytes(self) -> int:
        """The size of a weight that FSDP has gathered. fp16 has too little range for that."""
        return 2 if self.dtype == torch.bfloat16 else FP32

    def without_kernel(self) -> "ModelProfile":
        """The profile with the plain path's attention."""
        profile = copy.copy(self)
        profile._has_kernel = profile._takes_caps_and_sinks = False
        return profile

    def with_own_attention(self) -> "ModelProfile":
        """The profile with no attention kernel, and no derived plan unless the layout needs one."""
        profile = self.without_kernel()
        profile._derives_plan = False
        return profile

    def is_compiled(self, settings: Settings) -> bool:
        return first_given(settings.compile, self.backend.compiles_by_default)

    def casts_weights(self, shards: int) -> bool:
        """Whether mixed precision takes the linear layers over, and multiplies those with one input as one."""
        if shards > 1:
            return self.dtype == torch.float16
        return self.dtype != torch.float32 or self.backend.is_accelerator

    def overlaps(self, settings: Settings) -> bool:
        """Whether tensor parallelism's collectives run beside its multiplies."""
        return can_overlap(self.backend, settings) and self._splits_positions(settings)

    def gathers_fp8(self, settings: Settings) -> bool:
        """Whether FSDP, if the layout has it, gathers the blocks' matrices in FP8."""
        return settings.fp8 == "tensorwise" and self.backend.is_accelerator

    def unfused_attention(self, settings: Settings) -> str | None:
        """Why SDPA would hold all of this model's attention scores, if it would."""
        is_planned = self._plan(settings) is not None
        if self.heads != self.kv_heads and not (is_planned or self._groups_heads or self.backend.device_type == "cpu"):
            return "the fused kernels take no grouped heads in this precision"
        masks = (self._has_window or settings.document_attention) and not (is_planned and self._has_kernel)
        return self.backend.unfused_attention(
            self.dtype, dropout=self._has_dropout, masks=masks, deterministic=settings.deterministic
        )

    def activations(self, settings: Settings, shards: int) -> Activations:
        plan, tp, cp = self._plan(settings), settings.tp, settings.cp
        experts, compiled = self.state.expert_count, self.is_compiled(settings)
        ep_size = Layout(dp=settings.ep, tp=tp, ep=settings.ep).expert_ranks(experts).ep_size if experts else 1
        # Without a plan the residual stream has the embedding's format.
        is_narrow = self.dtype == torch.bfloat16 and (shards > 1 or self.state.has_bf16_embedding)
        route = Route(
            plan=plan,
            dtype=self.dtype,
            stream_dtype=self.dtype if plan or is_narrow else torch.float32,
            has_kernel=self._has_kernel,
            takes_caps_and_sinks=self._takes_caps_and_sinks,
            groups_heads=self._groups_heads,
            fuses_dropout=self.backend.device_type != "cpu",
            is_unfused=self.unfused_attention(settings) is not None,
            exchanges_tokens=ep_size > 1,
        )
        is_fp8, by_position = settings.fp8 != "off", tp if self._splits_positions(settings) else 1
        overlaps = self.overlaps(settings)
        is_frozen_ready = settings.quantize or (settings.lora_rank and self.dtype != torch.float16)
        # Such layers keep their input in FP8, and their outputs are scaled apart.
        scales_tokens = settings.fp8 == "tensorwise" and tp == 1 and not settings.lora_rank
        scales_tokens = scales_tokens and (self.casts_weights(shards) or self.gathers_fp8(settings))
        saved, working = self._block_memory(
            route,
            tp,
            by_position,
            overlaps=overlaps,
            compiled=compiled and not (experts and tp > ep_size == 1),  # Experts that --tp only copies are eager.
            fp8=is_fp8,
            joins=overlaps or (self.casts_weights(shards) and cp == 1 and not (is_frozen_ready or scales_tokens)),
            keeps_casts=scales_tokens and self.is_compiled(settings),
            checkpointing=settings.activation_checkpointing,
        )
        if ep_size > 1:
            how = self.compute_bytes, ep_size, compiled, settings.activation_checkpointing
            kept, added = max(widths.bytes_a_row(*how) for widths in self._expert_widths)
            saved += kept * self.routed_rows * self.seq_len / tp
            working += added * facts.experts_per_token(self.config) * self.seq_len / tp
        residual = self.seq_len * self.width * route.stream_dtype.itemsize
        working += (
            2 * residual * overlaps
        )  # A column layer's backward pass holds all of its input, and of its gradient.
        # --cp keeps attention's output from both sides of its exchange. Ranks that share a KV head each hold it.
        queries = self.seq_len * self._attention_width * self.compute_bytes / tp
        copies = tp * cp // math.gcd(self.kv_heads, tp * cp) if self.heads % (tp * cp) == 0 else cp
        repeated = queries * ((cp > 1) + 2 * (copies - 1) * self.kv_heads / self.heads)
        if settings.activation_checkpointing is True:
            working += repeated
        else:
            saved += repeated
        return Activations(saved / cp, working / cp, residual / cp)

    def _splits_positions(self, settings: Settings) -> bool:
        key = (settings.tp, settings.cp, settings.fp8, settings.sequence_parallel)
        if key not in self._splits:
            self._splits[key] = splits_positions(settings, self.config)
        return self._splits[key]

    def _plan(self, settings: Settings) -> Plan | None:
        key = (needs_plan(settings), self._derives_plan)
        if key not in self._plans:
            self._plans[key] = choose_plan(self.config, settings, for_speed=self._derives_plan)
        return self._plans[key]

    def _measure_blocks(
        self,
        route: Route,
        tp: int,
        by_position: int,
        *,
        overlaps: bool,
        compiled: bool,
        fp8: bool,
        joins: bool,
        keeps_casts: bool,
        checkpointing: object,
    ) -> tuple[float, float]:
        shares: dict[Region, float] = {
            "outer": 1 / by_position,
            "gathered": 1 / tp if overlaps else 1,
            "inner": 1 / tp,
            "whole": 1,
        }
        saved = working = 0.0
        for trace, share in self._trace(route):
            memory = trace.memory(shares, compiled=compiled, fp8=fp8, joins=joins, checkpointing=checkpointing)
            casts = keeps_casts * trace.multiplied(shares) / self.compute_bytes
            kept = memory.saved + casts * (not checkpointing)
            saved, working = saved + share * kept, max(working, memory.peak + casts - kept)
        return saved, working
