"""Data parallelism and accumulation against the plain loop, for every kind of head."""

from backends.cpu import CpuBackend
from tests.support import layouts

CASES = {
    1: [
        *(f"llama --micro-batch-size {size}" for size in (1, 8)),
        *layouts.FAMILIES,
        "llama --no-packing",
        "gpt2 --pretrained --deferred-init",
        "llama --activation-checkpointing --deterministic",
        "gpt2 --activation-checkpointing selective",
        "gemma2+smoothed+masked --z-loss 0.01",
    ],
    2: [
        *(f"llama --micro-batch-size {size}" for size in (1, 4)),
        "llama --no-packing",
        "llama+masked+frozen --z-loss 0.01",
        "llama+adapted+smoothed+masked --dp-mode fsdp",
        "llama+frozen --shard-optimizer",
        "llama --dp-mode fsdp",
        "qwen3 --dp-mode fsdp --deferred-init --pretrained --activation-checkpointing",
        *("gemma2 --dp-mode fsdp", "phi --dp-mode ddp", "mixtral --dp-mode ddp"),
    ],
    4: ["llama --dp-mode hsdp --dp-shard 2 --micro-batch-size 1"],
}
MORE_CASES = {
    2: [
        *("llama --micro-batch-size 2", "llama --pretrained", "llama+adapted"),
        "gpt2 --dp-mode fsdp --deferred-init --no-packing",
        *("gemma2 --dp-mode ddp", "phi --dp-mode fsdp", "mixtral --dp-mode fsdp"),
        *(f"{family} --dp-mode {mode}" for family in ("bert", "zamba2") for mode in ("ddp", "fsdp")),
    ],
    4: [
        *(f"llama --micro-batch-size {size}" for size in (1, 2)),
        "mistral --no-packing",
        *("gpt2 --shard-optimizer --pp 2", "llama --shard-optimizer --cp 2", "phi --shard-optimizer"),
        "llama --dp-mode fsdp --deferred-init",
    ],
}
outcome = layouts.matrix(CASES, slow=MORE_CASES)


def test_training_matches_the_plain_loop(outcome):
    layouts.assert_matches_plain(outcome)
    assert outcome.run_json["model"]["loss"] == "chunked"


def _do_not_fuse(rank):
    CpuBackend.fuses_optimizer = lambda self: False


def test_an_unfused_optimizer_matches_the_plain_loop(tmp_path):
    for found in layouts.train_cases(
        tmp_path, 2, ["llama --dp-mode fsdp", "qwen3 --tp 2", "gpt2 --shard-optimizer"], before=_do_not_fuse
    ).values():
        layouts.assert_matches_plain(found)
