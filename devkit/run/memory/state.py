"""The size of a model's training state: its weights, their gradients and the optimizer's moments."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from transformers import PreTrainedConfig

from devkit.config.layout import ExpertRanks, Layout
from devkit.config.settings import Settings
from devkit.lm.plans.plan import rebuild_layers
from devkit.models.config.moe import find_experts
from devkit.models.config.size import shallow_copy
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.adapters import choose_matrices, vocabulary_weights
from devkit.models.weights.build import template_of
from devkit.models.weights.frozen import downcast_frozen_weights
from devkit.models.weights.nf4 import BYTES_A_WEIGHT, quantised_weights
from devkit.optim.optimizer import OPTIMIZERS
from devkit.run.objectives.teacher import teacher_settings
from devkit.runtime.blocks import find_blocks

FP32 = 4


@dataclass(frozen=True)
class Weights:
    """The size of some weights. Sizes can be added and scaled."""

    count: float = 0
    nbytes: float = 0
    trained: float = 0  # how many have a gradient
    moments: float = 0  # how many values the optimizer keeps for them
    packed: float = 0  # how many are in NF4

    def nbytes_as(self, itemsize: int) -> float:
        """Their bytes in another format, which the packed ones do not take."""
        return itemsize * (self.count - self.packed) + BYTES_A_WEIGHT * self.packed

    @property
    def state_bytes(self) -> float:
        return self.nbytes + FP32 * (self.trained + self.moments)

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> "Weights":
        return Weights(**{name: value * factor for name, value in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class StageWeights:
    """One rank's weights in a pipeline stage, after tensor and expert parallelism and before FSDP."""

    blocks: float
    block: Weights  # one of them
    experts: Weights  # of one block, if they have a mesh of their own. Otherwise they count in `block`.
    outside: Weights  # the embeddings, the final norm and the head
    shards: int
    moment_shards: int
    expert_ranks: ExpertRanks

    @cached_property
    def dense(self) -> Weights:
        return self.block * self.blocks + self.outside

    @cached_property
    def sharded(self) -> Weights:
        dense = replace(self.dense, moments=self.dense.moments / self.moment_shards)
        return dense * (1 / self.shards) + self.experts * (self.blocks / self.expert_ranks.shards)


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """A whole model's weights, in the parts that a layout treats differently."""

    parameters: int  # without the adapters
    blocks: int
    block: Weights  # the mean block, without its experts and adapters
    experts: Weights  # of the mean block, with their adapters
    adapters: Weights  # of the mean block's linear layers
    outside: Weights
    head: Weights  # a part of `outside`
    is_tied: bool
    has_bf16_embedding: bool
    largest_matrix: int  # that is trained in a block
    largest_packed: int  # matrix or stack of experts
    expert_count: int  # the largest number that divides each layer's
    config: PreTrainedConfig
    width: int
    teacher: "ModelState | None"

    @property
    def whole(self) -> Weights:
        return self.stage(Layout(), 0).dense

    def stage(self, layout: Layout, index: int, blocks: float | None = None) -> StageWeights:
        """The weights on the pipeline's rank `index`, which has an equal share of the blocks unless told."""
        outside = self.outside
        if index > 0:
            outside = self.head if index == layout.pp - 1 else Weights()
        elif layout.pp > 1 and not self.is_tied:
            outside += self.head * -1
        block, experts, ranks = self.block + self.experts, Weights(), ExpertRanks(1, 1, 1)
        if self.expert_count and layout.ep * layout.tp > 1:
            ranks = layout.expert_ranks(self.expert_count)
            block, experts = self.block, self.experts * (1 / ranks.ep_size)
        return StageWeights(
            blocks=blocks or self.blocks / layout.pp,
            block=block * (1 / layout.tp) + self.adapters,
            experts=experts,
            outside=outside * (1 / layout.tp),
            shards=layout.shards,
            moment_shards=layout.moment_shards,
            expert_ranks=ranks,
        )


def frozen_variants(settings: Settings) -> Iterator[tuple[str, Settings]]:
    """A pretrained model's settings with LoRA, and then with NF4 too, if they lack it, each after its flags."""
    flags = []
    if not settings.lora_rank:
        flags.append("--lora-rank 16")
        yield " ".join(flags), (settings := replace(settings, lora_rank=16))
    if not settings.quantize and settings.fp8 == "off":
        yield " ".join([*flags, "--quantize nf4"]), replace(settings, quantize="nf4")


def measure_state(spec: ModelSpec, settings: Settings, dtype: torch.dtype, *, frozen: bool = False) -> ModelState:
    """The state under these settings' optimizer and adapters, counted on the meta device."""
    config, depth = shallow_copy(spec.config)
    model = template_of(replace(spec, config=config))
    adapted = choose_matrices(model, settings).values() if settings.lora_rank else ()
    rebuild_layers(model)
    packed = set(map(model.get_parameter, quantised_weights(model))) if settings.quantize else set()
    if settings.lora_rank or frozen:
        if dtype == torch.bfloat16:
            downcast_frozen_weights(model, spec)
        for weight in set(model.parameters()) - (vocabulary_weights(model) if spec.trains_whole_vocabulary else set()):
            weight.requires_grad_(False)
    blocks, stacks, head = find_blocks(model), find_experts(model), model.get_output_embeddings()
    inside = {weight for block in blocks.values() for weight in block.parameters()}
    experts = {weight for stack in stacks for weight in stack.parameters()}
    matrix_moments, share = OPTIMIZERS[settings.optimizer].matrix_moments, 1 / max(len(blocks), 1)

    def size(weights: set[torch.nn.Parameter]) -> Weights:
        trained = [weight for weight in weights if weight.requires_grad]
        return Weights(
            count=sum(weight.numel() for weight in weights),
            nbytes=sum(w.numel() * (BYTES_A_WEIGHT if w in packed else w.itemsize) for w in weights),
            trained=sum(weight.numel() for weight in trained),
            moments=sum(w.numel() * (matrix_moments if w in inside and w.dim() > 1 else 2) for w in trained),
            packed=sum(weight.numel() for weight in weights & packed),
        )

    def adapters(dimensions: int) -> Weights:
        widths = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in adapted if len(shape) == dimensions)
        return Weights(1, FP32, 1, matrix_moments) * ((settings.lora_rank or 0) * widths * share)

    teacher = None
    if spec.teacher is not None:
        teacher = measure_state(spec.teacher, teacher_settings(settings, str(spec.teacher.source)), dtype, frozen=True)
    return ModelState(
        parameters=round(size(inside).count * depth + size(set(model.parameters()) - inside).count),
        blocks=round(len(blocks) * depth),
        block=size(inside - experts) * share,
        experts=size(experts) * share + adapters(3),
        adapters=adapters(2),
        outside=size(set(model.parameters()) - inside),
        head=size(set(head.parameters()) if head else set()),
        is_tied=getattr(head, "weight", None) is model.get_input_embeddings().weight,
        has_bf16_embedding=model.get_input_embeddings().weight.dtype == torch.bfloat16,
        largest_matrix=max((weight.numel() for weight in inside if weight.requires_grad), default=0),
        largest_packed=max((weight.numel() for weight in packed), default=0),
        expert_count=math.gcd(*(stack.num_experts for stack in stacks)),
        config=spec.config,
        width=model.get_input_embeddings().weight.size(1),
        teacher=teacher,
    )
