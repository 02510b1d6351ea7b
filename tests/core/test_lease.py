"""The lock on a filesystem whose flock does not reach other hosts, as GPFS's does not."""

import fcntl
import os
import shutil
import signal
import socket
import threading
import time
from functools import partial

import pytest

from devkit.commands import main
from devkit.core import lease
from devkit.loop.checkpoint import lock
from devkit.loop.checkpoint.folder import read_run
from tests.support import checkpoint_kit as kit
from tests.support import harness


@pytest.fixture
def no_flock(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_concurrent_contenders_hold_the_lock_one_at_a_time(tmp_path, no_flock):
    inside, seen, gate = [], [], threading.Barrier(12)

    def take():
        gate.wait()
        with lease.hold(tmp_path / "a[1].lock"):
            inside.append(None)
            time.sleep(0.005)
            seen.append(len(inside))
            inside.pop()

    threads = [threading.Thread(target=take) for _ in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert seen == [1] * 12 and os.listdir(tmp_path) == ["a[1].lock"]


def test_a_wait_ends_when_the_holders_work_is_done(tmp_path, no_flock):
    answers = iter([False, False, True])
    with lease.hold(tmp_path / "lock"), lease.hold(tmp_path / "lock", until=lambda: next(answers)):
        assert len(os.listdir(tmp_path)) == 2 and not lease.is_free(tmp_path / "lock")
    assert lease.is_free(tmp_path / "lock")


def test_empty_marker_from_a_power_cut_expires(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    (tmp_path / "lock.lease").touch()
    with lease.hold(tmp_path / "lock", patience=0.01):
        assert (tmp_path / "lock.lease").stat().st_size


def _fork_a_worker_and_wait(folder):
    with lease.hold(folder / "lock"):
        if os.fork() == 0:
            (folder / "forked").touch()
        time.sleep(100)


def test_a_forked_worker_does_not_keep_a_killed_holders_lock(tmp_path):
    with harness.start_call(_fork_a_worker_and_wait, tmp_path) as job:
        job.wait_until((tmp_path / "forked").exists)
        assert not lease.is_free(tmp_path / "lock")
        os.kill(job.pid, signal.SIGKILL)
        job.wait()
        with lease.hold(tmp_path / "lock", patience=1):
            assert job.survivors()


def _on_host(name, seconds, argv):
    fcntl.flock = lambda *_: None
    socket.gethostname = lambda: name
    lease.LEASE_SECONDS = seconds
    return main([str(word) for word in argv])


def start_on(host, out, lease_seconds, **options):
    return harness.start_call(_on_host, host, lease_seconds, kit.command(out), **options)


def _pause(flag, run):
    flag.touch()
    while flag.exists():
        time.sleep(0.02)


def test_a_job_on_another_host_is_kept_out_and_erases_nothing(tmp_path):
    out, flag = tmp_path / "run", tmp_path / "paused"
    first = start_on("a", out, 20, before=kit.at_step(1, partial(_pause, flag)))
    first.wait_until(flag.exists)
    (partial_checkpoint := out / "checkpoints" / ".partial-step-00000099").mkdir(parents=True)
    second = start_on("b", out, 20).wait()
    assert second.returncode == 2 and "Another job is running" in second.stderr, second.output
    assert partial_checkpoint.exists() and read_run(out)["status"] == "running"
    flag.unlink()
    assert first.wait().returncode == 0 and not list(out.glob(".lock?*"))


def test_suspended_job_that_lost_its_lease_exits_without_writing(tmp_path):
    """To the second job, the first is no different from one that was killed."""
    out, flag = tmp_path / "run", tmp_path / "paused"
    first = start_on("a", out, 1, before=kit.at_step(1, partial(_pause, flag)))
    first.wait_until(flag.exists)
    os.kill(first.pid, signal.SIGSTOP)
    second = start_on("b", out, 1).wait()
    assert second.returncode == 0 and "seems to have died" in second.stdout, second.output
    finished = kit.contents(out)
    os.kill(first.pid, signal.SIGCONT)
    result = first.wait(30)
    assert result.returncode == 1 and "lost its lock" in result.stderr and kit.contents(out) == finished


def _pause_unheard(flag, rank):
    """The heartbeat would end the job within two seconds. Without it, each write has to find out by itself."""
    lock._exit_if_taken = lambda folder: None
    if flag.name == "in-export":
        from devkit.run.export import hf

        save = hf._save_folder
        hf._save_folder = lambda *args: _pause(flag, None) or save(*args)
    else:
        kit.at_step(int(flag.name), partial(_pause_once_saved, flag), rank=0)(rank)


def _pause_once_saved(flag, run):
    run._loop._step_end._saves.salvage(60)
    _pause(flag, run)


@pytest.mark.parametrize(("place", "flags"), [("4", ("--spawn", 2, "--log-every", 100)), ("in-export", ())])
def test_a_job_whose_folder_was_deleted_and_reused_writes_nothing_there(tmp_path, place, flags):
    out, flag = tmp_path / "run", tmp_path / place
    first = harness.start_cli(kit.command(out, "--keep", 1, *flags), before=partial(_pause_unheard, flag))
    first.wait_until(flag.exists)
    shutil.rmtree(out)
    kit.train(out, "--seed", 1, "--steps", 2)
    finished = kit.contents(out)
    flag.unlink()
    result = first.wait()
    assert result.returncode == 1 and "lost its lock" in result.stderr, result.output
    assert kit.contents(out) == finished


def test_no_rank_of_a_job_that_lost_its_lease_marks_the_other_run_as_failed(tmp_path):
    out, flag = tmp_path / "run", tmp_path / "paused"
    first = harness.start_cli(kit.command(out, "--spawn", 2), before=kit.at_step(1, partial(_pause, flag), rank=0))
    first.wait_until(flag.exists)
    for pid in (first.pid, *first.rank_pids):
        os.kill(pid, signal.SIGSTOP)
    (out / ".lock.lease").unlink()  # in place of 20 s
    assert start_on("b", out, 20).wait().returncode == 0
    finished = kit.contents(out)
    for pid in (first.pid, *first.rank_pids):
        os.kill(pid, signal.SIGCONT)
    result = first.wait(60)
    assert result.returncode == 1 and "lost its lock" in result.stderr and kit.contents(out) == finished
