"""The dpo and distill recipes against plain PyTorch in float64, gradient by gradient, under each axis."""

import math
import shlex

import pytest
import torch
import torch.nn.functional as F

from tests.support import chat_kit, layouts
from tests.support import objectives_kit as kit
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

LORA, PADDED = "--lora-rank 2", "--no-packing"
AXES = ["--dp-mode ddp", "--dp-mode fsdp", "--tp 2", "--cp 2", "--pp 2"]
WAYS = ["", PADDED, LORA, f"{LORA} {PADDED}"]
# The recipe, the model with any teacher after a comma, and flags.
QUICK = {2: ["dpo dropout-gpt2 --cp 2", "distill llama,larger-gemma2 --dp-mode fsdp"]}
_ALL = ["dpo llama", "distill llama,larger-gemma2"]
_DEEP = ["dpo larger-gemma2", "distill larger-gemma2,larger-gemma2", "distill larger-gemma2,llama"]
SLOW = {
    1: [
        *(f"{recipe} {way}" for recipe in _ALL for way in WAYS),
        "dpo zamba2",  # which cannot keep documents apart
        "dpo bert",  # through its own head
        "dpo llama --activation-checkpointing",
        "distill bert,llama",
        "distill gpt2,bert",
        "distill qwen3,narrower-phi --text",
    ],
    2: [
        *(f"{recipe} {axis} {way}" for recipe in _ALL for axis in AXES for way in WAYS),
        *(f"{recipe} {way} --ep 2" for recipe in ("dpo mixtral", "distill mixtral,mixtral") for way in WAYS),
        *(f"{recipe} --pp 2 --pp-schedule {name}" for recipe in _DEEP for name in ("interleaved", "zero-bubble")),
        "dpo llama --tp 2 --sequence-parallel --no-loss-parallel",
        "distill mixtral,narrower-phi --ep 2 --deferred-init",
        "distill llama,mixtral --tp 2 --sequence-parallel --text",
    ],
    4: [
        f"{recipe} {axes}"
        for recipe in _ALL
        for axes in ("--tp 2 --dp-mode fsdp", "--pp 2 --cp 2", "--pp 2 --dp-mode fsdp")
    ],
}
TUNED = {
    1: [f"{recipe} --compile" for recipe in _ALL] + ["distill llama,larger-gemma2 --graphs --no-compile"],
    2: [f"{recipe} --compile --tp 2" for recipe in _ALL],
}
VALIDATION, TEXT = kit.pairs(11, 1), "".join(layouts.TRAINING)[:129].replace("é", "e").replace(" ", "_")


def _training(case):
    """Each step takes all of the data: a row for each item, or else two."""
    count = kit.BATCH * (1 if PADDED in case or "zamba2" in case or "bert" in case else 2)
    return kit.pairs(count, 0) if case.startswith("dpo") else chat_kit.conversations(count, 0)


def _command(folder, number, case, ranks, precision="fp32"):
    recipe, models, *flags = shlex.split(case)
    paths = [kit.save_model(folder, name, seed) for seed, name in enumerate(models.split(","))]
    data, seq_len = folder / f"{number}.jsonl", 128
    if recipe == "dpo":
        data.write_text(chat_kit.lines(kit.pair_rows(_training(case))))
        (folder / "val.jsonl").write_text(chat_kit.lines(kit.pair_rows(VALIDATION)))
        flags += ["--beta", kit.BETA, "--val-data", folder / "val.jsonl"]
    else:
        rows = [{"messages": each} for each in _training(case)]
        if "--text" in flags:
            flags.remove("--text")
            rows, seq_len = [{"text": TEXT}], 16
        data.write_text(chat_kit.lines(rows))
        flags += ["--teacher", paths[1], "--temperature", kit.TEMPERATURE, "--val-fraction", 0]
    return [
        *(recipe, "--model", paths[0], "--data", data, "--out", folder / f"run-{number}", "--precision", precision),
        *("--seq-len", seq_len, "--batch-size", kit.BATCH, "--micro-batch-size", 2, "--steps", 2, "--log-every", 1),
        *("--lr", 1e-2 if LORA in case else 3e-4, "--warmup-steps", 0, *flags),
    ]


def _plain_loss(folder, case, trained):
    recipe, models, *_ = case.split()
    model, *teacher = (kit.load(kit.save_model(folder, name, seed)) for seed, name in enumerate(models.split(",")))
    if recipe == "dpo":
        margins = kit.margins(model, _training(case), trained)
        return -F.logsigmoid(margins).mean(), margins
    rows = [chat_kit.by_hand(kit.TOKENIZER, each) for each in _training(case)]
    if "--text" in case:
        ids = kit.TOKENIZER.encode(TEXT)
        rows = [(ids[start : start + 17], [True] * 17) for start in range(0, 128, 16)]
    return kit.divergence(model, teacher[0], rows, trained), None


def _assert_matches_plain(folder, case, outcome, tolerance=1e-5):
    """At the second step, where the model has left its reference, and LoRA's B is no longer zero."""
    trained = {name: weight.double().requires_grad_() for name, weight in outcome.weights[1].items()}
    (loss, margins), line = _plain_loss(folder, case, trained), outcome.metrics[1]
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), abs=tolerance)
    expected = {name: torch.zeros(w.shape) if w.grad is None else w.grad.float() for name, w in trained.items()}
    torch.testing.assert_close(outcome.gradients[1], expected, rtol=0, atol=tolerance)
    assert max(gradient.abs().max() for gradient in expected.values()) > 5e-3
    if margins is None:
        return
    assert outcome.metrics[0]["loss"] == pytest.approx(math.log(2), abs=tolerance) and margins.abs().max() > 0.1
    assert line["pairs"] == len(margins)
    with torch.no_grad():
        last = {name: weight.double() for name, weight in outcome.weights[2].items()}
        held_out = kit.margins(kit.load(kit.save_model(folder, case.split()[1])), VALIDATION, last)
    for prefix, each in (("", margins), ("val_", held_out)):
        assert line[f"{prefix}loss"] == pytest.approx(-F.logsigmoid(each).mean().item(), abs=tolerance)
        assert line[f"{prefix}reward_margin"] == pytest.approx(each.mean().item(), abs=tolerance)
        if tolerance == 1e-5:
            assert line[f"{prefix}reward_accuracy"] == pytest.approx((each > 0).double().mean().item())


def _launches(table, *marks):
    return [pytest.param(ranks, cases, id=f"{ranks} ranks", marks=marks) for ranks, cases in table.items()]


def _check(folder, ranks, cases, precision="fp32", tolerance=1e-5, **options):
    commands = [_command(folder, number, case, ranks, precision) for number, case in enumerate(cases)]
    failures = []
    for case, outcome in zip(cases, kit.run_all(ranks, commands, **options), strict=True):
        try:
            _assert_matches_plain(folder, case, outcome, tolerance)
        except AssertionError as error:
            failures.append(f"{case}: {error}")
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize(("ranks", "cases"), _launches(QUICK) + _launches(SLOW, pytest.mark.slow))
def test_losses_and_gradients_match_plain_pytorch(tmp_path, ranks, cases):
    _check(tmp_path, ranks, cases)


@pytest.mark.slow
@pytest.mark.usefixtures("simulated_backends")
@pytest.mark.parametrize(("ranks", "cases"), _launches(TUNED))
def test_the_tuned_path_matches_plain_pytorch(tmp_path, ranks, cases):
    _check(tmp_path, ranks, cases, backend="tuned", before=layouts.trace_only)


@pytest.mark.slow
@pytest.mark.usefixtures("simulated_backends")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.1)])
def test_16_bit_formats_stay_near_plain_pytorch(tmp_path, precision, tolerance):
    cases = [f"{recipe} --no-compile --dp-mode {mode}" for recipe in _ALL for mode in ("ddp", "fsdp")]
    _check(tmp_path, 2, cases, precision, tolerance, backend="tuned")
