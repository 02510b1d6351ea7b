"""Builds a transformers model, with or without its weights. They are fp32, but for some that LoRA freezes."""

import copy
import itertools
from collections.abc import Callable

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.seeds import derive_seed
from devkit.models.config.architecture import auto_class
from devkit.models.config.hub import weights_folder
from devkit.models.config.multimodal import freeze_other_modalities
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.frozen import downcast_frozen_weights
from devkit.models.weights.init import (
    IncompleteInitialisation,
    Weights,
    fresh_buffers,
    fresh_weights,
    require_no_stray_tensors,
)
from devkit.models.weights.load import stored_weights, unfitting_weights, untied_weights
from devkit.models.weights.weight_files import WeightFiles, unreadable_weights
from devkit.runtime.runtime import Runtime
from devkit.runtime.ties import assign_tensor, named_tensors, tied_names, ties_kept


def _construct(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    try:
        return auto_class(config).from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    except ImportError as error:
        raise Refusal(
            f"This {config.model_type} model needs another package: {' '.join(str(error).split())}"
        ) from error
    except (KeyError, TypeError, RuntimeError) as error:
        raise Refusal(
            f"transformers cannot build this {config.model_type} model: {error!r}. Check the values in its config "
            "and in --model-set."
        ) from error


def empty_model(config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """The model on the meta device: shapes, and no memory."""
    with torch.device("meta"):
        return _construct(config, trust_remote_code)


def template_of(spec: ModelSpec) -> PreTrainedModel:
    """`empty_model`, in which only the weights that the run trains require gradients."""
    return freeze_other_modalities(empty_model(spec.config, spec.trust_remote_code))


def initial_model(rt: Runtime, spec: ModelSpec, settings: Settings, *, frozen: bool = False) -> PreTrainedModel:
    """What a run lays out: the whole model, or under --deferred-init its template. Call it on every rank."""
    downcasts = bool(settings.lora_rank or (frozen and settings.pretrained)) and rt.dtype == torch.bfloat16
    if settings.deferred_init:
        return downcast_frozen_weights(template_of(spec), spec) if downcasts else template_of(spec)
    if downcasts:
        return _downcast_model(spec)
    return whole_model(spec, pretrained=settings.pretrained, seed=settings.seed, rt=rt)


def whole_model(spec: ModelSpec, *, pretrained: bool, seed: int, rt: Runtime | None = None) -> PreTrainedModel:
    """The model with all its weights, in host memory. With `rt` the ranks share the work, and all must call it."""
    return freeze_other_modalities(_pretrained_model(spec) if pretrained else _fresh_model(spec, seed, rt))


def pretrained_weights(
    template: PreTrainedModel, spec: ModelSpec, wanted: Callable[[str], bool] = lambda name: True
) -> Weights:
    return itertools.chain(fresh_buffers(template), stored_weights(template, spec, wanted))


def _copied_weights(spec: ModelSpec) -> Weights:
    return ((name, mapped.clone()) for name, mapped in pretrained_weights(template_of(spec), spec))


def _fresh_model(spec: ModelSpec, seed: int, rt: Runtime | None) -> PreTrainedModel:
    template, model = (empty_model(spec.config, spec.trust_remote_code) for _ in range(2))
    try:
        return _filled(model, fresh_weights(template, seed, rt=rt, keeps_all=True))
    except IncompleteInitialisation:
        # Its constructor does part of the work, so it has to run whole. The result still depends on the seed alone.
        torch.default_generator.manual_seed(derive_seed(seed, "model"))
        return _construct(spec.config, spec.trust_remote_code)


def _filled(model: PreTrainedModel, weights: Weights) -> PreTrainedModel:
    """The model, which was on the meta device, with these weights as its own."""
    empties = named_tensors(model)
    with ties_kept(model):
        for name, tensor in weights:
            if (empty := empties.pop(name, None)) is None:
                continue
            if tensor.device.type != "cpu" or tensor.dtype != empty.dtype or not tensor.is_contiguous():
                # Zeros, because all threads then share the cost of touching new memory.
                tensor = torch.zeros(empty.shape, dtype=empty.dtype).copy_(tensor)
            is_parameter = isinstance(empty, nn.Parameter)
            assign_tensor(model, name, nn.Parameter(tensor, empty.requires_grad) if is_parameter else tensor)
    if empties:
        raise IncompleteInitialisation(next(iter(empties)))
    return model


def _pretrained_model(spec: ModelSpec) -> PreTrainedModel:
    source = str(spec.source)
    if spec.grown_from or spec.quantisation or WeightFiles(source).has_8_bit_weights:
        return _converted_model(spec)
    options = {"dtype": torch.float32, "trust_remote_code": spec.trust_remote_code, "ignore_mismatched_sizes": True}
    # Kernels are code from the Hub, and each `train()` and `eval()` would put them in place of our layers' `forward`.
    options["use_kernels"] = False
    try:
        model, report = auto_class(spec.config).from_pretrained(
            weights_folder(source), config=copy.deepcopy(spec.config), output_loading_info=True, **options
        )
    except Exception as error:
        raise unreadable_weights(source, error) from error
    # transformers would fill these with random numbers and go on.
    if lacking := sorted(report["missing_keys"]) + sorted(key for key, *_ in report["mismatched_keys"]):
        raise unfitting_weights(spec, lacking)
    ties = tied_names(model)
    if untied := [names for names in tied_names(empty_model(spec.config, spec.trust_remote_code)) if names not in ties]:
        raise untied_weights(spec, untied[0])
    return with_own_memory(model).train()


def with_own_memory(model: PreTrainedModel) -> PreTrainedModel:
    """The model, with a copy of each weight. transformers maps its files, and writing to those would change it."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    return model


def _downcast_model(spec: ModelSpec) -> PreTrainedModel:
    """The model with frozen weights in bf16. They are read one by one, so that the fp32 model never exists."""
    model = downcast_frozen_weights(template_of(spec), spec)
    try:
        require_no_stray_tensors(model)
        return _filled(model, _copied_weights(spec))
    except IncompleteInitialisation:
        return downcast_frozen_weights(whole_model(spec, pretrained=True, seed=0), spec)


def _converted_model(spec: ModelSpec) -> PreTrainedModel:
    """The model whose weights have to be dequantised or grown, which `from_pretrained` does not do."""
    try:
        return _filled(template_of(spec), _copied_weights(spec))
    except IncompleteInitialisation as unset:
        raise Refusal(
            f"The weights of {spec.source} cannot be dequantised or given new tokens, because only the model's "
            f"constructor sets {unset}. Do that with transformers, save the model, and give --model its folder."
        ) from None
