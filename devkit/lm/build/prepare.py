"""`prepare_model`: from a model's description to a model laid out over the ranks."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Refusal
from devkit.core.fingerprint import combine_samples, sample_weight
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.core.seeds import random_state_kept
from devkit.lm.amp.mixed_precision import lookup_tables
from devkit.lm.attention.interface import AttentionContext, use_shared_attention
from devkit.lm.build.choose_loss import choose_loss
from devkit.lm.build.constraints import (
    check_layout,
    check_quantisation,
    check_rotary,
    position_multiple,
    splits_positions,
)
from devkit.lm.build.meta_init import fill_weights
from devkit.lm.build.optimize import tune
from devkit.lm.build.sharding import partial_gradients, shard, split_tensors
from devkit.lm.build.stages import join_stages, keep_own_stages
from devkit.lm.build.transform import Transform, apply_transform
from devkit.lm.engine.guard import refuse_direct_calls
from devkit.lm.engine.model import LanguageModel
from devkit.lm.engine.network import Network
from devkit.lm.engine.pipeline import Pipeline
from devkit.lm.lora.adapters import Lora
from devkit.lm.lora.token_rows import hook_head
from devkit.lm.loss.base import RowLoss
from devkit.lm.moe.balance import find_load_balancing
from devkit.lm.moe.expert_parallel import count_experts, lay_out_experts
from devkit.lm.nf4.layers import pack_weights, with_packed_weights
from devkit.lm.parallel.meshes import Meshes, create_meshes
from devkit.lm.parallel.pipeline_schedule import PipelineSchedule, choose_schedule
from devkit.lm.parallel.sequence import SequenceParallel, callers_of, code_of, is_patched
from devkit.lm.plans.derive import choose_plan
from devkit.lm.plans.plan import Plan, check_plan, is_built_in, rebuild_layers
from devkit.lm.verify.plan_parity import check_plan_parity, check_sequence_parallel
from devkit.models.config.moe import find_experts
from devkit.models.config.size import count_parameters, flops_per_token
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.build import initial_model
from devkit.runtime.fp8 import convert_to_fp8
from devkit.runtime.runtime import Runtime
from devkit.runtime.ties import named_tensors, tied_names, ties_kept

Samples = dict[str, list[float]]


def prepare_model(
    rt: Runtime,
    spec: ModelSpec,
    settings: Settings,
    *,
    loss: RowLoss | None = None,
    transform: Transform | None = None,
    teacher: LanguageModel | None = None,
    trains: bool = True,
) -> LanguageModel:
    """Build the model and lay it out as the filled-in settings say. Build the optimizer afterwards.

    `loss(logits, targets)` replaces the cross-entropy in training. It gets some rows' fp32 logits over the whole
    vocabulary, and returns one value for each row. With a `teacher`, a frozen model under the same layout, its logits
    for those rows are a third argument. `transform(model)` changes the whole transformers model in place, on every
    rank, before FP8 and any sharding: it may freeze weights, change them or add some. With `trains=False` the model is
    frozen: it scores, validates or teaches, and no memory is taken for gradients.
    """
    BatchShape.of(settings)  # It raises unless they are filled in.
    silence_libraries()
    layout = check_layout(settings, spec.config, rt.world_size)
    check_quantisation(settings, rt.world_size, trains=trains)
    if settings.quantize:  # so that no rank holds the model before it is quantised
        settings = replace(settings, deferred_init=True)
    if layout.pp > 1 and (obstacle := rt.backend.pipeline_obstacle(rt.job.collective)):
        raise Refusal(f"--pp {layout.pp} cannot run here: {obstacle.rstrip('.')}. Use --dp-mode fsdp or --tp instead.")
    # One for both, so that the tiny model of a plan's check is cut where the run's is.
    schedule = choose_schedule(settings, spec.config, layout.dp) if layout.pp > 1 else None
    lay_out = functools.partial(_lay_out, meshes=create_meshes(rt, layout), schedule=schedule)
    # A transform may change whatever a plan names, so it is not given one that the run can do without.
    plan = choose_plan(spec.config, settings, for_speed=rt.backend.is_accelerator and transform is None)
    if plan is not None and not check_plan_parity(rt, spec, settings, plan, functools.partial(lay_out, plan=plan)):
        plan = None
    if plan is not None and settings.sequence_parallel is None and splits_positions(settings, spec.config):
        is_valid = check_sequence_parallel(rt, spec, settings, plan, functools.partial(lay_out, plan=plan))
        settings = settings if is_valid else replace(settings, sequence_parallel=False)
    return lay_out(rt, spec, settings, plan=plan, loss=loss, transform=transform, teacher=teacher, trains=trains)


def _lay_out(
    rt: Runtime,
    spec: ModelSpec,
    settings: Settings,
    *,
    meshes: Meshes,
    schedule: PipelineSchedule | None,
    plan: Plan | None,
    loss: RowLoss | None = None,
    transform: Transform | None = None,
    teacher: LanguageModel | None = None,
    trains: bool = True,
) -> LanguageModel:
    layout, shape = meshes.layout, BatchShape.of(settings)
    with random_state_kept(rt.backend):
        lora = Lora(spec, settings) if settings.lora_rank else None
        model = _build(rt, spec, settings, plan, trains)
        details: dict[str, Any] = {"type": spec.config.model_type, "fp8": None}
        code, callers = (code_of(model, plan), callers_of(model, plan)) if plan else ([], [])
        if transform is not None:
            details["transform"] = {"changed": apply_transform(rt, model, transform, settings, plan)}
        sequence = _choose_sequence_parallel(rt, spec, settings, meshes, model, plan, code, callers)
        details["sequence_parallel"] = sequence.is_used

        # What must be read from the whole model, before this rank is left with its part.
        details["parameters"], flops = count_parameters(model), flops_per_token(model, shape.seq_len)
        samples, tables = _sample_weights(model), lookup_tables(model)
        if lora is not None:
            lora.add_token_rows(rt, model)
        first_names = {name: group[0] for group in tied_names(model) for name in group}

        attention = _share_attention(rt, model, meshes, sequence) if plan else None
        if settings.fp8 != "off":
            details["fp8"] = _convert_to_fp8(rt, model, meshes, plan, settings.fp8)
        balance, expert_count = find_load_balancing(rt, model, spec, settings, meshes), count_experts(model, layout)
        if plan is not None and schedule is not None:
            schedule = schedule.with_blocks(len(plan.blocks_of(model)))
        stages = keep_own_stages(rt, model, meshes, plan, balance, schedule)
        experts = lay_out_experts(rt, model, meshes, expert_count, settings, sequence)
        network = Network(
            rt,
            model,
            plan,
            stages=stages,
            experts=experts,
            balance=balance,
            sequence=sequence,
            meshes=meshes,
            seed=settings.seed,
        )
        unsplit = split_tensors(network, meshes)
        if lora is not None:
            unsplit += lora.attach(rt, model, unsplit)
            details["lora"], flops = lora.record, flops + lora.flops_change
        if not trains:
            model.requires_grad_(False)
        if settings.quantize:
            pack_weights(model, spec)
        shard(rt, network, meshes)
        samples = _place_weights(rt, network, spec, settings, first_names) or samples
        if lora is not None:
            lora.initialise(model, _by_first_name(model, first_names))
        # Through rank 0, because every rank's samples to every rank would grow as the square.
        details["fingerprint"] = rt.broadcast(combine_samples(rt.job.cpu_collectives.gather_to_main(samples) or []))
        criterion, details["loss"] = choose_loss(rt, network, meshes, settings, spec.vocab_size, loss, teacher)
        hook_head(model)
        refuse_direct_calls(network, layout)
        runner, details["speed"] = tune(
            rt,
            network,
            criterion,
            meshes,
            settings,
            attention=attention,
            tables=tables,
            vocabulary=spec.vocab_size,
            flops_per_token=flops,
            has_user_code=loss is not None or transform is not None,
            trains=trains,
        )
        if plan is not None:
            sequence.watch(model, plan)

    stored = {first_names.get(name, name) for name in model.state_dict()}
    if lora is not None:  # The frozen weights are in the base model's files.
        stored = {first_names.get(name, name) for name, weight in model.named_parameters() if weight.requires_grad}
    tensors = {name: value for name, value in _by_first_name(model, first_names).items() if name in stored}
    pipeline = Pipeline(runner, meshes.pp, schedule, rt.dtype) if meshes.pp and schedule else None
    sums = partial_gradients(unsplit, meshes, network)
    return LanguageModel(
        module=model,
        parameter_count=details["parameters"],
        flops_per_token=flops,
        details=details,
        expert_ranks=network.experts.ranks,
        teacher=teacher,
        _rt=rt,
        _meshes=meshes,
        _runner=runner,
        _tensors=tensors,
        _pipeline=pipeline,
        _sums=sums + join_stages(rt, pipeline, meshes, tensors, first_names),
    )


def _choose_sequence_parallel(
    rt: Runtime,
    spec: ModelSpec,
    settings: Settings,
    meshes: Meshes,
    model: nn.Module,
    plan: Plan | None,
    code: list[object],
    callers: list[object],
) -> SequenceParallel:
    """`code` and `callers` are the model's before any transform."""
    is_used, is_required = splits_positions(settings, spec.config), bool(settings.sequence_parallel)
    if is_used and plan is not None:
        if is_required and any(rt.gather(callers_of(model, plan) != callers)):
            raise Refusal(
                "The transform replaces the code that calls the blocks, and --sequence-parallel gives each rank only "
                "some positions there. Drop --sequence-parallel."
            )
        # Any other plan has had its parity check with the patched classes.
        has_user_code = code_of(model, plan) != code or (is_built_in(plan) and is_patched(model, plan))
        if not is_required and any(rt.gather(has_user_code)):
            is_used = False
            say(
                "note: training without sequence parallelism, because your code in or between the blocks would see "
                "only some positions. If it is inside them, and takes each position alone, add --sequence-parallel."
            )
    multiple = position_multiple(settings)
    return SequenceParallel(rt, meshes.tp, is_used=is_used, is_required=is_required, multiple=multiple)


def _build(rt: Runtime, spec: ModelSpec, settings: Settings, plan: Plan | None, trains: bool) -> PreTrainedModel:
    with rt.suspend_watchdog():  # Weights may have to be downloaded.
        model = initial_model(rt, spec, settings, frozen=not trains)
    rebuild_layers(model)
    # Right-padded rows need no mask, and looking for padding would make the host wait for the device.
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *args: None
    if plan is not None:
        check_plan(model, plan)
    check_rotary(model, BatchShape.of(settings).seq_len)
    return model


def _sample_weights(model: nn.Module) -> Samples:
    return {
        name: sample_weight(weight)
        for name, weight in model.named_parameters()
        if weight.dim() >= 2 and weight.requires_grad and not weight.is_meta
    }


def _by_first_name(model: nn.Module, first_names: Mapping[str, str]) -> dict[str, torch.Tensor]:
    """The model's tensors, with a tied weight under the embedding's name, also on a stage that has only the head."""
    return {first_names.get(name, name): value for name, value in named_tensors(model).items()}


def _share_attention(
    rt: Runtime, model: PreTrainedModel, meshes: Meshes, sequence: SequenceParallel
) -> AttentionContext:
    context = AttentionContext(
        backend=rt.backend,
        groups_heads=rt.backend.attends_grouped_heads(rt.dtype),
        cp_group=meshes.cp,
        cp_size=meshes.layout.cp,
        cp_rank=meshes.at.cp,
    )
    if meshes.tp is not None:  # Otherwise the model holds nothing of the job, and can be pickled.
        context = replace(context, dropout_branch=sequence.dropout_branch)
    use_shared_attention(model, context)
    return context


def _convert_to_fp8(
    rt: Runtime, model: PreTrainedModel, meshes: Meshes, plan: Plan | None, scaling: str
) -> dict[str, Any]:
    def shape_on_a_rank(name: str, shape: torch.Size) -> tuple[int, ...]:
        if plan is not None and name.endswith(plan.columns):
            return shape[0] // meshes.layout.tp, shape[1]
        if plan is not None and name.endswith(plan.rows):
            return shape[0], shape[1] // meshes.layout.tp
        return tuple(shape)

    if find_experts(model):
        say(f"note: FP8 is for linear layers. The experts multiply in {rt.precision}.")
    head = model.get_output_embeddings()
    return convert_to_fp8(
        rt.job, model, scaling, shards=meshes.layout.shards, head=head, shape_on_a_rank=shape_on_a_rank
    )


def _place_weights(
    rt: Runtime, network: Network, spec: ModelSpec, settings: Settings, first_names: Mapping[str, str]
) -> Samples | None:
    """Move the weights to the device. Returns samples of them if they are only made now."""
    with ties_kept(network.model):
        if settings.deferred_init:
            network.to_empty(device=rt.device)
        else:
            network.to(rt.device)
    if not settings.deferred_init:
        return None
    with rt.suspend_watchdog():
        tensors = with_packed_weights(network.model, _by_first_name(network.model, first_names))
        return fill_weights(tensors, spec, settings, rt)
