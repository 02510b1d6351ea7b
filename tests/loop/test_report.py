import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from backends.cpu import CpuBackend
from devkit.core.errors import Failure, Refusal
from devkit.loop.report import clock, metrics
from devkit.loop.report.metrics import read_metrics
from devkit.loop.report.reporter import OWN_FIELDS, StepReport
from devkit.runtime.precision import LossScaler
from tests.support import harness
from tests.support.reporting import FLOPS_PER_TOKEN, TOKENS, log, log_steps, make_reporter, one_rank, record


@pytest.fixture
def now(monkeypatch):
    """A clock that moves only when the test moves it."""
    state = SimpleNamespace(seconds=1000.0)
    reading = SimpleNamespace(monotonic=lambda: state.seconds, perf_counter=lambda: state.seconds)
    monkeypatch.setattr(clock, "time", reading)
    return state


def strict_lines(folder):
    texts = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(text, parse_constant=pytest.fail) for text in texts]


def test_a_line_has_its_own_step_and_is_on_disk_at_once(tmp_path, capsys):
    with make_reporter(tmp_path) as reporter:
        for step in (1, 2, 3):
            record(reporter, step, waited=0.25, accuracy=torch.tensor(0.5), seen=2**40 + 1)
        log(reporter, val_loss=1.25)
        log(reporter)
        (line,) = strict_lines(tmp_path)
    expected = {"step": 3, "loss": 13.0, "grad_norm": 2.0, "lr": 0.003, "tokens": 300, "val_loss": 1.25}
    assert line.items() >= (expected | {"data_wait_s": 0.75, "accuracy": 0.5, "seen": 2**40 + 1}).items()
    assert line.keys() - OWN_FIELDS == {"val_loss", "accuracy", "seen"}
    assert 0.05 < line["peak_memory_gib"] < 100
    (printed,) = capsys.readouterr().out.splitlines()
    for part in (
        "step  3/10",
        "loss 13.0000",
        "val_loss 1.2500",
        "tokens/s",
        "TFLOP/s",
        "GiB",
        "wait 0.75",
        "accuracy",
    ):
        assert part in printed


def test_an_extra_cannot_replace_one_of_the_fields(tmp_path):
    with make_reporter(tmp_path) as reporter, pytest.raises(ValueError, match="tokens"):
        record(reporter, 1, tokens=5)


def test_speed_counts_training_time_only_and_the_summary_has_the_rest(tmp_path, now, capsys):
    rt = one_rank(started_at=now.seconds - 7)
    with make_reporter(tmp_path, rt=rt, first_step=9, peak_tflops=0.6) as reporter:
        for step, seconds in ((9, 2), (10, 1)):
            now.seconds += seconds
            record(reporter, step)
            with reporter.timed("validation"):
                now.seconds += 20
            log(reporter, 1.0)
            with reporter.timed("checkpoints"):
                now.seconds += 100
        reporter.summarise("finished")
    lines = read_metrics(tmp_path)
    assert [line["tokens_per_s"] for line in lines] == [50, 100]
    assert [line["tflops_per_device"] for line in lines] == pytest.approx([0.15, 0.3])
    assert [line["mfu"] for line in lines] == pytest.approx([0.25, 0.5])
    output = capsys.readouterr().out
    assert "Finished at step 10 of 10: 1,000 tokens, 67 tokens/s" in output
    assert "4 min 10 s: start-up 7.0 s, training 3.0 s, validation 40.0 s, checkpoints 3 min 20 s" in output


class KnownDevice(CpuBackend):
    def peak_tflops(self, number_format):
        return {"bf16": 100.0, "fp8": 200.0}.get(number_format)


@pytest.mark.parametrize(("number_format", "peak"), [("bf16", 100), ("fp8", 200), ("fp32", 0)])
def test_mfu_uses_the_peak_of_the_format_that_runs_or_is_left_out(tmp_path, number_format, peak):
    log_steps(tmp_path, 1, 1, rt=one_rank(backend=KnownDevice()), number_format=number_format)
    (line,) = read_metrics(tmp_path)
    assert line.get("mfu", "absent") == (line["tflops_per_device"] / peak if peak else "absent")


def test_a_peak_of_zero_is_refused(tmp_path):
    with pytest.raises(Refusal, match="--peak-tflops"):
        make_reporter(tmp_path, peak_tflops=0.0)


class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is torch.ops.aten.detach.default
        return operator(*args)


def test_recording_neither_reads_a_tensor_nor_waits(tmp_path):
    rt = one_rank(scaler=LossScaler(torch.device("cpu")))
    value = torch.empty((), device="meta")
    with make_reporter(tmp_path, rt=rt) as reporter, pytest.MonkeyPatch.context() as patch, NoOperators():
        patch.setattr(rt.backend, "synchronize", pytest.fail)
        patch.setattr(torch.distributed, "all_reduce", pytest.fail)
        reporter.record(StepReport(step=1, loss=value, grad_norm=value, counts={"tokens": 5}, extra={"mine": value}))
    assert reporter.counts["tokens"] == 5


@pytest.mark.parametrize("tail", [b"", b'{"step": 7, "lo', b"\0\0\0\n", b"\xff\xfe"])
def test_a_resume_drops_repeated_steps_and_a_torn_line(tmp_path, tail):
    log_steps(tmp_path, 1, 6)
    before = strict_lines(tmp_path)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    assert read_metrics(tmp_path) == before
    log_steps(tmp_path, 5, 8)
    after = strict_lines(tmp_path)
    assert after[:4] == before[:4]
    assert [(line["step"], line["tokens"]) for line in after] == [(step, step * TOKENS) for step in range(1, 9)]


def test_the_first_non_finite_step_is_named(tmp_path):
    with make_reporter(tmp_path) as reporter:
        for step, norm in enumerate((1.0, math.inf, math.nan, 1.0), 1):
            record(reporter, step, grad_norm=norm)
        with pytest.raises(Failure, match="Step 2 is not finite"):
            log(reporter)
    assert strict_lines(tmp_path) == []


def test_skipped_steps_are_announced_and_the_file_stays_json(tmp_path, capsys):
    with make_reporter(tmp_path, on_nonfinite="skip") as reporter:
        record(reporter, 1, grad_norm=math.inf)
        reporter.check()
        record(reporter, 2)
        record(reporter, 3, loss=math.nan, grad_norm=math.nan)
        log(reporter, val_loss=math.inf)
        reporter.summarise("interrupted")
    (line,) = strict_lines(tmp_path)
    assert (line["loss"], line["grad_norm"], line["val_loss"], line["skipped_steps"]) == (None, None, None, [1, 3])
    output = capsys.readouterr().out
    for part in ("warning: Step 1", "warning: Step 3", "warning: The validation loss", "2 of 3 updates skipped"):
        assert part in output


def test_a_non_finite_validation_loss_ends_the_run(tmp_path):
    with make_reporter(tmp_path) as reporter, pytest.raises(Failure, match="validation loss after step 1"):
        record(reporter, 1)
        log(reporter, math.nan)


def test_fp16_overflows_are_ordinary_until_a_step_has_used_the_least_scale(tmp_path):
    rt = one_rank(scaler=LossScaler(torch.device("cpu")))
    rt.scaler.load_state_dict({"scale": 4.0, "clean_steps": 0})

    def overflow(step):
        rt.scaler.update(torch.tensor(False))
        record(reporter, step, grad_norm=math.inf)

    with make_reporter(tmp_path, rt=rt) as reporter:
        overflow(1)
        overflow(2)
        log(reporter)
        overflow(3)
        with pytest.raises(Failure, match="Step 3"):
            reporter.check()
    (line,) = strict_lines(tmp_path)
    assert (line["loss_scale"], line["skipped_steps"]) == (2.0, [1, 2])


def test_a_non_finite_loss_under_fp16_is_no_overflow(tmp_path):
    with make_reporter(tmp_path, rt=one_rank(scaler=LossScaler(torch.device("cpu")))) as reporter:
        record(reporter, 1, loss=math.nan, grad_norm=math.nan)
        with pytest.raises(Failure, match="Step 1"):
            reporter.check()


CHECKSUMS = (2**32 - 1, 2**40 + 123456789, 2**31 + 1)


def report_on_ranks(rt, folder):
    sums, total = [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda value: sums.append(value.dtype) or total(value)
    rt.backend.peak_memory = lambda: (2, 5, 3)[rt.rank] * 2**30
    with make_reporter(folder, rt=rt) as reporter:
        for step in (1, 2):
            record(reporter, step, loss=step + rt.rank / 4, checksum=CHECKSUMS[rt.rank], waited=rt.rank / 8)
        log(reporter)
        record(reporter, 3, loss=math.nan if rt.rank == 2 else 1.0)
        with pytest.raises(Failure, match="Step 3"):
            reporter.check()
    return sums


def test_ranks_combine_with_one_collective_and_fail_together(tmp_path, capsys):
    assert harness.run_ranks(report_on_ranks, 3, tmp_path) == [[torch.float32] * 2] * 3
    (line,) = strict_lines(tmp_path)
    assert (line["loss"], line["grad_norm"], line["tokens"]) == (6.75, 2.0, 2 * TOKENS)
    assert (line["peak_memory_gib"], line["data_wait_s"]) == (5, 0.5)
    assert line["batch_checksum"] == sum(CHECKSUMS) % 2**32
    assert line["tflops_per_device"] == pytest.approx(line["tokens_per_s"] * FLOPS_PER_TOKEN / 3e12)
    assert capsys.readouterr().out.count("step  2/10") == 1


def test_a_resume_parses_only_the_tail_of_a_long_file(tmp_path, monkeypatch):
    text = "".join(f'{{"step": {step}, "loss": 1.0}}\n' for step in range(1, 200_001))
    (tmp_path / "metrics.jsonl").write_text(text.rstrip())
    parsed, parse = [], metrics._parse
    monkeypatch.setattr(metrics, "_parse", lambda text: parsed.append(text) or parse(text))
    assert metrics.line_of_step(tmp_path, 199_998)["step"] == 199_998
    log_steps(tmp_path, 199_999, 199_999, steps=200_000)
    assert len(parsed) == 6
    assert (tmp_path / "metrics.jsonl").read_text().splitlines()[:-1] == text.splitlines()[:-2]
