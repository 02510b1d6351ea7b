"""Damage, kills within a save, failed writes and numbers that are not finite. Each is injected for real."""

import json
import os
import pickle
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from devkit.core import durable
from devkit.loop.checkpoint import manifest, storage, writer
from devkit.loop.checkpoint.folder import read_run
from tests.support import checkpoint_kit as kit
from tests.support.checkpoint_kit import checkpoint, refused, run_json, saved_steps, train

TWO = ("--spawn", 2)
SHARD = "__0_0.distcp"


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference") / "run"
    train(out)
    return out


@pytest.fixture(scope="module")
def reference_of_two(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference") / "run"
    train(out, *TWO)
    return out


@pytest.fixture
def run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def _truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("damage", "file"),
    [
        (kit.flip_byte, SHARD),
        (kit.flip_byte, ".metadata"),
        (kit.flip_byte, "manifest.json"),
        (kit.flip_byte, "transformers/config.json"),
        (_truncate, SHARD),
        (Path.unlink, SHARD),
        (Path.unlink, "manifest.json"),
    ],
)
def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(run, reference, damage, file):
    damage(checkpoint(run, 8) / file)
    output = train(run).stdout
    assert f"step-00000008 is damaged: {file}" in output and "after step 6" in output
    assert (run / "checkpoints" / "damaged-step-00000008").is_dir()
    kit.assert_identical(run, reference)


def test_with_no_whole_checkpoint_or_a_named_damaged_one_it_refuses(run, tmp_path):
    for step in (2, 4, 6, 8):
        kit.flip_byte(checkpoint(run, step) / SHARD)
    assert "Every checkpoint" in refused(run)
    assert "is damaged" in refused(tmp_path / "branch", "--resume", checkpoint(run, 4))


class _MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_runs_no_code_even_when_the_checksums_agree(run, tmp_path):
    path = checkpoint(run, 4)
    (path / ".metadata").write_bytes(pickle.dumps(_MakesAFolder(tmp_path / "ran")))
    content = json.loads((path / "manifest.json").read_text())
    content["files"][".metadata"] = manifest.describe_file(path / ".metadata")
    manifest.write_manifest(path, content)
    assert "asks to run" in refused(tmp_path / "branch", "--resume", path)
    assert not (tmp_path / "ran").exists()


def _of_step_4(*args):
    return any(isinstance(arg, Path) and "step-00000004" in arg.name for arg in args)


def _is_second_write_of_step_4(file, data):
    return file.size > 0 and "step-00000004" in str(file.name)


def _kill_within_save(point, rank):
    places = {
        "before the data": (writer, "write_pieces", _of_step_4, 1),
        "within the data": (storage._HashedFile, "write", _is_second_write_of_step_4, 1),
        "before the manifest": (writer, "write_manifest", _of_step_4, 0),
        "before the rename": (durable, "publish", _of_step_4, 0),
        "while pruning": (shutil, "rmtree", lambda path: "step-00000002" in str(path), 0),
    }
    module, name, is_the_call, only_rank = places[point]
    function = getattr(module, name)

    def die_first(*args, **options):
        if rank == only_rank and is_the_call(*args):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)

    setattr(module, name, die_first)


@pytest.mark.parametrize(
    ("point", "newest"),
    [
        ("before the data", 2),
        ("within the data", 2),
        ("before the manifest", 2),
        ("before the rename", 2),
        ("while pruning", 4),
    ],
)
def test_a_kill_within_a_save_loses_only_the_steps_since_the_last(tmp_path, reference_of_two, point, newest):
    out = tmp_path / "run"
    assert (
        "was killed by SIGKILL"
        in train(out, *TWO, "--keep", 1, status=1, before=partial(_kill_within_save, point)).stderr
    )
    assert saved_steps(out) == [newest]
    assert read_run(out)["status"] == "failed"
    assert f"after step {newest}" in train(out, *TWO, "--keep", 1).stdout
    kit.assert_identical(out, reference_of_two)


def _limit_file_size(run):
    run._loop._step_end._saves.wait()
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_write_that_fails_is_explained_and_harms_nothing(tmp_path, reference_of_two):
    out = tmp_path / "run"
    result = train(out, *TWO, "--keep", 1, status=1, before=kit.at_step(3, _limit_file_size, rank=1))
    assert "step 4 could not be written" in result.stderr and "File too large, on rank 1" in result.stderr
    assert "Traceback" not in result.stderr
    assert (saved_steps(out), kit.leftovers(out), run_json(out)["status"]) == ([2], [], "failed")
    train(out, *TWO)
    kit.assert_identical(out, reference_of_two)


def _fill_the_disk(run):
    """From here on, the kernel answers each write of a checkpoint as a full disk does."""
    run._loop._step_end._saves.wait()
    opened = storage._HashedFile.__init__
    storage._HashedFile.__init__ = lambda file, path: opened(file, Path("/dev/full"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_as_the_cause(tmp_path):
    result = train(tmp_path / "run", "--keep", 1, status=1, before=kit.at_step(3, _fill_the_disk))
    assert "the disk is full" in result.stderr and "step-00000002 is whole" in result.stderr
    assert saved_steps(tmp_path / "run") == [2]


def _poison(what, rank):
    from devkit.lm.engine.network import Network

    run = Network.forward

    def poisoned(network, *args):
        loss = run(network, *args)
        if network._step == 3 and rank == 1 and network.training:
            if what == "loss":
                return loss + torch.inf  # Its gradients are finite.
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss

    Network.forward = poisoned


@pytest.mark.parametrize(("what", "flags"), [("loss", ()), ("gradient", ("--dp-mode", "fsdp", "--log-every", 100))])
def test_a_step_that_is_not_finite_stops_the_run(tmp_path, what, flags):
    result = train(tmp_path / "run", *TWO, *flags, status=1, before=partial(_poison, what))
    assert "Step 3 is not finite" in result.stderr and result.stderr.count("error:") == 1
    assert (saved_steps(tmp_path / "run"), run_json(tmp_path / "run")["status"]) == ([2], "failed")


def test_a_skipped_step_warns_and_changes_nothing(tmp_path):
    out = tmp_path / "run"
    result = train(
        out, *TWO, "--on-nonfinite", "skip", "--save-every", 1, "--steps", 4, before=partial(_poison, "gradient")
    )
    assert "Step 3 is not finite" in result.stdout and "skipped" in result.stdout
    before, skipped, after = (kit.tensors(checkpoint(out, step)) for step in (2, 3, 4))
    torch.testing.assert_close(skipped, before, rtol=0, atol=0)
    assert all(tensor.isfinite().all() and not torch.equal(tensor, before[name]) for name, tensor in after.items())


def _spoil_a_weight(run):
    run._model.parameters()[-1].data[0] = torch.nan


def test_weights_that_are_not_finite_never_replace_a_good_checkpoint(tmp_path):
    flags = ("--keep", 1, "--eval-every", 0, "--on-nonfinite", "skip")
    assert (
        "no checkpoint was written"
        in train(tmp_path / "run", *flags, status=1, before=kit.at_step(4, _spoil_a_weight)).stderr
    )
    assert saved_steps(tmp_path / "run") == [2]
