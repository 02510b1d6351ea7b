"""Training through the real CUDA operators and ProcessGroupNCCL, against plain PyTorch on the CPU."""

import pytest
import torch

from tests.lm import test_moe, test_parity_data, test_parity_model
from tests.optim.test_muon import MUON, assert_matches_plain_muon
from tests.run import test_objectives_parity
from tests.stacks.cuda.kit import NO_PTXAS
from tests.support import layouts, lora_kit


def _eager(*tables):
    ranks = sorted({count for table in tables for count in table if count <= 4})
    return {count: [f"{case} --no-compile" for table in tables for case in table.get(count, ())] for count in ranks}


def _matrix(cases, slow=None, **env):
    return layouts.matrix(cases, slow=slow, backend="cuda", env=NO_PTXAS | env)


AXES = {
    2: [
        "llama --graphs",
        "gpt2 --shard-optimizer",
        "qwen2+masked+frozen --no-graphs --no-packing",
        "qwen3 --dp-mode fsdp --deferred-init --pretrained --activation-checkpointing",
        "gpt2 --tp 2",
        "mistral --cp 2",
        "three-heads --cp 2",
        "deep --pp 2 --pp-schedule interleaved",
        "llama --pp 2 --pp-schedule zero-bubble",
    ],
    4: ["llama --dp-mode hsdp --dp-shard 2", "llama --tp 2 --pp 2", "llama --cp 2 --dp-mode fsdp"],
}
COMPILED = {
    2: ["llama", "gpt2 --pp 2 --activation-checkpointing", "llama --pp 2", "gpt2 --tp 2"],
    4: ["llama --tp 2 --cp 2 --dp-mode fsdp"],
}
layout = _matrix(_eager(AXES), slow=_eager(test_parity_data.CASES, test_parity_model.CASES))
compiled = _matrix({}, slow=COMPILED)
# A T4 loops over its experts. The other GPUs have a Triton kernel for fp32, which is slow to interpret.
EXPERTS = _eager({2: ["qwen3_moe --ep 2", "deepseek_v3+lopsided --ep 2"]})
moe = _matrix(EXPERTS, slow=_eager(test_moe.CASES), NULL_GPU="T4")
moe_in_one_kernel = _matrix({}, slow=EXPERTS)
muon = _matrix(_eager({2: [f"llama {MUON}", f"qwen3 {MUON} --dp-mode fsdp"]}))


def test_each_layout_matches_the_plain_loop(layout):
    layouts.assert_matches_plain(layout)
    assert layout.run_json["backend"]["collective"] == "nccl"
    assert layout.run_json["model"]["speed"]["graphs"] or not layout.run_json["settings"]["graphs"]
    assert layout.run_json["model"]["speed"]["overlap"] == layout.run_json["model"]["sequence_parallel"]


def test_compiled_blocks_match_the_plain_loop(compiled):
    layouts.assert_matches_plain(compiled)
    assert compiled.run_json["model"]["speed"]["compile"]


def test_experts_match_the_plain_loop(moe):
    test_moe.assert_matches_plain(moe)


def test_experts_in_the_grouped_kernel_match_the_plain_loop(moe_in_one_kernel):
    test_moe.assert_matches_plain(moe_in_one_kernel)
    assert moe_in_one_kernel.run_json["model"]["speed"]["grouped_experts"]


def test_muon_matches_the_plain_loop(muon):
    assert_matches_plain_muon(muon)


HALF = ["wide --precision bf16 --graphs", "mistral --precision bf16 --cp 2", "unrouted-mixtral --precision bf16"]
bf16 = _matrix(
    _eager({2: [*HALF, "wide --precision bf16 --tp 2"]}),
    slow=_eager({4: ["wide --precision bf16 --tp 2 --dp-mode fsdp"]}),
)
fp16 = _matrix(
    _eager({2: ["llama --precision fp16", "gpt2 --precision fp16 --dp-mode fsdp"]}),
    slow=_eager({2: ["unrouted-mixtral --precision fp16 --ep 2"], 4: ["gpt2 --precision fp16 --tp 2 --dp-mode fsdp"]}),
    NULL_GPU="T4",
)


def assert_follows_plain(outcome, tolerance):
    assert 1e-4 < layouts.first_gradient_gap(outcome) < tolerance
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(outcome.expected.losses, rel=tolerance / 20)


def test_bf16_on_the_fused_kernels_follows_the_plain_loop(bf16):
    assert_follows_plain(bf16, 8e-2)
    speed = bf16.run_json["model"]["speed"]
    assert speed["attention_kernel"] and speed["checked"]


@pytest.mark.slow
def test_sinks_in_compiled_blocks_follow_the_plain_loop(tmp_path, monkeypatch):
    """FlexAttention needs heads of 16. Each token takes both experts, so that rounding changes no choice."""
    changes = {"head_dim": 16, "num_local_experts": 2, "num_hidden_layers": 2, "router_aux_loss_coef": 0.0}
    monkeypatch.setitem(layouts.FAMILIES, "sinks", ("gpt_oss", layouts.FAMILIES["gpt_oss"][1] | changes))
    (outcome,) = layouts.train_cases(tmp_path, 1, ["sinks --precision bf16"], "cuda", env=NO_PTXAS).values()
    assert_follows_plain(outcome, 8e-2)
    assert all(outcome.run_json["model"]["speed"][path] for path in ("compile", "attention_kernel", "grouped_experts"))


@pytest.mark.slow
def test_soft_caps_in_compiled_blocks_follow_the_plain_loop(tmp_path, monkeypatch):
    kind, config = layouts.FAMILIES["capped"]
    monkeypatch.setitem(layouts.FAMILIES, "capped", (kind, config | {"head_dim": 16, "num_hidden_layers": 2}))
    (outcome,) = layouts.train_cases(tmp_path, 1, ["capped --precision bf16"], "cuda", env=NO_PTXAS).values()
    assert_follows_plain(outcome, 8e-2)
    assert all(outcome.run_json["model"]["speed"][path] for path in ("compile", "attention_kernel"))


def test_fp16_on_a_t4_follows_the_plain_loop(fp16):
    assert_follows_plain(fp16, 1e-2)
    assert "T4" in str(fp16.run_json["backend"]) and fp16.metrics[0]["loss_scale"] > 1


FP8 = "--precision bf16 --fp8"
fp8 = _matrix(
    _eager({2: [f"wide {FP8} tensorwise --dp-mode {mode}" for mode in ("ddp", "fsdp")]}),
    slow={
        1: [f"wide {FP8} tensorwise --no-activation-checkpointing", f"wide {FP8} rowwise"],
        2: [
            f"wide {FP8} tensorwise --dp-mode fsdp",
            f"wide {FP8} tensorwise --graphs",
            f"wide {FP8} tensorwise --pp 2",
            f"wide {FP8} rowwise --tp 2",
            f"wide {FP8} tensorwise --tp 2 --sequence-parallel",
        ],
    },
)


def test_fp8_rounds_but_follows_the_plain_loop(fp8):
    ours, theirs = (
        torch.cat([g[name].flatten() for name in fp8.last]) for g in (fp8.gradients[0], fp8.expected.gradients[0])
    )
    assert 0.06 < (ours - theirs).norm() / theirs.norm() < 0.5
    assert [line["loss"] for line in fp8.metrics] == pytest.approx(fp8.expected.losses, rel=0.02)
    assert fp8.run_json["model"]["speed"]["graphs"] or not fp8.run_json["settings"]["graphs"]
    assert (fp8.run_json["fp8"]["level"], fp8.run_json["fp8"]["converted"]) == ("native", 21)


def test_fp8_under_fsdp_leaves_frozen_weights_frozen(tmp_path):
    flags = f"{FP8} tensorwise --dp-mode fsdp --no-compile"
    (found,) = layouts.train_cases(tmp_path, 2, [f"wide+frozen {flags}"], "cuda").values()
    moved = {name for name, weight in found.last.items() if not torch.equal(weight, found.first[name])}
    assert moved == found.expected.gradients[0].keys() < found.last.keys()


def test_lora_matches_plain_peft(tmp_path):
    cases = _eager({2: ["llama", "llama --dp-mode fsdp --deferred-init", "gpt2 --tp 2"]})[2]
    fp8_case = "wide --fp8 tensorwise --dp-mode fsdp --no-compile"
    *exact, rounded = lora_kit.train_cases(tmp_path, 2, [*cases, fp8_case], "cuda").values()
    for outcome in exact:
        lora_kit.assert_matches_peft(outcome)
    assert [line["loss"] for line in rounded.metrics] == pytest.approx(rounded.expected.losses, rel=0.02)


@pytest.mark.slow
def test_dpo_and_distillation_match_plain_pytorch(tmp_path):
    cases = ["dpo llama --no-compile", "distill llama,larger-gemma2 --dp-mode fsdp --no-compile"]
    test_objectives_parity._check(tmp_path, 2, cases, backend="cuda", env=NO_PTXAS)


def test_ranks_that_share_a_gpu_match_the_plain_loop(tmp_path):
    cases, one_gpu = ["llama --dp-mode fsdp --no-compile"], {"CUDA_VISIBLE_DEVICES": "0"}
    for outcome in layouts.train_cases(tmp_path, 2, cases, "cuda", share_device=True, env=one_gpu).values():
        layouts.assert_matches_plain(outcome)
