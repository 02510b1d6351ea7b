"""Each private name in devkit/models/private.py, so that an upgrade that changes one fails here."""

import torch
from transformers import GenerationConfig

from devkit.models import private
from devkit.models.weights.build import empty_model
from tests.support import layouts, plain


def test_parameters_buffers_and_non_persistent_buffers_set():
    (norm := torch.nn.BatchNorm1d(1)).register_buffer("unsaved", torch.ones(1), persistent=False)
    parameters, buffers = private.tensor_tables(norm)
    assert parameters["weight"] is norm.weight and buffers["unsaved"] is norm.unsaved
    assert private.is_unsaved(norm, "unsaved") and not private.is_unsaved(norm, "running_mean")


def test_torch_dispatch_mode():
    class Name(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return torch.tensor(func is torch.ops.aten.neg.default)

    one = torch.ones(())
    with Name():
        found = -one
    assert found.dtype == torch.bool and found


def test_is_hf_initialized():
    model = plain.load(layouts.config_of("mistral"), layouts.first_weights("mistral"))
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for is_done in (True, False):
        for module in model.modules():
            private.mark_initialised(module, is_done)
        model.initialize_weights()
        assert model.lm_head.weight.any() != is_done


def test_keep_in_fp32_modules_strict_can_record_outputs_and_apply_gate():
    assert "e_score_correction_bias" in private.fp32_modules(empty_model(layouts.config_of("deepseek_v3")))
    model = empty_model(layouts.config_of("mixtral"))
    assert dict(private.declared_routers(model)) == {layer.mlp.gate: 0 for layer in model.model.layers}
    gated = private.apply_gate(model.model.layers[0].mlp.experts, torch.tensor([[1.0, 3.0]]))
    assert gated == 3 * torch.nn.functional.silu(torch.tensor(1.0))


def test_from_model_config():
    generation = GenerationConfig.from_model_config(layouts.config_of("llama"))
    assert generation._from_model_config
    private.detach_from_model_config(generation)
    assert not generation._from_model_config
