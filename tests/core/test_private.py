"""Each private name of torch, torchao and transformers in devkit/core/private.py, so that an upgrade fails here."""

import pytest
import torch
from torch import nn

from devkit.core import private
from tests.support import harness


def test_pytree_tree_map_only():
    assert private.map_tensors(len, {"a": (torch.ones(3), "text")}) == {"a": (3, "text")}


def _gathered_weights(rt):
    model = rt.prepare(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, bias=False)), dp_mode="fsdp", blocks=())
    assert private.is_fsdp_unit(model) and not private.is_fsdp_unit(model[0]) and not private.gathered_weights(model)
    model(torch.ones(1, 2))
    assert [(index, id(leaf)) for index, leaf in private.gathered_weights(model)] == [
        *enumerate(map(id, model.parameters()))
    ]


def test_fsdps_state_and_unsharded_parameters():
    harness.run_ranks(_gathered_weights, 2)


def test_pytree_tree_map():
    assert private.map_leaves(str, {"a": (1, None)}) == {"a": ("1", "None")}


def test_functional_losses_look_up_their_operators(monkeypatch):
    for name in ("cross_entropy_loss", "nll_loss_nd"):
        monkeypatch.setattr(torch._C._nn, name, getattr(torch._C._nn, name))
    private.wrap_loss_operators(lambda operator: lambda logits, target, *options: options)
    logits, target = torch.ones(1, 2), torch.tensor([0])
    assert nn.CrossEntropyLoss(label_smoothing=0.5)(logits, target) == (None, 1, -100, 0.5)
    assert nn.NLLLoss(reduction="none")(logits, target) == (None, 0, -100)


def test_are_functorch_transforms_active():
    assert torch.func.grad(lambda x: x * private.is_in_func_transform())(torch.ones(())) == 1
    assert not private.is_in_func_transform()


def test_autograd_nodes_metadata_and_call_and_a_views_base():
    row = torch.ones(2, 3, requires_grad=True)[1]
    assert private.view_base(row).shape == (2, 3) and private.output_shapes(row.grad_fn) == [[3]]
    assert private.call_node((row.sum() / 4).grad_fn, [torch.ones(())])[0] == 0.25


@pytest.mark.parametrize("divisor", [4, 0.5, torch.tensor(4), torch.tensor(4.0).half(), torch.tensor(4.0).double()])
def test_a_divisions_saved_other(divisor):
    found = private.divisor_of((torch.ones((), requires_grad=True) / divisor).grad_fn)
    assert found == divisor and type(found) is type(divisor)


def test_ddp_sink():
    assert nn.parallel.distributed._DDPSink._backward_cls.__name__ == "_DDPSinkBackward"


def test_batch_norm_base_class():
    assert private.is_batch_norm(nn.SyncBatchNorm(1)) and not private.is_batch_norm(nn.InstanceNorm1d(1))


def test_tensor_version():
    assert private.count_writes(torch.empty(1, device="meta").zero_()) == 1


def test_transformers_is_hf_initialized():
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=0, n_embd=2, n_head=1, vocab_size=2))
    assert model.wte._is_hf_initialized
    private.forget_initialisation(model)
    assert not hasattr(model.wte, "_is_hf_initialized")


def test_foreach_div():
    private.foreach_div_(tensors := [torch.tensor(6.0)], torch.tensor(2.0))
    assert tensors == [3]


@pytest.mark.parametrize("fused", [True, False])
def test_step_supports_amp_scaling(fused):
    assert private.takes_grad_scale(torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=fused)) == fused


def test_orig_mod():
    assert private.compiled_original(torch.compile(layer := nn.Linear(1, 1), backend="eager")) is layer
    assert private.compiled_original(layer) is None


def test_operator_schema():
    assert "dropout_p" in private.argument_names(torch.ops.aten.scaled_dot_product_attention.default)


def test_dynamo_errors_and_configs():
    assert all(issubclass(error, Exception) for error in private.compiler_errors())
    private.configure_compiler()  # torch refuses to set an option that it lacks.
    assert not torch._dynamo.config.optimize_ddp and torch._dynamo.config.recompile_limit >= 16


def test_aggressive_recomputation_and_joint_custom_post_pass():
    graphs = []
    with private.aggressive_recomputation(graphs.append, __file__):
        assert torch._functorch.config.aggressive_recomputation
        torch._inductor.config.joint_custom_post_pass("graph")
        assert torch._inductor.config.joint_custom_post_pass.uuid()
    assert graphs == ["graph"] and not torch._functorch.config.aggressive_recomputation


def test_torchaos_all_gather_wrapper():
    from torchao.float8 import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    shard = WeightWithDynamicFloat8CastTensor(master := torch.tensor([-2.0, 1]), LinearMMConfig(), torch.float8_e4m3fn)
    weight = torch.empty(0)
    weight._local_tensor = shard
    assert private.fp8_master_weight(shard) is master and private.fp8_gathered_shard(weight) is shard
    assert "_local_tensor" in torch.distributed.tensor.DTensor.__slots__
    private.set_fp8_scales([shard], lambda largest: largest.mul_(2))
    assert shard._precomputed_scale == 448 / 4
