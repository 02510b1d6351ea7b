"""bf16, fp16, compile and dropout, under each kind of layout."""

from itertools import chain

import pytest
import torch

import devkit
from devkit.runtime.precision import LossScaler
from tests.support import harness, layouts

# Against fp32, a gradient is off by some roundings of 2**-8 in bf16, and of 2**-11 in fp16.
GRADIENT_GAPS = {"bf16": (1e-3, 8e-2), "fp16": (1e-4, 1e-2)}

rounded = layouts.matrix(
    {
        1: [f"{family} --precision {precision}" for family in ("llama", "gemma2") for precision in GRADIENT_GAPS],
        2: [
            "xglm --dp-mode fsdp --precision bf16",
            *(f"llama {layout} --precision fp16" for layout in ("--dp-mode fsdp", "--tp 2", "--pp 2")),
            *(f"gpt2 {layout} --precision bf16" for layout in ("--dp-mode ddp", "--cp 2")),
        ],
    },
    slow={
        4: [
            f"{layout} --precision {precision}"
            for precision in GRADIENT_GAPS
            for layout in (
                "llama",
                "qwen3 --dp-mode hsdp --dp-shard 2",
                "gpt2 --tp 2 --dp-mode fsdp --sequence-parallel",
                "llama --tp 2 --cp 2 --activation-checkpointing",
                "llama --pp 2 --dp-mode fsdp",
                "gpt2 --pp 2 --tp 2",
            )
        ],
    },
)


def test_low_precision_follows_fp32_with_fp32_weights(rounded):
    least, most = GRADIENT_GAPS[rounded.run_json["backend"]["precision"]]
    expected = layouts.reference(rounded.family)
    assert least < layouts.first_gradient_gap(rounded) < most
    assert [line["loss"] for line in rounded.metrics] == pytest.approx(expected.losses, abs=most / 5)
    assert [line["grad_norm"] for line in rounded.metrics] == pytest.approx(expected.norms, rel=most / 2)
    assert rounded.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=most / 5)
    # A step of 1e-4 would round away in a 16-bit norm weight of 1.
    assert all(not torch.equal(weight, rounded.first[name]) for name, weight in rounded.last.items())


def _overflow_on_one_rank(rt):
    model = rt.prepare(torch.nn.Linear(4, 1, bias=False))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    seen = []
    for size in (1e-3, 1e3 if rt.rank == 1 else 1e-3, 1e-3):
        with rt.autocast():
            loss = model(torch.full((1, 4), size)).float().sum() / 4
        rt.backward(loss)
        rt.step(optimizer)
        seen.append((rt.scaler.scale.item(), rt.unwrap(model).weight.tolist()))
    return seen


def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all_and_is_no_failure():
    first, second = harness.run_ranks(_overflow_on_one_rank, 2, precision="fp16")
    scales, weights = zip(*first, strict=True)
    assert first == second and scales == (2**16, 2**15, 2**15)
    assert weights[0] == weights[1] != weights[2]


def _loss_scales(rt, layouts_to_try):
    found = []
    for layout in layouts_to_try:
        rt = devkit.Runtime(rt.job, precision="fp16")
        rt.scaler.load_state_dict({"scale": 2.0**22, "clean_steps": 0})
        size = layout.get("micro_batch_size", 1)
        model = layouts.prepared(rt, "gpt2", **layout)
        optimizer, scales = torch.optim.SGD(model.parameters(), lr=1e-2), []
        for step in range(1, 9):
            batch = layouts.small_batch(rt, size, step, dp=rt.world_size // layout.get("pp", 1) // layout.get("tp", 1))
            batch.inputs.fill_(7), batch.targets.fill_(step)  # All tokens then pull each weight the same way.
            model.forward_backward(batch)
            rt.step(optimizer, clip_norm=1.0)
            scales.append(rt.scaler.scale.item())
        found.append(scales)
    return found


def test_every_layout_skips_the_same_fp16_steps():
    """A weight's gradient, summed in fp16 over a micro-batch, would overflow sooner the larger that is."""
    alone = harness.run_ranks(_loss_scales, 1, [{"micro_batch_size": 4}, {}], timeout=120)[0]
    shared = [{"micro_batch_size": 2}, {"dp_mode": "fsdp", "micro_batch_size": 2}, {"pp": 2}, {"tp": 2}]
    assert len(set(map(tuple, alone + harness.run_ranks(_loss_scales, 2, shared, timeout=120)[0]))) == 1
    assert 2**14 < alone[0][-1] < 2**22, "Some steps must be skipped, and some taken."


def test_the_loss_scale_grows_after_enough_finite_steps():
    scaler = LossScaler(torch.device("cpu"))
    for _ in range(LossScaler.GROWTH_INTERVAL):
        scaler.update(torch.tensor(True))
    assert scaler.state_dict() == {"scale": 2**17, "clean_steps": 0}


def _dropout_masks(rt, commands):
    """For each command: what the first dropout kept in each micro-batch of two steps, and a gradient."""
    found = []
    for argv in commands:
        with devkit.Run(rt, devkit.parse_settings(argv)) as run:
            model = devkit.prepare_model(rt, run.spec, run.settings)
            optimizer, masks = devkit.build_optimizer(model, run.settings), []
            for block in model.module.transformer.h[-1:]:
                block.mlp.dropout.register_forward_hook(lambda _, __, output, masks=masks: masks.append(output != 0))
            for batch in run.batches(model, optimizer):
                loss = model.forward_backward(batch)
                run.report(loss=loss, grad_norm=rt.step(optimizer), lr=0.0)
        found.append(masks[:4])
    return found


@pytest.mark.slow
def test_replicas_of_an_activation_share_a_dropout_mask_and_others_do_not(tmp_path):
    dropout = "--model-set attn_pdrop=0.3 resid_pdrop=0.3 embd_pdrop=0.3 --steps 2"
    cases = ["--tp 2", "--cp 2", "--tp 2 --sequence-parallel", "--tp 2 --activation-checkpointing"]
    commands = [layouts.command(tmp_path, f"gpt2 {dropout} {case}", tmp_path / str(n)) for n, case in enumerate(cases)]
    tp, cp, by_position, _ = zip(*harness.run_ranks(_dropout_masks, 4, commands, precision="fp32"), strict=True)

    def distinct(masks):
        return len({tuple(mask.flatten().tolist()) for mask in masks})

    assert [distinct(masks) for masks in tp] == [4] * 4  # over micro-batches and steps
    assert distinct([*tp[0], *tp[1]]) == distinct([*tp[2], *tp[3]]) == 4
    assert distinct([*tp[0], *tp[2]]) == 8
    assert distinct(chain(*cp)) == distinct(chain(*by_position)) == 16
    stored, recomputed = ([line["grad_norm"] for line in layouts.read_metrics(tmp_path / n)] for n in "03")
    assert recomputed == pytest.approx(stored, rel=1e-6)
