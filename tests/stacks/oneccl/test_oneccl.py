"""Training, resuming and the doctor on Intel's real oneCCL, under each launcher."""

import functools
import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from backends.base import Backend
from backends.xpu import XpuBackend
from tests.stacks.oneccl import launchers
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts

RANKS = 4
# It makes each job's first collective, which in training is one over two of the four ranks, and a checkpoint.
FIRST = "llama --tp 2 --save-every 1 --keep 0"
# The other axes, under the launcher that runs each at every commit. The slow suite runs it under the other three.
AXES = {
    "llama": "torchrun",
    "gpt2 --dp-mode fsdp --deferred-init": "mpich-hydra",
    "llama --dp-mode hsdp --dp-shard 2": "intel-hydra",
    "mistral --cp 2": "spawn",
    "deep --pp 2 --pp-schedule interleaved": "spawn",
    "balanced-mixtral --ep 2": "spawn",
}
PAIRS = (
    "qwen3 --tp 2 --sequence-parallel --no-loss-parallel",
    "llama --tp 2 --cp 2 --dp-mode fsdp --deferred-init",
    "llama --pp 2 --tp 2 --activation-checkpointing",
    "llama --pp 2 --dp-mode fsdp --no-packing",
    "llama --pp 2 --pp-schedule zero-bubble",
    "three-heads --cp 4",
    "olmoe --ep 2 --tp 2 --dp-mode fsdp",
)


def train_cases(launcher, folder, cases):
    with (
        mock.patch.object(harness, "run_ranks", functools.partial(launchers.run_ranks, launcher)),
        # Aurora's module exports these for its own mpiexec. Each of these launchers needs them corrected.
        mock.patch.dict(os.environ, CCL_PROCESS_LAUNCHER="pmix", CCL_ATL_TRANSPORT="mpi"),
    ):
        return layouts.train_cases(folder, RANKS, cases, backend="oneccl").values()


def assert_axes_match(outcomes):
    for outcome in outcomes:
        layouts.assert_matches_plain(outcome)
        assert outcome.run_json["backend"]["collective"] == "xccl"


@pytest.mark.parametrize("launcher", launchers.LAUNCHERS)
def test_a_launchers_axes_and_a_resume_under_another_layout_match_the_plain_loop(launcher, tmp_path):
    own, first_step = [case for case in AXES if AXES[case] == launcher], kit.checkpoint(tmp_path / f"run-{RANKS}-0", 1)
    *axes, resumed = train_cases(launcher, tmp_path, [FIRST, *own, f"llama --dp-mode fsdp --resume {first_step}"])
    assert_axes_match(axes)
    close = {"rtol": 0, "atol": layouts.TOLERANCE}
    torch.testing.assert_close(resumed.gradients, resumed.expected.gradients[1:], **close)
    torch.testing.assert_close([line["loss"] for line in resumed.metrics[-2:]], resumed.expected.losses[1:], **close)
    assert resumed.metrics[-1]["val_loss"] == pytest.approx(resumed.expected.val_loss, abs=layouts.TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", launchers.LAUNCHERS)
def test_the_other_axes_match_the_plain_loop(launcher, tmp_path):
    assert_axes_match(train_cases(launcher, tmp_path, [case for case in AXES if AXES[case] != launcher]))


@pytest.mark.slow
def test_pairs_of_axes_match_the_plain_loop(tmp_path):
    assert_axes_match(train_cases("spawn", tmp_path, PAIRS))


def _sum_within_pairs(rt):
    mesh = rt.backend.create_mesh((2, 2), ("outer", "inner"))
    dist.all_reduce(total := torch.tensor([float(rt.rank)]), group=mesh.get_group("inner"))
    return total.item()


def test_a_jobs_first_collective_may_be_on_a_subgroup():
    assert harness.run_ranks(_sum_within_pairs, RANKS, backend="oneccl", launch_timeout=60) == [1, 1, 5, 5]


def _doctor(*flags, connects_first=True):
    from devkit.commands import main

    if not connects_first:
        XpuBackend.init_process_group = Backend.init_process_group
    return main(["doctor", "--json", "--backend", "oneccl", "--spawn", str(RANKS), *flags])


def checks_of(result):
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def test_the_doctor_passes_every_collective():
    result = harness.start_call(_doctor, "--checks", "collectives", "--timeout", "200").wait()
    assert result.returncode == 0, result.output
    assert {"mesh groups", "uneven all-to-all", "send and receive", "FP8 all-gather"} <= checks_of(result).keys()


def test_the_doctor_catches_a_library_that_cannot_begin_on_a_subgroup():
    result = harness.start_call(_doctor, "--checks", "collectives", "--timeout", "15", connects_first=False).wait()
    assert result.returncode == 1 and checks_of(result)["mesh groups"]["status"] == "failed", result.output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", launchers.LAUNCHERS[1:])
def test_the_doctor_passes_under_a_launcher(launcher, tmp_path):
    groups = ("collectives", "speed", "training", "resume")
    flags = ("--json", "--backend", "oneccl", "--timeout", 300, "--checks", *groups)
    line = [*launchers.command(launcher, RANKS), "devkit", "doctor", *flags]
    result = harness.run_command(line, timeout=900, env={"HOME": tmp_path}, cwd=tmp_path)
    assert result.returncode == 0 and checks_of(result)["save and resume"]["status"] == "passed", result.output


def _process_launcher(rt):
    assert rt.sum(1).item() == rt.world_size
    return os.environ["CCL_PROCESS_LAUNCHER"], os.environ["CCL_ATL_TRANSPORT"]


def test_what_auroras_module_exports_is_corrected_and_told_once(capsys):
    env = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi"}
    assert harness.run_ranks(_process_launcher, 2, backend="oneccl", env=env) == [("none", "ofi")] * 2
    assert capsys.readouterr().out.count("CCL_PROCESS_LAUNCHER=pmix cannot work") == 1


def _receive_from_each_other(run):
    dist.recv(torch.zeros(1), 1 - dist.get_rank())


def test_a_job_whose_ranks_all_wait_in_oneccl_ends_and_names_the_step(tmp_path):
    flags, before = ("--backend", "oneccl", "--spawn", 2, "--timeout", 15), kit.at_step(3, _receive_from_each_other)
    result = kit.train(tmp_path / "run", *flags, status=1, before=before)
    assert "error: the job hangs in step 3, at " in result.stderr and kit.saved_steps(tmp_path / "run") == [2]
