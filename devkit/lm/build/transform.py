"""A user's change to the model before it is laid out, and the refusal of one that would not be trained rightly."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.func import functional_call
from transformers import PreTrainedModel

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.fingerprint import sample_weight
from devkit.core.seeds import derive_seed
from devkit.launchers.cpu_collectives import first_problem
from devkit.lm.amp.mixed_precision import is_plain
from devkit.lm.attention.interface import AttentionContext, use_shared_attention
from devkit.lm.plans.plan import Plan
from devkit.runtime.runtime import Runtime
from devkit.runtime.ties import named_tensors

Transform = Callable[[PreTrainedModel], object]


def apply_transform(
    rt: Runtime, model: PreTrainedModel, transform: Transform, settings: Settings, plan: Plan | None
) -> list[str]:
    """Run the transform. Returns the names of the stored tensors that it has added, removed, untied or reshaped.

    If there are none, but the model computes something else with the same tensors, that is ["forward"].
    """
    if settings.lora_rank:
        raise Refusal(
            "Under --lora-rank a checkpoint holds only the adapters, so the changes of this recipe's transform would "
            "be lost. Drop --lora-rank, or save the transformed model and give --model its folder."
        )
    if settings.deferred_init:
        raise Refusal("A transform needs the weights, which --deferred-init makes later. Use --no-deferred-init.")
    before = _stored_shapes(model)
    plain = copy.deepcopy(model, {id(tensor): tensor for tensor in _stored_tensors(model).values()})  # It shares them.
    rt.backend.seed(derive_seed(settings.seed, "transform"))
    with rt.suspend_watchdog():
        result = transform(model)
    if isinstance(result, nn.Module) and result is not model:
        raise Refusal(
            f"The transform returned a {type(result).__name__}, which would not be used. Change the model in place, "
            "and return None."
        )
    after = _stored_shapes(model)
    changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    _check_weights(rt, model)
    is_another = not changed and _computes_otherwise(model, plain)  # first, since `_mixes_positions` replaces attention
    if plan is not None and settings.tp > 1:
        _check_tensor_parallel(model, plan, changed)
    if plan is not None and (flag := _flag_that_parts_positions(settings)):
        filters = [name for name in changed if len(after.get(name, ())) > 2]
        if (settings.cp > 1 and filters) or _mixes_positions(model, changed):
            raise Refusal(
                f"The transform {f'adds {filters[0]}, which' if filters else 'adds something that'} may mix positions "
                f"outside attention, or depend on their number, and {flag}."
            )
    return ["forward"] if is_another else changed


@torch.no_grad()
def _computes_otherwise(model: PreTrainedModel, plain: PreTrainedModel) -> bool:
    """Whether the plain model, given this one's stored tensors as an export gives them, has other logits."""
    inputs = {"input_ids": _some_tokens(model, torch.Generator().manual_seed(0))[None], "use_cache": False}
    with _evaluating(model), suppress(Exception):  # A hook that only watches may need the device, or a step.
        expected = functional_call(plain.eval(), _stored_tensors(model), (), inputs).logits
        return not torch.allclose(model(**inputs).logits, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return False


def _some_tokens(model: PreTrainedModel, generator: torch.Generator) -> torch.Tensor:
    return torch.randint(model.get_input_embeddings().weight.size(0), (16,), generator=generator)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _flag_that_parts_positions(settings: Settings) -> str | None:
    if settings.cp > 1:
        return "--cp gives them to different ranks. Use --cp 1, with --dp-mode fsdp to save memory"
    if settings.tp > 1 and settings.sequence_parallel:
        return "sequence parallelism gives them to different ranks. Use --no-sequence-parallel"
    return "packed documents would see each other. Use --no-packing" if settings.document_attention else None


@torch.no_grad()
def _mixes_positions(model: PreTrainedModel, changed: list[str]) -> bool:
    """Whether a row gets other logits whole than in pieces, once attention is made to keep to each token's own."""

    def own_token(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: object) -> torch.Tensor:
        key, value = (part.repeat_interleave(query.size(1) // part.size(1), 1) for part in (key, value))
        return value + (query * key).tanh()

    vars(own_token)["takes_caps_and_sinks"] = True
    generator, tensors = torch.Generator().manual_seed(0), named_tensors(model)
    tokens = _some_tokens(model, generator)
    # New weights often begin at zero, where they would hide what they do once trained.
    new = {name: tensors[name] for name in changed if name in tensors and tensors[name].is_floating_point()}
    noisy = {name: each + torch.randn(each.shape, generator=generator) * 0.1 for name, each in new.items()}
    use_shared_attention(model, AttentionContext(backend=CpuBackend(), groups_heads=False, kernel=own_token))
    with _evaluating(model):
        whole, pieces = (
            functional_call(
                model, noisy, (tokens.view(shape),), {"position_ids": torch.arange(16).view(shape), "use_cache": False}
            ).logits.flatten(0, 1)
            for shape in ((1, 16), (8, 2))
        )
    # Not any token: rounding can tip a router's choice.
    return int(((whole - pieces).norm(dim=1) > 1e-4 * whole.norm(dim=1)).sum()) > 2


def _stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict().keys()
    return {name: tensor for name, tensor in named_tensors(model).items() if name in stored}


def _stored_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in _stored_tensors(model).items()}


def _check_weights(rt: Runtime, model: nn.Module) -> None:
    weights = dict(model.named_parameters())
    if not any(weight.requires_grad for weight in weights.values()):
        raise Refusal("The transform has frozen every weight, so there is nothing to train. Leave some trainable.")
    for name, weight in weights.items():
        if weight.dtype != torch.float32 or weight.is_meta:
            raise Refusal(
                f"The transform has made {name} a {weight.dtype} tensor on {weight.device}. Make it an fp32 tensor on "
                "the CPU: --precision chooses the format of the arithmetic."
            )
    own = {
        name: (weight.shape, weight.requires_grad, sample_weight(weight.detach().cpu()) if weight.numel() else [])
        for name, weight in weights.items()
    }
    first = rt.broadcast(own)
    unequal = [name for name in sorted(own.keys() | first.keys()) if not _agree(own.get(name), first.get(name))]
    if found := first_problem(rt, next(iter(unequal), None)):
        rank, name = found
        raise Refusal(
            f"After the transform, {name} differs between rank 0 and rank {rank}. Do the same on every rank, "
            "and draw random numbers from torch's generator, which is seeded for it."
        )


def _agree(own: Any, other: Any) -> bool:
    if own is None or other is None or own[:2] != other[:2]:
        return False
    return torch.allclose(torch.tensor(own[2]), torch.tensor(other[2]), rtol=1e-4, atol=1e-5, equal_nan=True)


def _can_be_cut(layer: nn.Module, kind: type) -> bool:
    """Whether --tp can shard the layer. An embedding may be a family's own subclass, such as Gemma's scaled one."""
    return isinstance(layer, kind) and is_plain(layer, type(layer) if kind is nn.Embedding else kind)


def _check_tensor_parallel(model: PreTrainedModel, plan: Plan, changed: list[str]) -> None:
    """Refuse a change among the layers that --tp cuts: nothing tells whether it sees all features or some."""
    names = {module: name for name, module in model.named_modules()}
    cut = {names[model.get_input_embeddings()]: nn.Embedding, names[model.get_output_embeddings()]: nn.Linear}
    regions = list(cut)
    for index, block in enumerate(plan.blocks_of(model)):
        for name in (*plan.within(block).columns, *plan.within(block).rows):
            cut[f"{plan.blocks}.{index}.{name}"] = nn.Linear
            regions.append(f"{plan.blocks}.{index}.{name.rpartition('.')[0] or name}")
    modules, inside = dict(model.named_modules()), tuple(f"{region}." for region in regions)
    touched = [name for name, kind in cut.items() if name not in modules or not _can_be_cut(modules[name], kind)]
    touched += [name for name in changed if name.startswith(inside) and name.rpartition(".")[0] not in cut]
    if touched:
        raise Refusal(
            f"The transform changes {touched[0]}, among the layers that --tp cuts. Use --tp 1, with --dp-mode fsdp or "
            "--pp to save memory."
        )
