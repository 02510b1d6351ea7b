"""--restarts: a job recovers by itself, to the numbers of one that never failed."""

import os
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import devkit
from devkit.launchers.placement import elastic_size
from tests.support import checkpoint_kit as kit
from tests.support import harness

FLAGS = ("--steps", 6, "--save-every", 2, "--batch-size", 12)


def _fail(action, step, rank, once, own_rank):
    """`action` runs on that rank before the report of that step: always, or with `once` until that file exists."""
    report = devkit.Run.report

    def failing(run, **numbers):
        if (run._loop.step, own_rank) == (step, rank) and not (once and once.exists()):
            if once:
                once.touch()
            action()
        report(run, **numbers)

    devkit.Run.report = failing


def _signal(number):
    os.kill(os.getpid(), number)


def _raise():
    raise ValueError("a fault in the code")


def _weights(out):
    return load_file(out / "model" / "model.safetensors")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    kit.train(out := tmp_path_factory.mktemp("unbroken") / "run", *FLAGS, "--spawn", 2)
    return out


@pytest.mark.parametrize("action", [partial(_signal, signal.SIGKILL), partial(_signal, signal.SIGSTOP), _raise])
def test_a_killed_frozen_or_failed_rank_is_recovered_from(tmp_path, unbroken, action):
    command = kit.command(tmp_path / "run", *FLAGS, "--spawn", 2, "--restarts", 1, "--timeout", 8)
    result = harness.run_cli(command, before=partial(_fail, action, 5, 1, tmp_path / "failed"))
    assert result.returncode == 0 and "restart 1 of 1" in result.stderr and "Resuming" in result.stdout, result.output
    assert kit.numbers(tmp_path / "run") == kit.numbers(unbroken)
    torch.testing.assert_close(_weights(tmp_path / "run"), _weights(unbroken), rtol=0, atol=0)


def test_an_error_that_repeats_at_one_step_and_a_refusal_are_not_retried(tmp_path):
    command = kit.command(tmp_path / "run", *FLAGS, "--restarts", 9)
    result = harness.run_cli(command, before=partial(_fail, _raise, 3, 0, None))
    assert result.returncode == 1 and result.stderr.count("rank 0 failed: ValueError") == 2, result.output
    assert "twice at the same step" in result.stderr
    result = harness.run_cli([*command, "--resume", "never"])
    assert result.returncode == 2 and result.stderr.count("error: ") == 1 and "restart 1" not in result.stderr


def _die_on_device_1(rank):
    from backends.cpu import CpuBackend

    if CpuBackend.taken == 1:
        _fail(partial(_signal, signal.SIGKILL), 3, rank, None, rank)


def _note_devices_and_train(argv):
    from backends.cpu import CpuBackend
    from devkit.commands import main

    activate = CpuBackend.activate

    def noting(self, placement):
        CpuBackend.taken = placement.local_rank
        activate(self, placement)

    CpuBackend.activate = noting
    return main([str(word) for word in argv])


def test_a_device_that_keeps_failing_is_left_out_and_the_run_keeps_its_default_folder(tmp_path):
    flags = ("--steps", 6, "--save-every", 1, "--batch-size", 4)
    kit.train(tmp_path / "unbroken", *flags)
    command = list(kit.command(tmp_path / "unbroken", *flags, "--spawn", 4, "--restarts", 2))
    del command[(index := command.index("--out")) : index + 2]
    result = harness.start_call(_note_devices_and_train, command, before=_die_on_device_1, cwd=tmp_path).wait()
    assert result.returncode == 0 and "device 1 keeps failing" in result.stderr, result.output
    (out,) = (tmp_path / "runs").iterdir()
    assert kit.run_json(out)["world_size"] == 2  # Three do not divide the batch.
    torch.testing.assert_close(_weights(out), _weights(tmp_path / "unbroken"), rtol=0, atol=1e-5)


def test_under_slurm_a_failure_requeues_until_it_repeats(tmp_path):
    (scontrol := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    scontrol.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": tmp_path, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0}
    env |= {"SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_TASKS_PER_NODE": 2, "SLURM_NODEID": 0}
    env |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_JOB_END_TIME": 2**32}

    def attempt(count, before, *flags):
        command = kit.command(tmp_path / "run", *FLAGS, "--restarts", 5, *flags)
        places = [{"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_RESTART_COUNT": count} for rank in (0, 1)]
        jobs = [harness.start_cli(command, env=env | place, cwd=tmp_path, before=before) for place in places]
        statuses = [job.wait().returncode for job in jobs]
        return statuses, (tmp_path / "calls").read_text(), len(list(tmp_path.glob(".devkit-restarts*")))

    assert attempt(0, partial(_fail, _raise, 3, 1, None)) == ([1, 1], "requeue 7\n", 1)
    assert attempt(1, partial(_fail, _raise, 3, 1, None)) == ([1, 1], "requeue 7\n", 0)
    assert attempt(0, None, "--resume", "never") == ([2, 2], "requeue 7\n", 0)


@pytest.mark.parametrize(
    ("nnodes", "size"), [("--nnodes=1:4", "1:4 x 8"), ("--nnodes 2", None), ("--nnodes 2:2", None)]
)
def test_an_elastic_job_is_named_after_its_range_of_hosts(monkeypatch, nnodes, size):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr("psutil.Process.cmdline", lambda self: ["torchrun", *nnodes.split(), "train.py"])
    assert elastic_size() == size


def _flip_a_bit_once(marker, rank):
    report = devkit.Run.report

    def flipping(run, **numbers):
        if (run._loop.step, rank) == (3, 2) and not marker.exists():
            marker.touch()
            next(iter(run._model.parameters())).detach().view(-1).view(torch.int32)[5] ^= 1 << 20
        report(run, **numbers)

    devkit.Run.report = flipping


def test_a_flipped_bit_is_recovered_from(tmp_path):
    kit.train(tmp_path / "unbroken", *FLAGS, "--spawn", 3)
    command = kit.command(tmp_path / "run", *FLAGS, "--spawn", 3, "--restarts", 1)
    result = harness.run_cli(command, before=partial(_flip_a_bit_once, tmp_path / "flipped"))
    assert result.returncode == 0 and "rank 2" in result.stderr and "restart 1 of 1" in result.stderr, result.output
    torch.testing.assert_close(_weights(tmp_path / "run"), _weights(tmp_path / "unbroken"), rtol=0, atol=0)
