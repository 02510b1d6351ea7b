"""Turns a model's description into a model laid out over the ranks."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.fingerprint import combine_samples, sample_weight
from devkit.core.quiet import silence_libraries
from devkit.core.seeds import random_state_kept
from devkit.core.shards import shard_count
from devkit.lm import tensor
from devkit.lm.attention import AttentionContext, use_shared_attention
from devkit.lm.constraints import check_layout
from devkit.lm.deferred import fill_weights
from devkit.lm.gpt2 import use_linear_layers
from devkit.lm.loss import HeadLoss
from devkit.lm.model import LanguageModel
from devkit.lm.network import Network
from devkit.lm.pipeline import Pipeline, keep_stage
from devkit.lm.plans import Plan, find_plan
from devkit.lm.probe import HeadReport, probe_head, probe_tokens
from devkit.models.build import empty_model, whole_model
from devkit.models.size import count_parameters, flops_per_token
from devkit.models.spec import ModelSpec
from devkit.runtime import data_parallel
from devkit.runtime.blocks import find_blocks
from devkit.runtime.compiling import wrap_blocks
from devkit.runtime.fp8 import convert_to_fp8
from devkit.runtime.runtime import Runtime
from devkit.runtime.ties import named_tensors, tied_names, ties_kept
from devkit.runtime.update import declare_copies


def prepare_model(rt: Runtime, spec: ModelSpec, settings: Settings) -> LanguageModel:
    """Build the model and lay it out as the filled-in settings say. Build the optimizer afterwards."""
    silence_libraries()
    with random_state_kept(rt.backend):
        builder = _Builder(rt, spec, settings)
        builder.convert_to_fp8()
        builder.keep_own_stage()
        builder.split_tensors()
        builder.shard()
        builder.place_weights()
        builder.choose_loss()
        builder.replicate()
        builder.wrap_blocks()
        return builder.finish()


def _create_meshes(rt: Runtime, layout: Layout) -> dict[str, DeviceMesh]:
    """The mesh of each kind of parallelism in use. Plain DDP needs none."""
    meshes: dict[str, DeviceMesh] = {}
    uses_fsdp = layout.uses_fsdp
    sizes = {"pp": layout.pp, "replicate": layout.replicas, "shard": layout.shards, "tp": layout.tp}
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or (axis == "shard" and uses_fsdp)}
    if uses_fsdp or layout.tp * layout.pp > 1:
        whole = rt.backend.create_mesh(tuple(sizes.values()), tuple(sizes))
        meshes = {axis: whole[axis] for axis in ("pp", "tp") if axis in sizes}
        if uses_fsdp:
            meshes["dp"] = whole[tuple(axis for axis in ("replicate", "shard") if axis in sizes)]
    if layout.cp > 1:
        sizes = {"others": layout.pp * layout.dp, "cp": layout.cp, "tp": layout.tp}
        sizes = {axis: size for axis, size in sizes.items() if size > 1}
        meshes["cp"] = rt.backend.create_mesh(tuple(sizes.values()), tuple(sizes))["cp"]
    return meshes


class _Builder:
    """The steps of `prepare_model`, and what each leaves for the next."""

    def __init__(self, rt: Runtime, spec: ModelSpec, settings: Settings) -> None:
        if not (settings.seq_len and settings.batch_size and settings.micro_batch_size):
            raise ValueError("The batch is not filled in. Pass `run.settings`, not the settings that Run was given.")
        self.rt, self.spec, self.settings = rt, spec, settings
        self.layout = check_layout(settings, spec.config, rt.world_size)
        self.at = self.layout.coordinates(rt.rank)
        self.meshes = _create_meshes(rt, self.layout)
        self.plan = find_plan(spec.config)
        self.micro_batch_shape = (settings.micro_batch_size, settings.seq_len // self.layout.cp)
        self.micro_batches = settings.batch_size // self.layout.dp // settings.micro_batch_size
        # FSDP gathers weights in the compute format. Otherwise autocast converts them as they are used.
        self.weight_dtype = rt.dtype if self.layout.shards > 1 else torch.float32

        self.model = model = self._build()
        self.blocks = list(find_blocks(model).values())
        self.sizes: dict[str, Any] = {
            "parameter_count": count_parameters(model),
            "flops_per_token": flops_per_token(model, settings.seq_len),
        }
        self.details: dict[str, Any] = {"type": spec.config.model_type, "parameters": self.sizes["parameter_count"]}
        self.first_names = {name: group[0] for group in tied_names(model) for name in group}
        self.samples = {
            name: sample_weight(weight)
            for name, weight in model.named_parameters()
            if weight.dim() >= 2 and weight.requires_grad and not weight.is_meta
        }
        self.needs_grad_allreduce: list[tuple[nn.Module, str]] = []
        stream = (settings.seed, self.at.pp, self.at.dp, self.at.cp)
        self.network = Network(rt, model, stream, self.at.cp if self.plan else None)
        self.wrapped: nn.Module = self.network

    def _build(self) -> Any:
        with self.rt.suspend_watchdog():  # Weights may have to be downloaded.
            if self.settings.deferred_init:
                model = empty_model(self.spec.config, self.spec.trust_remote_code)
            else:
                model = whole_model(self.spec, pretrained=self.settings.pretrained, seed=self.settings.seed)
        use_linear_layers(model)
        # Right-padded rows need no mask, and looking for padding would make the host wait for the device.
        for module in model.modules():
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                module.warn_if_padding_and_no_attention_mask = lambda *args: None
        if self.plan is not None:
            _check_plan(model, self.plan)
            cp_group = self.meshes["cp"].get_group() if "cp" in self.meshes else None
            context = AttentionContext(
                backend=self.rt.backend,
                groups_heads=self.rt.backend.attends_grouped_heads(self.rt.dtype),
                cp_group=cp_group,
                cp_size=self.layout.cp,
                cp_rank=self.at.cp,
                dropout_branch=self.at.tp if self.layout.tp > 1 and not self.settings.sequence_parallel else None,
            )
            use_shared_attention(model, context)
        return model

    def convert_to_fp8(self) -> None:
        self.details["fp8"] = None
        if self.settings.fp8 != "off":
            self.details["fp8"] = convert_to_fp8(
                self.rt.job,
                self.model,
                self.settings.fp8,
                shards=self.layout.shards,
                head=self.model.get_output_embeddings(),
                shape_on_a_rank=functools.partial(_shape_on_a_rank, self.plan, self.layout.tp),
            )

    def keep_own_stage(self) -> None:
        if self.plan is not None and self.layout.pp > 1:
            kept = self.layout.stage_blocks(self.at.pp, len(self.blocks))
            keep_stage(self.network, self.plan, kept)
            self.blocks = self.blocks[kept.start : kept.stop]

    def split_tensors(self) -> None:
        if self.plan is None or self.layout.tp == 1:
            return
        mesh, by_position = self.meshes["tp"], self.settings.sequence_parallel
        tensor.split_blocks(self.blocks, self.plan, mesh, by_position)
        tensor.split_vocabulary(self.model, mesh)
        if by_position:
            tensor.split_positions(self.blocks, mesh, self.rt.backend)
        self.needs_grad_allreduce = tensor.needs_grad_allreduce(self.blocks, self.plan, by_position)

    def shard(self) -> None:
        if "dp" in self.meshes:
            # A pipeline would gather the weights again for every micro-batch.
            regather = self.layout.pp == 1
            data_parallel.shard(self.network, self.blocks, self.meshes["dp"], self.weight_dtype, regather)

    def place_weights(self) -> None:
        with ties_kept(self.model):
            if self.settings.deferred_init:
                self.network.to_empty(device=self.rt.device)
            else:
                self.network.to(self.rt.device)
        if self.settings.deferred_init:
            with self.rt.suspend_watchdog():
                self.samples = fill_weights(self._named_tensors(), self.spec, self.settings)
        self.details["fingerprint"] = combine_samples(self.rt.gather(self.samples))

    def _named_tensors(self) -> dict[str, torch.Tensor]:
        # A last stage knows a tied weight as the head's. It goes by the embedding's name everywhere.
        return {self.first_names.get(name, name): value for name, value in named_tensors(self.model).items()}

    def choose_loss(self) -> None:
        report = self._probe() if self.network.is_last else None
        self.network.adds_loss_terms = report is not None and report.adds_loss_terms
        if report is not None and report.obstacle is None:
            options: dict[str, Any] = {"dtype": self.rt.dtype, "scale": report.scale, "cap": report.cap}
            if self.layout.tp > 1 and self.settings.loss_parallel:
                mesh, vocabulary = self.meshes["tp"], self.model.get_output_embeddings().out_features
                first_token, part_size = tensor.vocabulary_part(vocabulary, mesh)
                options |= {"group": mesh.get_group(), "first_token": first_token, "part_size": part_size}
            self.network.head_loss = HeadLoss(backend=self.rt.backend, **options)
        obstacle = self.rt.gather(report and report.obstacle)[-1]
        self.details["loss"] = "chunked" if obstacle is None else "the model's own head"
        if obstacle is not None:
            self.rt.print(f"note: using the model's own head, which holds all the logits, because {obstacle}.")

    def _few_tokens(self) -> torch.Tensor:
        """The smallest batch that every layout and FP8 accept."""
        length = min(8 * self.layout.tp, self.micro_batch_shape[1])
        length, rows = (length, 2) if length % 8 == 0 else (self.micro_batch_shape[1], 16)
        return probe_tokens(rows, max(length, 2), self.spec.vocab_size, shared=1).to(self.rt.device)

    def _probe(self) -> HeadReport:
        tokens = self._few_tokens()
        hidden = None if self.network.is_first else self._hidden(tokens.shape).zero_()
        reports = []
        with torch.no_grad(), nullcontext() if self.weight_dtype == torch.float32 else self.rt.autocast():
            self.network.eval()
            self.network(
                tokens if hidden is None else hidden, tokens, lambda _: reports.append(probe_head(self.network, tokens))
            )
            self.network.train()
        data_parallel.release_gathered_weights(self.network)
        return reports[0]

    def _hidden(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(*shape, self.spec.config.hidden_size, dtype=self.weight_dtype, device=self.rt.device)

    def replicate(self) -> None:
        if "dp" not in self.meshes and self.layout.replicas > 1:
            self.wrapped = data_parallel.Replicated(self.network, self.rt.backend, self._few_tokens())

    def wrap_blocks(self) -> None:
        if not self.blocks and (self.settings.activation_checkpointing or self.settings.compile):
            raise Refusal(
                f"--compile and --activation-checkpointing work block by block, but {self.spec.config.model_type} has "
                "no list of blocks. Turn them off."
            )
        wrap_blocks(
            self.rt.backend,
            self.blocks,
            compile=bool(self.settings.compile),
            activation_checkpointing=self.settings.activation_checkpointing,
        )

    def finish(self) -> LanguageModel:
        saved = {self.first_names.get(name, name) for name in self.model.state_dict()}
        tensors = {name: value for name, value in self._named_tensors().items() if name in saved}
        pipeline = None
        after_backward: list[Callable[[], None]] = []
        if self.needs_grad_allreduce:
            weights = [getattr(module, key) for module, key in self.needs_grad_allreduce]
            after_backward.append(
                functools.partial(data_parallel.sum_gradients, weights, self.meshes["tp"].get_group())
            )
        if self.layout.pp > 1:
            hidden = self._hidden(self.micro_batch_shape)
            pipeline = Pipeline(self.network, self.meshes["pp"].get_group(), hidden, self.micro_batches)
            for name, weight in tensors.items():
                stages = 2 if name in self.first_names else 1
                declare_copies(weight, stages * self.rt.world_size // self.layout.pp // shard_count(weight))
                if stages == 2:
                    after_backward.append(functools.partial(pipeline.sum_tied_gradient, weight))
        return LanguageModel(
            module=self.model,
            details=self.details,
            **self.sizes,
            _rt=self.rt,
            _network=self.network,
            _wrapped=self.wrapped,
            _tensors=tensors,
            _loss_copies=self.layout.tp,
            _pipeline=pipeline,
            _after_backward=after_backward,
        )


def _shape_on_a_rank(plan: Plan | None, tp: int, name: str, shape: torch.Size) -> tuple[int, ...]:
    if plan is not None and name.endswith(plan.columns):
        return shape[0] // tp, shape[1]
    if plan is not None and name.endswith(plan.rows):
        return shape[0], shape[1] // tp
    return tuple(shape)


def _check_plan(model: Any, plan: Plan) -> None:
    names = {name for name, _ in model.named_modules()}
    needed = [plan.blocks, plan.final_norm, *(f"{plan.blocks}.0.{name}" for name in (*plan.columns, *plan.rows))]
    if missing := [name for name in needed if name not in names]:
        raise Refusal(f"The plan for {model.config.model_type} names {missing[0]}, which the model lacks. Correct it.")
