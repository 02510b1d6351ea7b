"""Each private name that devkit/run/memory/private.py uses."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from devkit.run.memory import private


def test_a_dispatch_mode_sees_the_operators_of_fake_tensors():
    seen = []

    class Mode(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    with private.FakeTensorMode():
        huge = torch.empty(2**24, 2**24)
        with Mode():
            product = huge @ huge
    assert "aten.mm.default" in seen and product.untyped_storage().nbytes() == 2**50


def test_a_config_names_its_attention():
    for name in ("sdpa", "eager"):
        with torch.device("meta"):
            config = AutoConfig.for_model("llama", num_hidden_layers=1)
            model = AutoModelForCausalLM.from_config(config, attn_implementation=name)
        assert private.uses_sdpa(model.config) == (name == "sdpa")
