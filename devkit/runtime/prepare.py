"""`Runtime.prepare` for any nn.Module: its weights, FP8, tensor parallelism, compile, checkpointing and FSDP."""

import copy
import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from devkit.config.layout import Layout
from devkit.config.options import PrepareOptions
from devkit.core import private
from devkit.core.errors import Refusal, option
from devkit.core.seeds import derive_seed
from devkit.core.shards import local
from devkit.launchers.job import Job
from devkit.runtime import meta_init
from devkit.runtime.batch.batch_norm import synchronise_batch_norm
from devkit.runtime.batch.group import DataGroup
from devkit.runtime.blocks import find_blocks
from devkit.runtime.compiling import wrap_blocks
from devkit.runtime.fp8 import FP8_MULTIPLE, convert_to_fp8, precompute_fp8_scales_in_forward
from devkit.runtime.tensor_parallel import Parallelize, apply_plan
from devkit.runtime.ties import named_tensors, tied_names

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Blocks = type[nn.Module] | nn.Module | Iterable[type[nn.Module] | nn.Module] | None

# Layers that compute the same under autocast whether their weights arrive in fp32 or in the compute format.
_CAST_BY_AUTOCAST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.LayerNorm)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DDP's and torch.compile's wrappers, whose prefixes no stored name should have."""
    inner = model.module if isinstance(model, DistributedDataParallel) else private.compiled_original(model)
    return model if inner is None else unwrap(inner)


def select_blocks(model: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """The outermost modules that `blocks` names, by class or one by one."""
    if blocks is None:
        return list(find_blocks(model).values())
    wanted: list[object] = [blocks] if isinstance(blocks, type) or not isinstance(blocks, Iterable) else list(blocks)
    for each in wanted:
        if not any(_is_named(module, each) for module in model.modules()):
            what = each.__name__ if isinstance(each, type) else f"such {type(each).__name__}"
            raise Refusal(
                f"blocks= names a layer that the model lacks: it has no {what}. Give the class of the layer that it "
                "repeats, or those layers themselves."
            )
    found: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            if any(_is_named(child, each) for each in wanted):
                found[id(child)] = child
            else:
                visit(child)

    visit(model)
    return list(found.values())


def _is_named(module: nn.Module, wanted: object) -> bool:
    return isinstance(module, wanted) if isinstance(wanted, type) else module is wanted


@dataclass(frozen=True)
class Preparation:
    """How one model is laid out. A copy of a sharded model is laid out by the same."""

    job: Job
    options: PrepareOptions
    layout: Layout
    blocks: list[str]
    parallelize: Parallelize | None
    compute_dtype: torch.dtype

    @property
    def uses_fsdp(self) -> bool:
        """torch's DDP is wrong for tensor-parallel weights, so FSDP replicates those, with shards of one rank."""
        return self.layout.shards > 1 or (self.layout.tp > 1 and self.layout.dp > 1)

    @functools.cached_property
    def mesh(self) -> "DeviceMesh":
        layout = self.layout
        sizes = {"replicate": layout.replicas, "shard": layout.shards, "tp": layout.tp}
        sizes = {axis: size for axis, size in sizes.items() if size > 1 or (axis == "shard" and self.uses_fsdp)}
        return self.job.backend.create_mesh(tuple(sizes.values()), tuple(sizes))

    def run(self, model: nn.Module) -> dict[str, Any] | None:
        """Prepare the model in place, but for DDP's wrapper. Returns what was converted to FP8."""
        if self.uses_fsdp and (scalars := [name for name, weight in model.named_parameters() if not weight.dim()]):
            raise Refusal(f"FSDP cannot cut {scalars[0]}, which has no dimensions. Give it the shape (1,).")
        is_frozen = not any(weight.requires_grad for weight in model.parameters())
        is_plain_ddp = not self.uses_fsdp and self.layout.tp == 1 and not is_frozen
        if self.job.placement.world_size > 1 and not is_plain_ddp:  # DDP does it itself.
            _broadcast_weights(self.job, model)
        weights = None
        if any(tensor.is_meta for tensor in named_tensors(model).values()):
            seed = self.job.cpu_collectives.broadcast(int(torch.randint(2**62, (), device="cpu")))
            weights = meta_init.fresh_weights(model, self.blocks, seed)
        return self._lay_out(model, weights)

    def _lay_out(self, model: nn.Module, weights: meta_init.Weights | None) -> dict[str, Any] | None:
        options, backend, template = self.options, self.job.backend, None
        if self.uses_fsdp:
            with suppress(TypeError, RuntimeError):  # A model that cannot be copied at all can still be trained.
                template = meta_init.meta_copy(model)
        blocks = [model.get_submodule(name) for name in self.blocks]
        dtype = _gather_dtype(model, self.compute_dtype) if self.layout.shards > 1 else torch.float32
        if self.job.placement.world_size > 1:
            synchronise_batch_norm(model)
        if weights is None and self.layout.shards == 1 and self.layout.tp == 1:
            model.to(backend.device)
        fp8 = None if options.fp8 == "off" else self._use_fp8(model, blocks)
        if self.parallelize and self.layout.tp > 1:
            apply_plan(model, self.parallelize, self.mesh["tp"])
            _check_fp8_shards(model)
            if weights is None and not self.uses_fsdp:
                model.to(backend.device)
        if options.compile or options.activation_checkpointing:
            recompute = options.activation_checkpointing
            wrap_blocks(backend, blocks or [model], compile=bool(options.compile), activation_checkpointing=recompute)
        if self.uses_fsdp:
            self._shard(model, blocks, dtype)
        if weights is not None:
            meta_init.fill(model, backend.device, weights)
        if template is not None:  # FSDP refuses to be copied, as for a moving average.
            vars(model)["__deepcopy__"] = functools.partial(self._copy, model, template)
        return fp8

    def _copy(self, model: nn.Module, template: nn.Module, memo: object) -> nn.Module:
        twin = copy.deepcopy(template)
        self._lay_out(twin, named_tensors(model).items())
        for own, original in zip(twin.parameters(), model.parameters(), strict=True):
            own.requires_grad_(original.requires_grad)
        return twin.train(model.training)

    def _use_fp8(self, model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, Any]:
        # The output layer is the one most sensitive to rounding. It is taken to be the last outside the blocks.
        in_blocks = {module for block in blocks for module in block.modules()}
        outside = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in in_blocks]
        ties, head = tied_names(model), outside[-1] if outside else None
        shards = self.layout.shards if self.layout.tp == 1 else 1  # FP8 all-gather needs the shards' shapes.
        details = convert_to_fp8(self.job, model, self.options.fp8, shards=shards, head=head)
        if untied := [names for names in ties if names not in tied_names(model)]:
            fix = f"Use {option('fp8', 'rowwise')}, or {option('dp_mode', 'ddp')}"
            raise Refusal(f"FP8 under FSDP would untie {' and '.join(untied[0])}. {fix}.")
        return details

    def _shard(self, model: nn.Module, blocks: Sequence[nn.Module], dtype: torch.dtype) -> None:
        """Shard with FSDP, with gradients averaged over the ranks as under DDP."""
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        from devkit.runtime.data_parallel import shard

        mesh = self.mesh[("replicate", "shard") if self.layout.replicas > 1 else "shard"]
        shard(model, blocks, mesh, dtype, regather=self.layout.shards > 1)
        for module in model.modules():
            if isinstance(module, FSDPModule) and self.layout.shards > 1:
                module.set_gradient_divide_factor(float(self.layout.dp))
            elif isinstance(module, FSDPModule):  # With shards of one rank, torch would divide by that factor twice.
                module.set_all_reduce_hook(self._average_)
        precompute_fp8_scales_in_forward(model)
        methods = [name for name in ("forward", "generate") if hasattr(model, name)]
        if dtype != torch.float32:  # Its weights now fit its inputs only under autocast, which a caller may leave out.
            autocast = functools.partial(torch.autocast, self.job.backend.device_type, dtype)
            vars(model).update({name: autocast()(getattr(model, name)) for name in methods})
        for module in model.modules():  # Instance norm can keep running statistics too, which DDP takes from rank 0.
            if getattr(module, "track_running_stats", False) and not private.is_batch_norm(module):
                module.register_forward_pre_hook(_broadcast_buffers)
        model.register_forward_hook(_reshard_unless_trained)
        if "generate" in methods:
            register_fsdp_forward_method(model, "generate")
            vars(model)["generate"] = functools.partial(_generate, model, vars(model)["generate"])

    def _average_(self, total: torch.Tensor) -> None:
        total.div_(self.layout.dp)


def _generate(model: Any, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`generate` reaches the root's weights without `forward`, and a rank that ends early must go on gathering."""
    if hasattr(model, "generation_config"):
        kwargs.setdefault("synced_gpus", True)
    vars(model)["is_generating"] = True
    try:
        return generate(*args, **kwargs)
    finally:
        del model.is_generating
        model.reshard()


def _reshard_unless_trained(model: Any, inputs: object, output: object) -> None:
    # FSDP keeps the root's weights gathered for the backward pass. With none, they would outlive the next update.
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
    if not is_trained and "is_generating" not in vars(model):
        model.reshard()


def _broadcast_buffers(module: nn.Module, inputs: object) -> None:
    for buffer in module.buffers(recurse=False):
        dist.broadcast(buffer.data, 0)


def _check_fp8_shards(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        shape = tuple(local(layer.weight).shape) if isinstance(layer, nn.Linear) else ()
        if hasattr(layer, "linear_mm_config") and any(size % FP8_MULTIPLE for size in shape):
            raise Refusal(
                f"FP8 needs multiples of {FP8_MULTIPLE}, but a rank's shard of {name} is {shape}. Use a smaller "
                f"{option('tp')}, or {option('fp8', 'off')}."
            )


@torch.no_grad()
def _broadcast_weights(job: Job, model: nn.Module) -> None:
    """Give every rank the weights of rank 0, one at a time: the device may be too small for the whole model."""
    for tensor in named_tensors(model).values():
        if tensor.numel() and not tensor.is_meta:
            on_device = tensor.detach().to(job.backend.device).contiguous()
            dist.broadcast(on_device, 0)
            tensor.copy_(on_device)


def _gather_dtype(model: nn.Module, compute: torch.dtype) -> torch.dtype:
    """The dtype in which FSDP gathers: the compute format, if every layer is known to take it, or else fp32."""
    with_weights = [module for module in model.modules() if list(module.parameters(recurse=False))]
    return compute if all(type(module) in _CAST_BY_AUTOCAST for module in with_weights) else torch.float32


def branch_generators(group: DataGroup) -> None:
    """Give ranks with different rows different dropout masks. Rank 0 goes on to draw what one process would."""
    backend = group.job.backend
    states = torch.get_rng_state(), backend.rng_state()
    if group.tp > 1:  # Ranks with the same rows need the same masks, however the program has seeded them.
        states = group.job.cpu_collectives.broadcast(states)
        torch.set_rng_state(states[0])
        backend.set_rng_state(states[1])
    if group.rank:
        backend.seed(derive_seed(zlib.crc32(states[0].numpy().data), group.rank))
