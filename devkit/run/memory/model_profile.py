"""A model's profile: its state, and the activations that one block saves for backward. Nothing is allocated."""

import contextlib
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import PretrainedConfig, PreTrainedModel

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.attention.interface import AttentionContext, use_shared_attention
from devkit.lm.engine.network import Reached
from devkit.lm.moe.experts import ExpertContext, take_over
from devkit.lm.plans.plan import Plan, find_plan, rebuild_layers
from devkit.models.config.facts import attention_heads, experts_per_token
from devkit.models.config.moe import find_experts
from devkit.models.config.size import attention_width, flops_per_token, shallow_copy
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import empty_model
from devkit.run.memory.state import ModelState, measure_state
from devkit.runtime.blocks import find_blocks
from devkit.runtime.ties import ties_kept

_TRACED_TOKENS = 13  # No layer is this wide, so a tensor with such a dimension is an activation.


@dataclass(frozen=True)
class Activations:
    """The bytes that one block saves for each token."""

    outer: float  # by the norms and residuals, which only --sequence-parallel cuts
    inputs: float  # by the layers that read the residual; under --tp they share one copy
    inner: float  # by what --tp cuts


@dataclass(frozen=True, kw_only=True)
class ModelProfile:
    config: PretrainedConfig
    state: ModelState
    routed_rows: float  # what a token sends to the experts, on average over the blocks
    vocabulary: int
    width: int
    heads: int
    drops_attention: bool
    masks_attention: bool  # for a sliding window
    dtype: torch.dtype
    flops_per_token: float
    kept: Activations
    products: Activations  # the results of matrix multiplies and attention, which selective checkpointing keeps

    @property
    def compute_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def gathered_bytes(self) -> int:
        """The size of a weight that FSDP has gathered. fp16 has too little range for that."""
        return 2 if self.dtype == torch.bfloat16 else 4


def profile_model(spec: ModelSpec, settings: Settings, dtype: torch.dtype) -> ModelProfile:
    assert settings.seq_len
    config, (shallow, depth) = spec.config, shallow_copy(spec.config)
    model = empty_model(shallow, spec.trust_remote_code)
    (vocabulary, width), flops = model.get_input_embeddings().weight.shape, flops_per_token(model, settings.seq_len)
    try:
        # Without a plan, the residual stream may stay in fp32.
        kept, products = _trace(model.to(dtype if find_plan(config) else torch.float32), dtype)
    except Exception as error:
        raise Refusal(
            f"A {config.model_type} model cannot be sized without running it ({type(error).__name__}). Train two "
            "steps with fewer layers instead, and read their peak memory."
        ) from error
    text = config.get_text_config(decoder=True)
    window = getattr(text, "sliding_window", None)
    return ModelProfile(
        config=config,
        state=measure_state(spec, settings, dtype),
        routed_rows=experts_per_token(config) * len(find_experts(model)) / len(find_blocks(model)),
        vocabulary=vocabulary,
        width=width,
        heads=attention_heads(config),
        drops_attention=any(getattr(text, name, 0) for name in ("attention_dropout", "attn_pdrop")),
        masks_attention=isinstance(window, int) and window < settings.seq_len,
        dtype=dtype,
        flops_per_token=flops * depth,
        kept=kept,
        products=products,
    )


def _trace(model: PreTrainedModel, dtype: torch.dtype) -> tuple[Activations, Activations]:
    """What autograd saves, and what selective checkpointing does, as one block runs on fake tensors."""
    rebuild_layers(model)
    if plan := find_plan(model.config):
        cpu = CpuBackend()
        use_shared_attention(model, AttentionContext(backend=cpu, groups_heads=cpu.attends_grouped_heads(dtype)))
    take_over(find_experts(model), ExpertContext())
    blocks = list(find_blocks(model).values())
    block = next(filter(find_experts, blocks), blocks[0])  # An MoE model may begin with a few dense blocks.
    routed = _TRACED_TOKENS * experts_per_token(model.config)
    plan = plan and plan.within(block)
    places = _track_place(block, plan)
    saved: dict[torch.UntypedStorage, str] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if places and tensor.requires_grad and (_TRACED_TOKENS in tensor.shape or tensor.shape[:1] == (routed,)):
            saved.setdefault(tensor.untyped_storage(), places[-1])
        return tensor

    def leave(module: nn.Module, args: object, output: torch.Tensor) -> None:
        raise Reached(output)

    block.register_forward_hook(leave)
    with FakeTensorMode(allow_non_fake_inputs=True), contextlib.suppress(Reached):
        with ties_kept(model):
            for module in model.modules():
                for table in (module._parameters, module._buffers):
                    table.update({key: _on_host(value) for key, value in table.items() if value is not None})
        autocast = torch.autocast("cpu", dtype) if dtype != torch.float32 else contextlib.nullcontext()
        with autocast, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(input_ids=torch.zeros(1, _TRACED_TOKENS, dtype=torch.long), use_cache=False)
    sizes: Counter[str] = Counter()
    for storage, place in saved.items():
        sizes[place] += storage.nbytes()
    kept = Activations(*(sizes[place] / _TRACED_TOKENS for place in ("outer", "inputs", "inner")))
    return kept, _products(block, plan, model.config.get_text_config(decoder=True), dtype)


def _products(block: nn.Module, plan: Plan | None, config: PretrainedConfig, dtype: torch.dtype) -> Activations:
    widths = {name: layer.out_features for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}
    cut = sum(widths.pop(name, 0) for name in plan.columns) if plan else 0
    for stack in find_experts(block):
        outputs = [weight.size(2 if stack.is_transposed else 1) for weight in stack.parameters() if weight.dim() == 3]
        cut += experts_per_token(config) * sum(outputs)
    return Activations(sum(widths.values()) * dtype.itemsize, 0, (cut + attention_width(config)) * dtype.itemsize)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype)
    return nn.Parameter(empty) if isinstance(tensor, nn.Parameter) else empty


def _track_place(block: nn.Module, plan: Plan | None) -> list[str]:
    """A stack whose top names the field of `Activations` that the running layer belongs to."""
    regions = {"": "outer"}
    if plan is not None:
        regions |= {name.rpartition(".")[0]: "inner" for name in plan.rows} | dict.fromkeys(plan.columns, "inputs")
    stacks = find_experts(block)
    regions |= {name: "inner" for name, module in block.named_modules() if module in stacks}
    places: list[str] = []

    def leave(*_: object) -> None:
        places.pop()

    for name, place in regions.items():
        block.get_submodule(name).register_forward_pre_hook(lambda *_, place=place: places.append(place))
        block.get_submodule(name).register_forward_hook(leave)
    return places
