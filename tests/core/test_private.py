"""Each private name of torch and torchao in devkit/core/private.py, so that an upgrade that changes one fails here."""

import pytest
import torch
from torch import nn

from devkit.core import private


def test_pytree_tree_map_only():
    assert private.map_tensors(len, {"a": (torch.ones(3), "text")}) == {"a": (3, "text")}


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
