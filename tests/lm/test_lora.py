"""LoRA under each layout, against plain peft, and with --quantize against peft on bitsandbytes' own layers."""

import pytest
import torch

from tests.support import layouts
from tests.support import lora_kit as kit
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_backends")

NF4, EXPERTS = "--quantize nf4", "--lora-targets all-linear experts"

# Each launch is its ranks, its backend, and its cases.
LAUNCHES = {
    "one": (1, "cpu", ["llama", "gpt2 --activation-checkpointing", "mixtral", "llama --precision bf16", "phi +rows"]),
    "two": (
        2,
        "cpu",
        [
            "llama --lora-targets v_proj,mlp.down_proj",
            "llama --dp-mode fsdp --deferred-init",
            "llama --tp 2",
            "gpt2 --tp 2 --no-sequence-parallel",
            "llama --cp 2",
            "llama --pp 2",
            "llama +rows --tp 2",
            "llama +rows --pp 2",
            "mistral +rows --dp-mode fsdp --deferred-init",
            f"qwen2 {NF4} --tp 2",
            f"mixtral {NF4} {EXPERTS} --dp-mode fsdp",
            f"mixtral {NF4} {EXPERTS} --ep 2",
        ],
    ),
}
MORE_LAUNCHES = {
    "4 bits on one": (
        1,
        "cpu",
        [
            f"llama {NF4}",
            f"gpt2 {NF4} --activation-checkpointing",
            f"phi +rows {NF4} --activation-checkpointing selective",
            f"qwen2 {NF4} --precision bf16",
            f"qwen2 {NF4} --precision fp16",
            f"gpt_oss {NF4} {EXPERTS}",
            f"qwen3_moe {EXPERTS}",
            "mixtral --lora-targets experts.down_proj",
        ],
    ),
    "4 bits on two": (
        2,
        "cpu",
        [
            f"llama {NF4}",
            f"llama {NF4} --dp-mode fsdp",
            f"llama {NF4} --cp 2",
            f"llama {NF4} --pp 2",
            f"gpt2 {NF4} --tp 2 --sequence-parallel",
            f"qwen2 {NF4} --dp-mode fsdp --precision bf16",
            f"qwen2 {NF4} --tp 2 --precision bf16",
            f"llama {NF4} --pp 2 --precision bf16",
            f"gpt_oss {NF4} {EXPERTS} --tp 2",
            f"qwen3_moe {NF4} {EXPERTS} --pp 2",
            f"qwen3_moe {EXPERTS} --ep 2",
            f"mixtral {EXPERTS}",
            f"unrouted-mixtral {NF4} {EXPERTS} --ep 2 --precision bf16",
            f"unrouted-mixtral {EXPERTS} --dp-mode fsdp --precision fp16",
        ],
    ),
    "4 bits on four": (
        4,
        "cpu",
        [
            f"qwen2 {NF4} --tp 2 --dp-mode fsdp",
            f"llama {NF4} --tp 4",
            f"llama {NF4} --dp-mode hsdp --dp-shard 2",
            f"llama {NF4} --pp 2 --dp-mode fsdp",
            f"mixtral {NF4} {EXPERTS} --ep 2",
            f"mixtral {NF4} {EXPERTS} --ep 2 --dp-mode fsdp",
            f"mixtral {NF4} {EXPERTS} --ep 2 --pp 2",
        ],
    ),
    "4 bits, tuned": (
        2,
        "tuned",
        [
            f"llama {NF4} --no-compile --graphs",
            f"llama {NF4} --compile --activation-checkpointing",
            f"qwen2 {NF4} --compile --tp 2",
            f"mixtral {NF4} {EXPERTS} --compile --dp-mode fsdp",
        ],
    ),
    "more on two": (
        2,
        "cpu",
        [
            "gpt2 --dp-mode fsdp --deferred-init --precision bf16",
            "llama --pp 2 --precision bf16",
            "qwen2 --tp 2 --precision bf16",
            "unrouted-mixtral --precision bf16",
            "qwen2 --precision fp16",
            "llama --dp-mode fsdp --precision fp16",
            "qwen3 --tp 2 --sequence-parallel --activation-checkpointing selective",
            "phi --dp-mode fsdp",
            "llama +rows --precision bf16",
            "mistral +rows --dp-mode fsdp --precision bf16",
            "mistral +rows --precision fp16",
            "gpt2 +rows --tp 2 --sequence-parallel --no-loss-parallel",
            "mistral +rows --pp 2 --deferred-init",
            "llama +rows --cp 2",
            "wide --fp8 tensorwise --dp-mode fsdp",
            "wide --fp8 rowwise --tp 2 --precision bf16",
            "llama --optimizer muon --tp 2",
            "llama --optimizer muon --dp-mode fsdp",
        ],
    ),
    "four": (
        4,
        "cpu",
        [
            "llama --dp-mode hsdp --dp-shard 2",
            "qwen2 --tp 2 --dp-mode fsdp --deferred-init",
            "gpt2 --tp 2",
            "llama --tp 2 --cp 2 --sequence-parallel",
            "llama --pp 2 --dp-mode fsdp --deferred-init",
            "qwen3 --pp 2 --tp 2",
            "llama +rows --tp 2 --dp-mode fsdp --deferred-init",
            "llama +rows --pp 2 --dp-mode fsdp",
            "llama --optimizer muon --tp 2 --dp-mode fsdp",
        ],
    ),
    "tuned": (
        2,
        "tuned",
        [
            "llama --no-compile --graphs",
            "qwen2 --no-compile --tp 2 --sequence-parallel",
            "gpt2 --no-compile --precision bf16",
            "llama --compile --activation-checkpointing",
            "gpt2 --compile --tp 2",
            "llama --compile --dp-mode fsdp",
            "llama +rows --no-compile --graphs",
            "mistral +rows --compile --precision bf16",
        ],
    ),
}
CASES = [
    pytest.param(name, case, id=f"{name}: {case}", marks=marks)
    for table, marks in ((LAUNCHES, ()), (MORE_LAUNCHES, pytest.mark.slow))
    for name, (_, _, cases) in table.items()
    for case in cases
]
# Of each gradient's largest value.
ROUNDING = {"--fp8": 0.6, "bf16": 0.15, "fp16": 0.02}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    done = {}

    def launch(name):
        if name not in done:
            done[name] = None
            ranks, backend, cases = (LAUNCHES | MORE_LAUNCHES)[name]
            done[name] = kit.train_cases(
                tmp_path_factory.mktemp("lora"), ranks, cases, backend, before=layouts.trace_only
            )
        assert done[name], "This launch has failed already."
        return done[name]

    return launch


@pytest.mark.parametrize(("name", "case"), CASES)
def test_lora_trains_as_plain_peft_does_and_peft_loads_the_result(launch, name, case):
    outcome = launch(name)[case]
    if rounding := next((gap for word, gap in ROUNDING.items() if word in case), None):
        assert kit.gradient_gap(outcome.gradients[0], outcome.expected.gradients[0]) <= rounding
    elif outcome.has_rows:  # Weight decay pulls our offsets to zero and peft's whole rows, so later steps differ.
        assert kit.gradient_gap(outcome.gradients[0], outcome.expected.gradients[0]) <= layouts.TOLERANCE
        assert outcome.metrics[0]["grad_norm"] == pytest.approx(outcome.expected.norms[0], rel=layouts.TOLERANCE)
    elif "muon" in case:
        assert kit.gradient_gap(outcome.gradients[0], outcome.expected.gradients[0]) <= layouts.TOLERANCE
        torch.testing.assert_close(outcome.last, launch("more on two")["llama --optimizer muon --tp 2"].last)
    else:
        kit.assert_matches_peft(outcome)
    kit.assert_exports_agree(outcome.out, kit.base_model(outcome.family, outcome.is_quantised), outcome.last)


def test_the_first_values_are_pefts_and_no_layout_changes_them(launch):
    alone = {outcome.family: outcome.first for outcome in launch("one").values()}
    for outcome in (each for each in launch("two").values() if not (each.has_rows or each.is_quantised)):
        torch.testing.assert_close(outcome.first, {n: alone[outcome.family][n] for n in outcome.first}, rtol=0, atol=0)
    for name, weight in alone["llama"].items():
        bound = weight.size(1) ** -0.5
        assert not weight.any() if "lora_B" in name else 0.8 * bound < weight.abs().max() <= bound
    assert len({weight[0, 0].item() for name, weight in alone["llama"].items() if "lora_A" in name}) == 3 * 7


def test_frozen_matrices_are_bf16_only_where_the_arithmetic_is(launch):
    assert set(launch("one")["llama"].frozen.values()) == {torch.float32}
    frozen = launch("one")["llama --precision bf16"].frozen
    assert all((dtype == torch.bfloat16) == name.endswith("_proj.weight") for name, dtype in frozen.items())
