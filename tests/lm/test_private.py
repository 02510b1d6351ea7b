"""Each private name of torch and transformers that the layer uses still does what it did."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from devkit.lm import private


def test_hooks_are_counted_and_stripped():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    norm = module[0]
    for register in (norm.register_forward_hook, norm.register_forward_pre_hook, norm.register_full_backward_hook):
        register(print)
    norm.weight.register_hook(print)
    norm.weight.register_post_accumulate_grad_hook(print)
    assert private.module_hook_count(norm) == 3
    assert (private.gradient_hook_count(norm.weight), private.gradient_hook_count(norm.bias)) == (2, 0)
    with torch.nn.modules.module.register_module_forward_hook(len), norm.register_full_backward_pre_hook(print):
        assert sorted(hook.__name__ for hook in private.hooks_of(norm)) == ["len", *["print"] * 6]
    private.strip_module(norm)
    assert not module.state_dict() and private.module_hook_count(norm) == 1
    private.strip_module(module)
    assert not list(module.children())


def test_tensors_are_copied_together_and_found_in_nests():
    targets = [torch.zeros(2, dtype=torch.bfloat16)]
    private.copy_all(targets, [torch.ones(2)])
    assert private.tree_leaves({"a": (targets,)})[0].tolist() == [1, 1]
    assert private.tree_map_only(torch.Tensor, len, (targets, None)) == ([2], None)


def test_a_group_is_looked_up_by_its_name():
    with pytest.raises(RuntimeError, match="no such group"):
        private.group_named("no such group")


def test_views_are_told_apart_and_groups_are_multiplied():
    left, right = torch.ones(16, 8), torch.ones(2, 8, 8).cumsum(0)
    assert private.is_view(left[:1]) and not private.is_view(left)
    if torch.__version__ >= "2.9":  # Before that it has no kernel for the CPU.
        ends = torch.tensor([4, 16], dtype=torch.int32)
        assert private.grouped_mm(left, right, ends)[:, 0].tolist() == [8] * 4 + [16] * 12


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="older versions may have no kernel for the CPU")
def test_fp8_matrices_are_multiplied_with_their_factors():
    ones, two, three = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.tensor(2.0), torch.tensor(3.0)
    assert private.scaled_mm(ones, ones.T, two, three, torch.bfloat16, fast=False).eq(96).all()


def test_the_insides_of_torchaos_weights():
    from torchao.float8 import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    master, scale = torch.tensor([-2.0, 1]), torch.tensor(4.0)
    shard = WeightWithDynamicFloat8CastTensor(master, LinearMMConfig(), torch.float8_e4m3fn, scale)
    assert private.fp8_master_and_scale(shard) == (master, scale)
    gathered, _ = shard.fsdp_post_all_gather(*shard.fsdp_pre_all_gather(None), torch.float32)
    values, found = private.fp8_values_and_scale(gathered)
    assert (values.float().tolist(), found) == ([-8, 4], 4)


def test_a_stored_matrix_keeps_its_values(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    matrix = torch.arange(6.0).view(2, 3)
    assert torch.equal(private.stored(matrix), matrix)


def test_the_compilers_limit_and_error():
    with private.recompile_limit(63):
        assert torch._dynamo.config.recompile_limit == 63
    with pytest.raises(private.CompileError):
        torch.compile(lambda x: x + 1, backend=lambda *args: 1 / 0)(torch.ones(1))


def test_one_graph_serves_any_number_of_marked_rows():
    graphs = []
    doubled = torch.compile(lambda x: x * 2, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    assert [doubled(private.mark_rows_dynamic(torch.ones(rows, 2))).sum() for rows in (3, 5)] == [12, 20]
    assert len(graphs) == 1


def test_the_attention_function_is_chosen_through_the_config():
    config = LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    model = LlamaForCausalLM(config)
    assert private.set_attention_implementation(model.config, "no such function") == "sdpa"
    with pytest.raises(KeyError, match="no such function"):
        model(torch.zeros(1, 2, dtype=torch.long))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_replaced_call_skips_the_modules_hooks(is_compiled):
    module = torch.nn.Identity()
    if is_compiled:
        module.compile(backend="eager")
    module.register_forward_hook(lambda module, args, output: output + 1)
    undo = private.replace_call(module, lambda value: -value)
    assert module(2) == -2
    undo()
    assert module(2) == 3
