"""Tensor, context and pipeline parallelism against the plain loop: alone, in pairs and in threes."""

from tests.support import layouts

CASES = {
    2: [
        *(f"{family} --{axis} 2" for axis in ("tp", "cp", "pp") for family in ("llama", "gpt2")),
        *("mistral --cp 2", "qwen2 --pp 2", "qwen3 --tp 2 --no-sequence-parallel"),
        "gpt2 --tp 2 --deferred-init --pretrained",
        "mistral+smoothed+frozen --tp 2 --no-loss-parallel --activation-checkpointing selective",
        "llama+smoothed+masked --cp 2",
        "llama+adapted --pp 2",
        "mistral+bent+smoothed --pp 2 --z-loss 0.01",
        "one-kv-head --cp 2",
        "three-heads --cp 2",
    ],
    4: [
        *("llama --tp 2 --dp-mode ddp", "llama --cp 2 --dp-mode fsdp", "llama --pp 2 --dp-mode fsdp"),
        "llama --tp 2 --cp 2 --no-packing",
        "mistral --cp 2 --pp 2",
        "gpt2 --tp 2 --dp-mode fsdp --deferred-init",
        "llama+smoothed --tp 2 --pp 2",
    ],
}
MORE_CASES = {
    2: [
        *(f"{family} --tp 2" for family in ("mistral", "qwen2", "qwen3")),
        *("qwen2 --cp 2", "qwen3 --cp 2", "mistral --pp 2", "qwen3 --pp 2"),
        "gpt2 --tp 2 --no-sequence-parallel",
        *(f"llama --{axis} 2 --no-packing --activation-checkpointing" for axis in ("tp", "cp", "pp")),
        "gpt2 --pp 2 --deferred-init --pretrained",
        "llama --tp 2 --no-loss-parallel",
        "qwen2 --tp 2 --micro-batch-size 1",  # An overlapped chunk is then less than a row.
        "llama --cp 2 --dp-mode fsdp --deferred-init",
    ],
    3: ["llama --pp 3"],
    4: [
        *("llama --tp 2 --dp-mode fsdp", "llama --cp 2 --dp-mode ddp", "llama --pp 2 --dp-mode ddp"),
        "qwen3 --tp 2 --pp 2 --deferred-init",
        "gpt2 --tp 2 --pp 2 --no-sequence-parallel",
        "qwen3 --tp 2 --dp-mode fsdp --no-sequence-parallel --no-loss-parallel --pretrained --deferred-init",
        "mistral --cp 4",
        "qwen2+masked --tp 2 --pp 2 --z-loss 0.01",
    ],
    8: [
        "llama --tp 2 --cp 2 --dp-mode fsdp --deferred-init",
        "qwen3 --tp 2 --cp 2 --no-packing",
        "llama --tp 2 --pp 2 --dp-mode fsdp --deferred-init --activation-checkpointing",
        "gpt2 --tp 2 --pp 2",
        "mistral --tp 2 --dp-mode hsdp --dp-shard 2",
    ],
}
outcome = layouts.matrix(CASES, slow=MORE_CASES)


def test_training_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)
