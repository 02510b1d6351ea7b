"""The lock on a filesystem whose flock does not reach other hosts, as GPFS's does not."""

import fcntl
import os
import signal
import socket
import threading
import time
from functools import partial

import pytest

from devkit.commands import main
from devkit.core import lease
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
