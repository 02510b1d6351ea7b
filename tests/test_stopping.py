"""Signals, time limits, and ranks that fail, die or freeze."""

import os
import signal
import time

import checkpoint_kit as kit
import harness
import pytest
from checkpoint_kit import run_json, saved_steps, train

from devkit.core.errors import Refusal
from devkit.launchers.stopping import parse_time_limit

ENDLESS = ("--steps", 10**6, "--save-every", 0, "--eval-every", 0)


def start(out, *flags, **options):
    job = harness.start_cli(kit.command(out, "--spawn", 2, *ENDLESS, *flags), **options)
    job.wait_for_output(" 3/")
    return job


def assert_stopped_cleanly(out):
    last = kit.numbers(out)[-1]["step"]
    assert (run_json(out)["status"], saved_steps(out)) == ("interrupted", [last])


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGTERM, "parent"),
        (signal.SIGUSR1, "parent"),
        (signal.SIGINT, "parent"),
        (signal.SIGINT, "terminal"),
        (signal.SIGTERM, "one rank"),
        (signal.SIGUSR1, "one rank"),
        (signal.SIGINT, "one rank"),
    ],
)
def test_a_signal_saves_and_exits_with_0(tmp_path, number, target):
    job = start(tmp_path / "run")
    os.kill({"parent": job.pid, "terminal": -job.pid, "one rank": job.rank_pids[1]}[target], number)
    result = job.wait(60)
    assert result.returncode == 0 and f"Stopped by {number.name}" in result.stdout, result.output
    assert_stopped_cleanly(tmp_path / "run")
    assert not job.survivors()


def _hang(run):
    time.sleep(1000)


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    job = start(tmp_path / "run", before=kit.at_step(4, _hang))
    os.killpg(job.pid, signal.SIGINT)
    job.wait_for_output("Press Ctrl-C again")
    time.sleep(0.2)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(30).returncode == 130
    assert not job.survivors()


def test_a_time_limit_saves_and_stops(tmp_path):
    assert "Stopped by the time limit" in train(tmp_path / "run", "--spawn", 2, *ENDLESS, "--time-limit", 4).stdout
    assert_stopped_cleanly(tmp_path / "run")


def _fake_command(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize("source", ["SLURM_JOB_END_TIME", "squeue"])
def test_slurms_deadline_stops_the_run_and_requeues_it(tmp_path, source):
    end = int(time.time()) + 4
    _fake_command(tmp_path, "squeue", f"echo {end if source == 'squeue' else 'UNLIMITED'}")
    _fake_command(tmp_path, "scontrol", f'echo "$@" >> {tmp_path}/calls')
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": 77, source: end}
    train(tmp_path / "run", *ENDLESS, "--requeue", env=env)
    assert_stopped_cleanly(tmp_path / "run")
    assert (tmp_path / "calls").read_text() == "requeue 77\n"


def test_time_limits_are_parsed():
    assert [parse_time_limit(text) for text in ("90", "01:30:05", "2-00:00:01")] == [90, 5405, 172801]
    for text in ("", "0", "1:30", "soon", "-5", "00:61:00"):
        with pytest.raises(Refusal, match="HH:MM:SS"):
            parse_time_limit(text)


def _raise(run):
    raise ValueError("planted")


@pytest.mark.parametrize(
    ("action", "rank", "said"),
    [
        (_raise, 1, "rank 1 failed: ValueError: planted"),
        (kit.send(signal.SIGKILL), 0, "rank 0 was killed by SIGKILL"),
        (kit.send(signal.SIGSTOP), 1, "rank 1 (on "),
        (_hang, 1, "rank 1 kept the others waiting"),
    ],
    ids=["raises", "dies", "freezes", "hangs"],
)
def test_trouble_on_one_rank_ends_the_job_and_names_it(tmp_path, action, rank, said):
    timeout = 600 if "failed" in said or "killed" in said else 6  # The first two must not wait for it.
    job = start(tmp_path / "run", "--timeout", timeout, before=kit.at_step(4, action, rank=rank))
    result = job.wait(60)
    assert result.returncode == 1 and said in result.stderr.splitlines()[-1], result.output
    assert not job.survivors()


def test_ranks_do_not_outlive_a_killed_parent(tmp_path):
    job = start(tmp_path / "run")
    os.kill(job.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while job.survivors() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not job.survivors()


def test_sigterm_to_torchrun_saves(tmp_path):
    launcher = (*harness.TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    argv = kit.command(tmp_path / "run", *ENDLESS)[1:]
    with harness.start_command([*launcher, harness.ROOT / "recipes" / "pretrain.py", *argv]) as job:
        job.wait_for_output(" 3/")
        os.kill(job.pid, signal.SIGTERM)
        job.wait(60)
        assert not job.survivors()
    assert_stopped_cleanly(tmp_path / "run")
    assert (run_json(tmp_path / "run")["world_size"], run_json(tmp_path / "run")["backend"]["launcher"]) == (
        2,
        "torchrun",
    )
