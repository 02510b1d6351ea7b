"""--quantize nf4 through bitsandbytes' CUDA library: its numbers, and the cards that large models then fit."""

import pytest

from tests.stacks.cuda.kit import NO_PTXAS
from tests.stacks.memory import table
from tests.support import lora_kit

LLAMA_70B = "hidden_size=8192 intermediate_size=28672 num_attention_heads=64 num_hidden_layers=80"


@pytest.mark.parametrize(
    "cases",
    [
        ["llama --graphs"],
        pytest.param(
            ["qwen2 --tp 2", "mixtral --lora-targets all-linear experts --dp-mode fsdp"], marks=pytest.mark.slow
        ),
    ],
)
def test_nf4_matches_peft_on_bitsandbytes_layers(tmp_path, cases):
    cases = [f"{case} --quantize nf4 --no-compile" for case in cases]
    for outcome in lora_kit.train_cases(tmp_path, 2, cases, "cuda", env=NO_PTXAS).values():
        lora_kit.assert_matches_peft(outcome)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags", "gib"), [(1, "", 10), (2, f"--model-set {LLAMA_70B} --dp-mode fsdp", 40)])
def test_large_models_train_on_small_cards(ranks, flags, gib):
    """The null GPU has that much memory, and raises for more."""
    shape = f"--seq-len 2048 --micro-batch-size 1 --batch-size {ranks}"
    peaks = table.measure(ranks, f"--model llama3-8b {flags} {table.QLORA} {shape}", NULL_GPU_MEMORY_MIB=gib * 1024)
    print(peaks)
    assert peaks.reserved <= gib * table.GIB
    assert -table.MOST_UNDER <= peaks.error <= table.MOST_OVER
