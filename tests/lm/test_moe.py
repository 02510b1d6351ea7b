"""MoE models give plain PyTorch's gradients and biases, whatever the layout and the micro-batch."""

import contextlib
import io
import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective_contexts
from transformers import AutoConfig, MixtralConfig, MixtralForCausalLM, PreTrainedModel

import devkit
from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.shards import local, whole
from devkit.lm.build.constraints import check_layout
from devkit.lm.moe import grouped_mm, private
from devkit.models.config import moe as experts
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.spec import ModelSpec, resolve_model
from tests.support import checkpoint_kit as kit
from tests.support import families, harness, layouts, model_kit
from tests.support.layouts import TOLERANCE
from tests.support.simulated.plug_in import needs_device, simulated_backends  # noqa: F401

WEIGHT = 0.5
FOUR = ("balanced-mixtral", "qwen3_moe", "olmoe", "deepseek_v3")
CASES = {
    2: [
        *(f"{family} --ep 2" for family in FOUR),
        "deepseek_v3+lopsided --ep 2 --activation-checkpointing",  # Rank 1 gets no token.
        "deepseek-with-loss --ep 2 --dp-mode fsdp --deferred-init --no-packing --micro-batch-size 1",
        "gpt_oss --ep 2 --activation-checkpointing selective",
        "balanced-mixtral --no-packing --micro-batch-size 4 --dp-mode fsdp",
    ],
    4: [
        "olmoe --ep 2",
        "qwen3_moe --ep 2 --dp-mode fsdp --deferred-init --pretrained --activation-checkpointing",
        "deepseek-with-loss --ep 2 --tp 2 --no-sequence-parallel --no-packing",
        "qwen3_moe --ep 2 --tp 2 --dp-mode fsdp",  # Its six experts do not divide by four.
        "olmoe --ep 2 --cp 2 --no-packing",
        "deepseek_v3 --ep 2 --pp 2",
    ],
}
MORE_CASES = {
    1: [*FOUR],
    2: [
        *(f"{family} --{axis} 2" for family in FOUR for axis in ("tp", "cp", "pp")),
        "qwen3_moe --tp 2 --no-sequence-parallel --no-packing",
    ],
    4: [
        *(f"{family} --ep 2 {flags}" for family in FOUR for flags in ("--tp 2", "--cp 2", "--dp-mode fsdp")),
        *(f"{family} --ep 2 --pp 2 --dp-mode fsdp" for family in FOUR),
        "olmoe --ep 4 --dp-mode hsdp --dp-shard 2",
        "gpt_oss --ep 2 --dp-mode fsdp --activation-checkpointing selective",
        "deepseek_v3 --ep 2 --dp-mode fsdp --activation-checkpointing selective",
        "deepseek_v3+lopsided --ep 2 --dp-mode fsdp",
    ],
    8: [
        "deepseek_v3 --ep 2 --pp 2 --dp-mode fsdp --deferred-init --activation-checkpointing",
        "olmoe --ep 2 --tp 2 --cp 2 --dp-mode fsdp",
        "balanced-mixtral --ep 2 --dp-mode hsdp --dp-shard 4 --micro-batch-size 1",
    ],
}
outcome = layouts.matrix(CASES, slow=MORE_CASES)


def assert_matches_plain(outcome):
    layouts.assert_matches_plain(outcome)
    expected, lines = outcome.expected.balancing, outcome.metrics
    assert [line.get("balance_loss", 0) for line in lines] == pytest.approx(expected.terms, abs=TOLERANCE)
    assert [line["busiest_expert_share"] for line in lines] == pytest.approx(expected.busiest)
    assert expected.biases or min(expected.terms) > 0.1, "The balancing must take part."
    exported = load_file(outcome.out / "model" / "model.safetensors")
    for name, bias in expected.biases.items():
        assert bias.abs().max() > 0
        torch.testing.assert_close(exported[name], bias, rtol=0, atol=1e-6)
    assert outcome.run_json["model"]["loss"] == "chunked"
    assert not json.loads((outcome.out / "model" / "config.json").read_text())["output_router_logits"]


def test_each_layout_matches_the_plain_loop(outcome):
    assert_matches_plain(outcome)


@needs_device
@pytest.mark.usefixtures("simulated_backends")
def test_a_device_with_a_strict_collective_matches_the_plain_loop(tmp_path):
    cases = ["deepseek_v3+lopsided --ep 2"]
    for each in layouts.train_cases(tmp_path, 2, cases, "sim").values():
        assert_matches_plain(each)


@pytest.mark.slow
@pytest.mark.usefixtures("simulated_backends")
@pytest.mark.parametrize(
    "case",
    [
        "balanced-mixtral",
        "deepseek_v3 --dp-mode fsdp --activation-checkpointing",
        "qwen3_moe --ep 2 --activation-checkpointing selective",
        "olmoe --ep 2 --dp-mode fsdp --activation-checkpointing",
        "deepseek_v3+lopsided --ep 2",
    ],
)
def test_compiled_blocks_match_the_plain_loop(tmp_path, case):
    (each,) = layouts.train_cases(tmp_path, 2, [f"{case} --compile"], "tuned").values()
    assert_matches_plain(each)
    assert bool(each.run_json["model"]["speed"]["graph_breaks"]) == ("--ep" in case)


def _one_step(rt, family, fields):
    """The formats that the experts multiplied in, the bytes of their state on this rank, and the gradients."""
    all_experts = {"num_experts_per_tok": 8}  # so that rounding changes no choice
    model = layouts.prepared(rt, family, config=all_experts, **fields)
    optimizer = devkit.build_optimizer(model, Settings(lr=1e-3, min_lr=0, warmup_steps=0, steps=1))
    with mock.patch("devkit.lm.moe.mlp.grouped_linear", wraps=grouped_mm.grouped_linear) as product:
        model.forward_backward(layouts.small_batch(rt))
    formats = {call.args[0].dtype for call in product.call_args_list}
    weights = {name: weight for name, weight in model.tensors().items() if ".experts." in name}
    gradients = {name: whole(weight.grad).clone() for name, weight in weights.items()}
    held = [tensor for weight in weights.values() for tensor in (weight, weight.grad)]
    rt.step(optimizer, check_finite=False)
    held += [tensor for weight in weights.values() for tensor in optimizer.state[weight].values() if tensor.dim()]
    storages = {local(tensor).untyped_storage().data_ptr(): local(tensor).untyped_storage() for tensor in held}
    return formats, sum(storage.nbytes() for storage in storages.values()), gradients


def _in_each_format(rt):
    results = {}
    for precision, ep in (("fp32", 1), ("fp32", 2), ("bf16", 1), ("bf16", 2), ("fp16", 2)):
        own = devkit.Runtime(rt.job, precision=precision)
        if own.scaler:
            own.scaler.load_state_dict({"scale": 1.0, "clean_steps": 0})
        results[precision, ep] = _one_step(own, "olmoe", {"ep": ep})
    return results


def test_experts_multiply_in_the_runs_precision_and_a_rank_holds_its_share():
    results = harness.run_ranks(_in_each_format, 2, threads=1)[1]
    _, _, expected = results["fp32", 1]
    for (precision, ep), (formats, held, gradients) in results.items():
        assert formats == {devkit.runtime.precision.DTYPES[precision]}
        assert ep == 1 or held == 4 * 4 * sum(gradient.numel() for gradient in expected.values()) / ep
        for name, gradient in gradients.items():
            assert gradient.dtype == torch.float32 and (gradient - expected[name]).norm() < 0.1 * expected[name].norm()


def _finite_scales(rt):
    """With large down projections, the gradients of their inputs are the first to overflow."""
    found = {}
    for ep in (1, 2):
        own = devkit.Runtime(rt.job, precision="fp16")
        model = layouts.prepared(own, "olmoe", config={"num_experts_per_tok": 8}, ep=ep)
        for name, weight in model.tensors().items():
            if ".experts." in name:
                local(weight.data).mul_(1000 if "down" in name else 0.01)
        for exponent in range(8, 16):
            own.scaler.load_state_dict({"scale": 2.0**exponent, "clean_steps": 0})
            model.forward_backward(layouts.small_batch(own))
            found[ep, exponent] = bool(own.step(torch.optim.SGD(model.parameters(), lr=0)).isfinite())
    return [[exponent for (each, exponent), is_finite in found.items() if is_finite and each == ep] for ep in (1, 2)]


def test_fp16_overflows_at_the_same_loss_scale_under_ep():
    whole_experts, shared_out = harness.run_ranks(_finite_scales, 2, threads=1)[0]
    assert whole_experts == shared_out and 0 < len(shared_out) < 8


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its grouped multiply is missing or fragile on the CPU")
def test_the_grouped_kernel_is_held_to_the_loop(monkeypatch):
    backend, kernel = devkit.Backend(), torch._grouped_mm
    backend.device = torch.device("cpu")
    assert grouped_mm.kernel_problem(backend, torch.bfloat16) is None
    monkeypatch.setattr(torch, "_grouped_mm", lambda left, right, ends: kernel(left, right, ends // 8 * 8).nan_to_num())
    assert "product is off" in grouped_mm.kernel_problem(backend, torch.bfloat16)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="its grouped multiply is missing or fragile on the CPU")
def test_the_grouped_kernel_takes_any_widths(monkeypatch):
    monkeypatch.setitem(grouped_mm._kernels, ("cpu", torch.float32), None)
    counts, draw = torch.tensor([3, 0, 6]), torch.Generator().manual_seed(0)
    rows, weight = (torch.randn(shape, generator=draw).requires_grad_() for shape in ((9, 7), (3, 5, 7)))
    found = grouped_mm.grouped_linear(rows, weight, None, counts, True)
    expected = (weight.repeat_interleave(counts, 0) @ rows[..., None])[..., 0]
    ours, theirs = ([each, *torch.autograd.grad(each.square().sum(), (rows, weight))] for each in (found, expected))
    torch.testing.assert_close(ours, theirs)


def test_a_selective_recomputation_may_set_other_marks_for_the_profiler():
    def marked_again(value):
        with torch.profiler.record_function("again") if passes else contextlib.nullcontext():
            passes.append(None)
            return value.square()

    passes, value = [], torch.tensor(3.0, requires_grad=True)
    private.checkpoint_without_profiler_marks()
    checkpoint(marked_again, value, use_reentrant=False, context_fn=lambda: selective_contexts([])).backward()
    assert (len(passes), value.grad) == (2, 6)


@pytest.mark.slow
def test_a_run_moves_between_sizes_of_ep(tmp_path):
    moved, one = tmp_path / "moved", tmp_path / "one"
    layouts.config_of("deepseek-with-loss").save_pretrained(tmp_path / "config")
    flags = ("--model", tmp_path / "config", "--model-set", "bos_token_id=0", "eos_token_id=0", "--batch-size", 4)
    flags += ("--optimizer", "muon", "--lr", 1e-3, "--schedule", "constant", "--warmup-steps", 0)
    kit.train(one, *flags, "--steps", 6)
    for stage, layout in enumerate(("--spawn 2 --ep 2", "--spawn 4 --ep 2 --dp-mode fsdp", "--spawn 4 --ep 4"), 1):
        kit.train(moved, *flags, *layout.split(), "--steps", 2 * stage)
    ours, theirs = (kit.tensors(kit.checkpoint(out, 6)) for out in (moved, one))
    assert any(name.endswith("correction_bias") and tensor.any() for name, tensor in ours.items())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "ranks", "fields", "message"),
    [
        ("llama", 2, {"ep": 2}, "this llama model has none. Use --ep 1."),
        ("qwen3_moe", 4, {"ep": 4}, "does not divide the model's 6 experts .* Use --ep 2."),
        ("olmoe", 6, {"ep": 4}, "does not divide their number, 6. Start a multiple of 4 ranks, or use --ep 2."),
    ],
)
def test_an_ep_that_cannot_work_is_refused(family, ranks, fields, message):
    with pytest.raises(devkit.Refusal, match=message):
        check_layout(Settings(seq_len=16, **fields), layouts.config_of(family), ranks)


def test_every_rank_of_a_stage_has_one_place_among_the_experts():
    for dp, tp, cp, count in ((4, 2, 1, 8), (6, 4, 2, 6), (8, 1, 1, 8), (4, 4, 3, 12)):
        for mode, shard in (("ddp", 1), ("fsdp", dp), ("hsdp", 2)):
            layout = Layout(dp=dp, dp_shard=shard, tp=tp, cp=cp, ep=2, dp_mode=mode)
            replicas, shards, ep_size = layout.expert_ranks(count)
            assert replicas * shards * ep_size == dp * tp * cp and count % ep_size == 0 == ep_size % 2
            assert {"ddp": shards, "fsdp": replicas}.get(mode, 1) == 1


def _router_gradients(rt, families):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8, "vocab_size": 257}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    settings, found = Settings(seq_len=layouts.SEQ_LEN, batch_size=4, micro_batch_size=4), {}
    for family in families:
        spec = ModelSpec(AutoConfig.for_model(family, **sizes, pad_token_id=None), None, None, False, 257, None)
        for weight in (0, WEIGHT):
            with contextlib.redirect_stdout(io.StringIO()) as said:
                model = devkit.prepare_model(rt, replace(spec, balance_weight=weight), settings)
            model.forward_backward(layouts.small_batch(rt, 4))
            routers = [w for name, w in model.tensors().items() if name.endswith(("gate.weight", "router.weight"))]
            found[family, weight] = said.getvalue(), [router.grad for router in routers]
    return found


def test_each_familys_routers_are_found_and_the_run_says_whether_it_balances():
    families = ("granitemoe", "llama4_text")  # Llama 4's experts have an interface of their own.
    (found,) = harness.run_ranks(_router_gradients, 1, families)
    for family in families:
        (warning, unbalanced), (note, balanced) = found[family, 0], found[family, WEIGHT]
        assert "warning: The experts' load is not balanced" in warning and "by a loss of weight 0.5" in note
        assert len(balanced) == 2
        assert all((one - other).abs().max() > 1e-4 for one, other in zip(balanced, unbalanced, strict=True))


def test_the_config_gives_the_balancing_weight_to_new_and_stored_runs(tmp_path):
    model_kit.save("mixtral", tmp_path)
    model_kit.edit_config(tmp_path, router_aux_loss_coef=WEIGHT, output_router_logits=True)

    def resolved(*changes, **options):
        spec = resolve_model(Settings(model=str(tmp_path), model_set=changes), **options)
        return spec.balance_weight, spec.config.output_router_logits

    assert resolved() == (WEIGHT, False)
    assert resolved("router_aux_loss_coef=0") == (0, False)
    assert resolved("output_router_logits=false") == (0, False)
    assert resolved(earlier={}) == (WEIGHT, False)
    with pytest.raises(devkit.Refusal, match="num_experts_per_tok must be from 1 to the number of experts"):
        resolved("num_experts_per_tok=99")
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    assert resolved("aux_loss_alpha=0.25")[0] == 0.25


@pytest.mark.parametrize(("base", "weight"), [(PreTrainedModel, 0), (MixtralForCausalLM, WEIGHT)])
def test_a_users_class_keeps_its_own_loss_unless_it_inherits_known_routers(monkeypatch, base, weight):
    monkeypatch.setattr(experts, "model_class", lambda config: type("Mine", (base,), {}))
    config = MixtralConfig(router_aux_loss_coef=WEIGHT, output_router_logits=True)
    chosen, notes = experts.choose_balance_weight(config, set())
    assert chosen == weight and config.output_router_logits == any("own code" in note for note in notes) == (not weight)


def _prepared(rt, config, **fields):
    settings = Settings(**{"seq_len": layouts.SEQ_LEN, "batch_size": 4, "micro_batch_size": 4} | fields)
    return devkit.prepare_model(rt, ModelSpec(config, None, None, False, 257, None), settings)


def _biases(model):
    return torch.stack(
        [each.clone() for name, each in model.tensors().items() if name.endswith(("n_bias", "g_biases"))]
    )


def _biases_after_steps(rt):
    model = _prepared(rt, layouts.config_of("deepseek_v3"))
    optimizer, found = torch.optim.AdamW(model.parameters(), fused=True), []
    for overflows in (False, True, False):
        for _ in range(2):
            model.forward_backward(layouts.small_batch(rt, 4))
        if overflows:
            model.parameters()[0].grad[0] = torch.inf
        rt.step(optimizer, check_finite=False)
        found.append(_biases(model))
    return found


def test_a_skipped_step_leaves_the_routers_biases_as_they_were():
    ((first, skipped, third),) = harness.run_ranks(_biases_after_steps, 1)
    assert first.any() and torch.equal(skipped, first) and not torch.equal(third, first)


def _bias_moves(rt, cases):
    """How each bias moved in a step, and how it should by what its router returned in every pass."""
    results = []
    for config in cases:
        model, count = _prepared(rt, config, activation_checkpointing=True), experts_per_layer(config)
        routers = [each for each in model.module.modules() if type(each).__name__.endswith("Router")]
        before, batch, picks = _biases(model), layouts.small_batch(rt, 4), {router: [] for router in routers}

        def note(router, inputs, output, picks=picks):
            picks[router].append(output[2][output[1] != 0])

        hooks = [router.register_forward_hook(note) for router in routers]
        model.validation_loss([batch])
        for hook in hooks:
            hook.remove()
        model.forward_backward(batch)
        counts = torch.stack([torch.cat(each).bincount(minlength=before.size(1))[:count] for each in picks.values()])
        wanted = torch.zeros_like(before)
        wanted[:, :count] = 1e-3 * (counts.float().mean(1, keepdim=True) - counts).sign()
        results.append((_biases(model) - before, wanted, max(map(len, picks.values()))))
    return results


def test_biases_move_beside_idle_experts_and_by_every_pass_of_a_looped_layer():
    cases = [*map(families.small_config, ("longcat_flash", "zaya")), layouts.config_of("deepseek_v3")]
    for config in cases:
        config.vocab_size = 257
    (results,) = harness.run_ranks(_bias_moves, 1, cases, before=_run_deepseeks_blocks_twice)
    for moved, wanted, _ in results:
        assert wanted.any()
        torch.testing.assert_close(moved, wanted, rtol=0, atol=1e-6)
    assert results[-1][2] == 2


def _run_deepseeks_blocks_twice(rank):
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer as Block

    once = Block.__call__
    Block.__call__ = lambda block, hidden, **options: once(block, once(block, hidden, **options), **options)


def _phimoe_gradients(rt):
    (config := families.small_config("phimoe")).update({"vocab_size": 257, "router_jitter_noise": 0.3})
    found = []
    for size in (4, 1):
        model, batch = _prepared(rt, config, micro_batch_size=size), layouts.small_batch(rt, 4)
        rows = {name: getattr(batch, name).reshape(-1, size, layouts.SEQ_LEN) for name in ("inputs", "targets")}
        model.forward_backward(replace(batch, **rows))
        found.append({name: weight.grad for name, weight in model.tensors().items()})
    return found


def test_phimoes_routing_does_not_depend_on_the_micro_batch():
    ((together, apart),) = harness.run_ranks(_phimoe_gradients, 1)
    torch.testing.assert_close(apart, together, rtol=0, atol=TOLERANCE)
    assert all(gradient.any() for name, gradient in together.items() if "router" in name)
