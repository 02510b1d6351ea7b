"""Signals, time limits, and ranks that fail, die or freeze."""

import os
import re
import signal
import sys
import time
from functools import partial

import pytest
import torch

from devkit.commands import main
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.launchers.exit_reason import ExitReason
from devkit.launchers.stopping import Stopper, parse_time_limit
from tests.support import checkpoint_kit as kit
from tests.support import harness
from tests.support.checkpoint_kit import run_json, saved_steps, train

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
        (signal.SIGHUP, "parent"),
        (signal.SIGTERM, "one rank"),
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


def _in_a_terminal(nohup, argv):
    """A window that closes when it has shown a step. The kernel then sends SIGHUP to the session's leader."""
    window, tty = os.openpty()
    if os.fork() == 0:
        os.close(tty)
        shown = b""
        while not re.search(rb"\| [1-9]\d*/", shown):  # The bar skips steps that come quickly.
            shown += os.read(window, 4096)
        os._exit(0)
    os.close(window)
    terminal = os.open(os.ttyname(tty), os.O_RDWR)
    os.dup2(terminal, 1)
    os.dup2(terminal, 2)
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
    return main([str(word) for word in argv])


def test_a_closed_terminal_saves_and_stops(tmp_path):
    argv = kit.command(tmp_path / "run", "--spawn", 2, *ENDLESS)
    assert harness.start_call(_in_a_terminal, False, argv).wait(90).returncode == 0
    assert_stopped_cleanly(tmp_path / "run")


def test_under_nohup_the_run_goes_on(tmp_path):
    argv = kit.command(tmp_path / "run", "--spawn", 2, "--steps", 30, "--save-every", 0)
    assert harness.start_call(_in_a_terminal, True, argv).wait(90).returncode == 0
    assert run_json(tmp_path / "run")["status"] == "finished"


def _break_the_pipe(run):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, sys.stdout.fileno())


def test_a_reader_that_goes_away_saves_and_stops(tmp_path):
    train(tmp_path / "run", *ENDLESS, before=kit.at_step(2, _break_the_pipe))
    assert_stopped_cleanly(tmp_path / "run")


def _validate_until_told(rt):
    with Stopper(rt.job, None, False) as stopper:
        stopper.begin_steps()
        answers = [stopper.should_stop()]
        while len(answers) < 1000 and not answers[-1]:
            if rt.rank == 1 and len(answers) == 3:
                os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.01)
            answers.append(stopper.should_interrupt())
        return answers, stopper.should_stop()


def test_all_ranks_interrupt_a_validation_after_the_same_batch():
    first, second = harness.run_ranks(_validate_until_told, 2)
    assert first == second and first[0][:3] == [None] * 3 and first[0][-1] == first[1] == "SIGUSR1"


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
        (kit.send(signal.SIGKILL), 0, "rank 0 was killed by SIGKILL. The kernel does that when memory runs out. Lower"),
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


def _allocation_error():
    try:
        torch.empty(2**60, dtype=torch.uint8)
    except RuntimeError as error:
        return error


def _wrapped(cause):
    error = RuntimeError("stage 1 failed")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "make", [MemoryError, torch.OutOfMemoryError, _allocation_error, partial(_wrapped, torch.OutOfMemoryError("full"))]
)
def test_running_out_of_memory_ends_with_advice_and_no_traceback(make):
    reason = ExitReason.of(make(), 3)
    assert (reason.status, reason.details) == (1, "")
    assert reason.cause.startswith("rank 3 ran out of memory") and "--micro-batch-size" in reason.cause


def test_messages_hold_no_control_characters(capsys):
    ExitReason(2, "a\x1b[2Jb", "trace\x07\n").show()
    say("note: c\x1b]0;d", stderr=True)
    assert capsys.readouterr().err.replace("\N{REPLACEMENT CHARACTER}", "?") == "trace?\nerror: a?[2Jb\nnote: c?]0;d\n"


def test_the_ranks_of_a_killed_parent_save_and_end(tmp_path):
    job = start(tmp_path / "run")
    os.kill(job.pid, signal.SIGKILL)
    deadline = time.monotonic() + 60
    while job.survivors() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not job.survivors() and "so they save and stop" in job.stderr
    assert_stopped_cleanly(tmp_path / "run")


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
