"""Tensor, context and pipeline parallelism against the plain loop: alone, in pairs and in threes."""

import layouts

PLANNED = ("llama", "mistral", "qwen2", "qwen3", "gpt2")

CASES = {
    2: [
        *(f"{family} --{axis} 2" for axis in ("tp", "cp", "pp") for family in PLANNED),
        *(f"{family} --tp 2 --sequence-parallel" for family in ("qwen3", "gpt2")),
        *(f"llama --{axis} 2 --no-packing --activation-checkpointing" for axis in ("tp", "cp", "pp")),
        *(f"gpt2 --{axis} 2 --deferred-init --pretrained" for axis in ("tp", "pp")),
        "llama --tp 2 --no-loss-parallel",
        "llama --cp 2 --dp-mode fsdp --deferred-init",
        "mistral+smoothed+frozen --tp 2 --no-loss-parallel --activation-checkpointing selective",
        "llama+smoothed+masked --cp 2",
        "llama+adapted --pp 2",
        "mistral+bent+smoothed --pp 2 --z-loss 0.01",
        "one-kv-head --cp 2",
        "three-heads --cp 2",
    ],
    4: [
        *(f"llama --{axis} 2 --dp-mode {mode}" for axis in ("tp", "cp", "pp") for mode in ("ddp", "fsdp")),
        "llama --tp 2 --cp 2 --no-packing",
        "qwen3 --tp 2 --pp 2 --deferred-init",
        "mistral --cp 2 --pp 2",
        "gpt2 --tp 2 --dp-mode fsdp --deferred-init",
        "gpt2 --tp 2 --pp 2 --sequence-parallel",
        "qwen3 --tp 2 --dp-mode fsdp --sequence-parallel --no-loss-parallel --pretrained --deferred-init",
        "mistral --cp 4",
        "llama+smoothed --tp 2 --pp 2",
        "qwen2+masked --tp 2 --pp 2 --z-loss 0.01",
    ],
    3: ["llama --pp 3"],
    8: [
        "llama --tp 2 --cp 2 --dp-mode fsdp --deferred-init",
        "qwen3 --tp 2 --cp 2 --no-packing",
        "llama --tp 2 --pp 2 --dp-mode fsdp --deferred-init --activation-checkpointing",
        "gpt2 --tp 2 --pp 2",
        "mistral --tp 2 --dp-mode hsdp --dp-shard 2",
    ],
}
outcome = layouts.matrix(CASES)


def test_it_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)
