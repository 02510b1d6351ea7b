"""`launch` from a script or a notebook: results, errors that can be caught, and stops that end a whole sweep."""

import json
import os
import re
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from jupyter_client.manager import KernelManager

import devkit
from tests.support import harness


def _result(rt, scale):
    return {"rank": rt.rank, "sum": rt.sum(torch.ones(2**18) * scale)}


def _trial(rt, kind):
    if rt.rank == rt.world_size - 1 and kind:
        raise kind("It went wrong.")
    return "fine"


def _sweep(spawn):
    result = devkit.launch(_result, 3, backend="cpu", spawn=spawn)
    assert result["rank"] == 0 and result["sum"].equal(torch.full((2**18,), 3.0 * spawn))
    for kind in (devkit.Failure, devkit.Refusal, ValueError, None):
        try:
            print(devkit.launch(_trial, kind, backend="cpu", spawn=spawn))
        except (devkit.Failure, devkit.Refusal) as error:
            print(isinstance(error, devkit.Failure), "It went wrong" in str(error))
    devkit.launch(_trial, devkit.Refusal, backend="cpu", spawn=spawn)


@pytest.mark.parametrize("spawn", [1, 2])
def test_a_sweep_gets_results_and_catches_errors_and_an_uncaught_one_ends_it(spawn):
    result = harness.start_call(_sweep, spawn).wait()
    assert result.stdout.splitlines() == ["True True", "False True", "True True", "fine"], result.output
    assert result.returncode == 2 and result.stderr.endswith("error: It went wrong.\n")
    assert result.stderr.count("error: ") == 4


def _return_a_lock():
    assert devkit.launch(lambda rt: threading.Lock(), backend="cpu", spawn=2) is None
    assert devkit.launch(lambda rt: rt.prepare(torch.nn.Linear(2, 2)), backend="cpu", spawn=2) is None


def test_a_result_that_cannot_be_pickled_does_not_fail_the_job():
    result = harness.start_call(_return_a_lock).wait()
    assert result.returncode == 0 and result.stderr.count("launch returns None") == 2, result.output


def _print_result_as_one_rank_of_several():
    print(devkit.launch(_result, 1, backend="cpu")["rank"])


def test_every_rank_of_another_launcher_gets_the_result_of_rank_0(tmp_path):
    def start(rank):
        place = {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2, "HOME": tmp_path}
        return harness.start_call(
            _print_result_as_one_rank_of_several, env=place | {"PBS_JOBID": tmp_path}, cwd=tmp_path
        )

    assert [job.wait().stdout for job in [start(0), start(1)]] == ["0\n", "0\n"]


def _train(rt, folder, at_step_2=lambda: None, **options):
    model = rt.prepare(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with devkit.Loop(rt, folder, state={"model": model, "optimizer": optimizer}, steps=8, **options) as loop:
        for step in loop.batches():
            rt.backward(loss := model(torch.ones(1, 2)).sum())
            rt.step(optimizer)
            loop.report(loss=loss)
            if step == 2 and rt.rank == rt.world_size - 1:
                at_step_2()
    return loop.step, loop.status


def _signal_self():
    os.kill(os.getpid(), signal.SIGTERM)


def _two_stages(rt, folder):
    return _train(rt, folder / "first", _signal_self), _train(rt, folder / "second")


def _launch_twice(folder, spawn):
    first, second = devkit.launch(_two_stages, folder, backend="cpu", spawn=spawn)
    assert first[1] == "interrupted" and 2 <= first[0] <= 4 and second == (0, "interrupted")
    assert devkit.launch(_train, folder / "third", backend="cpu", spawn=spawn) == (0, "interrupted")


@pytest.mark.parametrize("spawn", [1, 2])
def test_a_signal_stops_later_loops_and_later_launches(tmp_path, spawn):
    result = harness.start_call(_launch_twice, tmp_path, spawn).wait()
    assert result.returncode == 0 and result.stdout.count("Stopped by SIGTERM") == 3, result.output


def _stages_with_time_limits(rt, folder):
    limits = {"first": 0.001, "second": 0.001, "third": 10**6}
    return [_train(rt, folder / name, time_limit=limit) for name, limit in limits.items()]


def test_a_time_limit_stops_the_later_loops_that_have_no_more_time(tmp_path):
    for stages in harness.run_ranks(_stages_with_time_limits, 2, tmp_path):
        assert stages == [(1, "interrupted"), (0, "interrupted"), (8, "finished")]


def _train_over_a_jump_of_the_clock(rt, folder):
    return _train(rt, folder, mock.patch("time.time", return_value=time.time() + 10**6).start, time_limit=10**5)


def test_setting_the_systems_clock_moves_no_deadline(tmp_path):
    assert harness.run_ranks(_train_over_a_jump_of_the_clock, 1, tmp_path) == [(8, "finished")]


def _print_threads(threads):
    print(devkit.launch(lambda rt: rt.gather(torch.get_num_threads()), backend="cpu", threads=threads))


def test_cpu_ranks_take_the_same_number_of_threads(tmp_path):
    env = {"PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 1, "HOME": tmp_path}
    jobs = [harness.start_call(_print_threads, 1 + rank, env=env | {"PMI_RANK": rank}, cwd=tmp_path) for rank in (0, 1)]
    assert [job.wait().stdout for job in jobs] == ["[1, 1]\n"] * 2


CELLS = [
    """
import dataclasses, devkit, torch

@dataclasses.dataclass
class Outcome:
    total: float

SCALE = 10

def main(rt, base):
    if base is None:
        raise devkit.Failure("It diverged.")
    return Outcome(rt.sum(torch.tensor(base + SCALE * rt.rank)).item())

outcome = devkit.launch(main, 1.0, backend="cpu", spawn=2)
print(isinstance(outcome, Outcome), outcome)
""",
    "devkit.launch(main, None, backend='cpu', spawn=2)",
    "print(devkit.launch(main, 5.0, backend='cpu'))",
]


def test_a_function_from_a_cell_runs_on_several_ranks_in_a_real_kernel(tmp_path, monkeypatch):
    spec = {"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], "display_name": "test"}
    (tmp_path / "kernels" / "test").mkdir(parents=True)
    (tmp_path / "kernels" / "test" / "kernel.json").write_text(json.dumps(spec))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    kernel, messages = KernelManager(kernel_name="test", ip="127.0.0.1"), []
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=harness.TIMEOUT)
        replies = [
            client.execute_interactive(cell, timeout=harness.TIMEOUT, output_hook=messages.append)["content"]
            for cell in CELLS
        ]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    printed = "".join(message["content"].get("text", "") for message in messages)
    assert [reply.get("ename") for reply in replies] == [None, "Failure", None], (replies, printed)
    assert re.findall(r".*Outcome.*", printed) == ["True Outcome(total=12.0)", "Outcome(total=5.0)"]
