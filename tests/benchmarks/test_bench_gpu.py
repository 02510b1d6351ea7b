"""`make bench-gpu`, at toy size on the CPU."""

import sys
import time
from importlib.util import find_spec

import pytest

from tests.support import harness

TOY = ["--backend", "cpu", "--toy", "--rounds", "1"]


def _benchmark():
    sys.path.insert(0, str(harness.ROOT / "benchmarks"))
    import gpu

    return gpu


def _main(*argv):
    return _benchmark().main([str(word) for word in argv])


def rows(report):
    lines = [line.split("|")[1:-1] for line in report.read_text().splitlines() if line.startswith("| ")]
    return {tuple(cell.strip() for cell in line[:3]): [cell.strip() for cell in line[3:]] for line in lines[1:]}


def assert_all_raced(report):
    found = rows(report)
    assert len(found) == 16
    for (model, number_format, contender), (rate, ratio, _, losses) in found.items():
        if contender == "compiled loop":
            ours, _, _, our_losses = found[model, number_format, "devkit"]
            expected = float(ours.replace(",", "")) / float(rate.replace(",", ""))
            assert float(ratio.removesuffix("x")) == pytest.approx(expected, rel=0.05, abs=0.01)
            assert float(losses.split()[-1]) == pytest.approx(float(our_losses.split()[-1]), abs=0.2)
        elif contender == "Liger":
            assert rate == ("needs a GPU" if find_spec("liger_kernel") else "missing: liger_kernel is not installed")
    assert found["gpt2-124m", "bf16", "torchtitan"][0] == "has no gpt2"


def test_the_race_runs_and_names_the_peers_that_cannot(tmp_path):
    report = tmp_path / "report.md"
    result = harness.start_call(_main, *TOY, "--no-compile", "--parts", "race", "--report", report, timeout=480).wait()
    assert result.returncode == 0, result.output
    assert_all_raced(report)


def _main_with_faults(report):
    gpu = _benchmark()
    from race_contenders import CONTENDERS, Contender

    CONTENDERS["devkit"] = Contender(lambda *_: 1 / 0)
    CONTENDERS["compiled loop"] = Contender(lambda *_: time.sleep(600))
    gpu._ENDING_SECONDS, gpu._TURN_SHARE = 0, 1
    gpu._check_commands = lambda *_: [("Doctor", ["timeit", "import time; time.sleep(600)"])]
    return gpu.main([*TOY, "--minutes", "0.2", "--report", str(report)])


@pytest.mark.slow
def test_what_hangs_or_fails_is_reported_by_the_deadline(tmp_path):
    result = harness.start_call(_main_with_faults, report := tmp_path / "report.md").wait()
    rates = {cells[0] for (_, _, contender), cells in rows(report).items() if contender == "compiled loop"}
    assert rates == {"out of time"} and "Doctor: out of time" in result.stdout
    assert result.returncode == 1 and "ZeroDivisionError" in rows(report)["llama3.2-1b", "bf16", "devkit"][0]


def _main_with_one_hang(report):
    gpu = _benchmark()
    import race
    from race_contenders import Contender

    def hang_on_gpt2(entry, folder, measure):
        time.sleep(600 if entry.workload.preset.startswith("gpt2") else 0)
        measure(None, None)

    gpu.CONTENDERS.clear()
    gpu.CONTENDERS["devkit"] = Contender(hang_on_gpt2)
    race._time_steps = lambda *_: race.Lap(1.0, 1.0, (2.0, 1.0))
    gpu._TURN_SHARE, entries = 1 / 60, gpu._entries
    gpu._entries = lambda *given: entries(*given)[:2]
    return gpu.main([*TOY, "--parts", "race", "--minutes", "4", "--report", str(report)])


def test_an_entry_of_devkits_that_misses_its_turn_fails_the_benchmark(tmp_path):
    result = harness.start_call(_main_with_one_hang, report := tmp_path / "report.md").wait()
    assert [cells[0] for cells in rows(report).values()] == ["1", "failed: no result within 4 s"]
    assert result.returncode == 1


def test_a_benchmark_that_runs_out_of_time_does_not_pass(tmp_path):
    result = harness.start_call(_main, *TOY, "--parts", "tests", "--minutes", 0, "--report", tmp_path / "out.md").wait()
    assert result.returncode == 3 and "Give more --minutes" in result.stdout, result.output


@pytest.mark.slow
def test_all_of_it_runs_compiled(tmp_path):
    report = tmp_path / "report.md"
    command = [sys.executable, harness.ROOT / "benchmarks" / "gpu.py", *TOY, "--minutes", 30, "--report", report]
    result = harness.run_command(command, timeout=1900)
    assert result.returncode == 0 and result.stdout.count("nothing failed") == 2, result.output
    assert "save and resume" in report.read_text()
    assert_all_raced(report)
