"""Runs in a bucket, against an S3 server on loopback. Each launch has an empty disk unless it says otherwise."""

import itertools
import json
import os
import random
import signal
import threading
import time
from contextlib import suppress
from functools import partial

import pytest
import torch

import devkit
from devkit.commands import main
from devkit.core import bucket, lease
from devkit.core.bucket import Bucket
from devkit.launchers.stopping import Stopper
from devkit.loop.bucket import uploader
from devkit.loop.bucket.fetch import fetched
from devkit.loop.bucket.lease import BucketLease
from devkit.loop.checkpoint.folder import read_run
from devkit.loop.checkpoint.manifest import verify
from devkit.loop.checkpoint.weights import read_state
from devkit.loop.report.metrics import read_metrics
from tests.loop import test_control as control
from tests.loop import test_frozen as frozen
from tests.support import checkpoint_kit as kit
from tests.support import harness, s3

_disks = itertools.count()


@pytest.fixture(scope="module")
def server():
    with s3.serving() as server:
        yield server


@pytest.fixture
def url(server):
    server.fault = None
    server.requests.clear()
    return s3.new_url()


def _on_own_disk(disk, patience, rank):
    """Ranks 0 and 1 share a host, and each other rank has its own."""
    os.environ["DEVKIT_CACHE"] = str(disk / f"host-{max(rank, 1)}")
    lease.LEASE_SECONDS, bucket.PATIENCE, uploader._PAUSE = 2, patience, 0.1


def machine(tmp_path, disk=None, patience=30):
    disk = tmp_path / (disk or f"disk-{next(_disks)}")
    return {"before": partial(_on_own_disk, disk, patience), "cwd": tmp_path, "timeout": 150}


def _call(rt, function, url, options):
    return function(rt, url, **options)


def run(tmp_path, url, ranks=1, function=control._train, *, disk=None, patience=30, **options):
    where = machine(tmp_path, disk, patience)
    return harness.run_ranks(_call, ranks, function, url, options, precision="fp32", threads=1, **where)[0]


def start(tmp_path, url, ranks=1, *, disk=None, patience=30, **options):
    where = machine(tmp_path, disk, patience)
    return harness.start_ranks(_call, ranks, control._train, url, options, precision="fp32", threads=1, **where)


def assert_unbroken(url, steps, **options):
    copy = fetched(url, "all")
    assert [line["step"] for line in read_metrics(copy)] == list(range(1, steps + 1))
    assert read_run(copy)["status"] == "finished"
    control.assert_weights(read_state(verify(kit.checkpoint(copy, steps)), "model"), steps, **options)


def _flaky(seed):
    chance = random.Random(seed)

    def fault(method, path):
        time.sleep(chance.choice([0, 0, 0.02]))
        return chance.choice([None] * 14 + ["error", "cut" if method == "PUT" else "error"])

    return fault


def _halve_the_rate(loop, state):
    state["optimizer"].param_groups[0]["lr"] /= 2
    return 1.0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_run_that_is_killed_at_random_requests_goes_on_from_empty_disks_and_other_ranks(tmp_path, server, url, seed):
    chance, flaky = random.Random(seed), _flaky(seed) if seed % 2 == 0 else lambda *_: None
    options = {"steps": 8, "save_every": 1, "keep": 1, "validate": _halve_the_rate, "after": _dawdle}
    for ranks, dp_mode in [(3, "fsdp"), (1, "ddp"), (2, "ddp")]:
        writes, last, is_due = itertools.count(), chance.randrange(4, 16), threading.Event()

        def fault(method, path, writes=writes, last=last, is_due=is_due):
            if is_due.is_set() or (method != "GET" and "/checkpoints/" in path and next(writes) == last):
                is_due.set()
                return "cut"
            return flaky(method, path)

        had, server.fault = s3.saved_steps(url), fault
        with start(tmp_path, url, ranks, dp_mode=dp_mode, **options) as job:
            job.wait_until(lambda job=job, is_due=is_due: is_due.is_set() or job.poll() == 0)
        server.fault = None
        assert max(s3.saved_steps(url), default=0) >= max(had, default=0)
    server.fault = flaky
    run(tmp_path, url, 2, dp_mode="fsdp", **options)
    server.fault = None
    assert_unbroken(url, 8, change_after=2)
    assert {name.split("/")[1] for name in Bucket(url).list("checkpoints")} <= {"step-00000008", "frozen"}
    assert not (tmp_path / "s3:").exists()


def _dawdle(loop):
    time.sleep(0.2)


def _pause_at_step_2(flag, loop):
    if loop.step == 2:
        flag.touch()
        while flag.exists():
            time.sleep(0.02)


def test_a_second_job_is_refused_and_one_that_lost_the_run_never_writes_there(tmp_path, url):
    flag = tmp_path / "paused"
    first = start(tmp_path, url, after=partial(_pause_at_step_2, flag), save_every=2, keep=1)
    first.wait_until(flag.exists)
    second = start(tmp_path, url).wait()
    assert second.returncode == 2 and f"Another job is running in --out {url}" in second.stderr, second.output
    assert read_run(fetched(url))["status"] == "running"
    os.kill(first.rank_pids[0], signal.SIGSTOP)
    run(tmp_path, url, steps=3)
    finished = s3.contents(url)
    flag.unlink()
    os.kill(first.rank_pids[0], signal.SIGCONT)
    result = first.wait()
    assert result.returncode == 1 and "lost its lock" in result.stderr, result.output
    assert {name: content for name, content in s3.contents(url).items() if name in finished} == finished
    assert s3.saved_steps(url) == [3]


def _fail_on_rank_1_when_told(flag, loop):
    _pause_at_step_2(flag, loop)
    if loop.step == 2 and torch.distributed.get_rank() == 1:
        raise ValueError("a fault in the code")


def _each_rank_on_its_own_disk(disk, rank):
    _on_own_disk(disk / str(rank), 30, rank)


@pytest.mark.slow
def test_another_host_of_a_job_that_lost_the_run_sends_no_run_json(tmp_path, url):
    flag, hosts = tmp_path / "paused", partial(_each_rank_on_its_own_disk, tmp_path)
    options = {"after": partial(_fail_on_rank_1_when_told, flag)}
    first = harness.start_ranks(_call, 2, control._train, url, options, before=hosts, cwd=tmp_path)
    first.wait_until(flag.exists)
    os.kill(first.rank_pids[0], signal.SIGSTOP)
    run(tmp_path, url, steps=3)
    flag.unlink()
    assert first.wait().returncode == 1
    (own,) = (tmp_path / "1").rglob("run.json")
    assert read_run(own.parent)["status"] == "failed"
    assert json.loads(Bucket(url).read("run.json"))["status"] == "finished"


def _margin_after_an_outage(rt, url):
    """Step 2 is saved, and arrives once the test has ended the outage."""
    seconds = []
    record_save = Stopper.record_save
    Stopper.record_save = lambda self, took: (seconds.append(took), record_save(self, took))

    def wait_for_the_upload(loop):
        while loop.step == 3 and not seconds:
            time.sleep(0.02)

    control._train(rt, url, steps=3, save_every=2, after=wait_for_the_upload)
    return seconds[0]


@pytest.mark.slow
def test_an_outage_that_has_passed_does_not_widen_the_deadlines_margin(tmp_path, server, url):
    refused = []

    def outage(method, path):
        if method == "PUT" and "/checkpoints/" in path:
            refused.append(time.monotonic())
            return "error" if refused[-1] < refused[0] + 8 else None

    server.fault = outage
    assert run(tmp_path, url, function=_margin_after_an_outage, patience=0.2) < 8 <= refused[-1] - refused[0]


def test_of_jobs_that_start_at_once_one_gets_the_run(url, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 5)
    leases, held, gate = [BucketLease(url, None) for _ in range(3)], [], threading.Barrier(3)

    def take(one):
        gate.wait()
        with suppress(devkit.Refusal):
            held.append(one.__enter__())

    for thread in (threads := [threading.Thread(target=take, args=(one,)) for one in leases]):
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(held) == 1
    held[0].check()
    held[0].__exit__()


@pytest.mark.slow
def test_an_outage_keeps_the_steps_on_each_hosts_disk_and_the_next_launch_there_sends_them(tmp_path, server, url):
    options = {"disk": "kept", "dp_mode": "fsdp", "save_every": 2, "keep": 1}
    run(tmp_path, url, steps=2)
    server.fault = lambda method, path: "error" if method == "PUT" and "/checkpoints/" in path else None
    result = start(tmp_path, url, 3, steps=6, patience=0.2, **options).wait()
    assert result.returncode == 1 and f"Step 6 could not be sent to {url}" in result.stderr, result.output
    assert f"It is kept in {tmp_path / 'kept'}" in result.stderr and s3.saved_steps(url) == [2]
    server.fault = None
    assert run(tmp_path, url, 3, steps=7, **options)[1] == [7]
    assert_unbroken(url, 7)


def _note_step(folder, loop):
    (folder / f"step-{loop.step}").touch()


def _val_loss(loop, state):
    return control.VAL_LOSSES[loop.step]


def test_training_never_waits_for_a_slow_bucket_which_then_gets_the_newest_and_the_best(tmp_path, server, url):
    def hold(method, path):
        while method == "PUT" and "/checkpoints/" in path and not (tmp_path / "step-12").exists():
            time.sleep(0.02)

    server.fault = hold
    options = {"save_every": 1, "keep": 1, "validate": _val_loss, "keep_best": "val_loss"}
    run(tmp_path, url, after=partial(_note_step, tmp_path), **options)
    assert s3.saved_steps(url) == [4, 12]
    assert not [path for _, path in server.requests if "step-00000007" in path]
    manifests = [index for index, (_, path) in enumerate(server.requests) if path.endswith("manifest.json")]
    deletions = [
        index for index, (method, path) in enumerate(server.requests) if method == "DELETE" and "step-" in path
    ]
    assert min(deletions) > manifests[1]
    assert_unbroken(url, 12)


@pytest.mark.slow
def test_damage_is_set_aside_frozen_weights_go_once_and_a_branch_starts_from_a_url(tmp_path, server, url):
    run(tmp_path, url, function=frozen.train, steps=3)
    assert len([path for method, path in server.requests if method == "PUT" and "/frozen/" in path]) == 1
    (shard,) = [name for name in Bucket(url).list("checkpoints/step-00000003") if name.endswith(".distcp")]
    Bucket(url).write(shard, Bucket(url).read(shard)[:-1] + b"?")
    assert main(["checkpoint", "verify", url]) == 1
    frozen.assert_plain(run(tmp_path, url, function=frozen.train, steps=4, seed=2), 4, frozen.new_net(16))
    assert "checkpoints/damaged-step-00000003/manifest.json" in Bucket(url).list()
    trunk = f"{url}/checkpoints/step-00000002"
    weights = run(tmp_path, tmp_path / "branch", function=frozen.train, steps=3, seed=2, resume=trunk)
    frozen.assert_plain(weights, 3, frozen.new_net(16))
    assert kit.run_json(tmp_path / "branch")["branched_from"] == trunk


def _stop_at_step_3(disk, rank):
    _on_own_disk(disk, 30, rank)
    kit.stop_at(3)(rank)


def test_a_recipe_moves_between_blank_machines_and_every_command_reads_it(tmp_path, url, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kit.train(tmp_path / "local")
    command = partial(kit.train, tmp_path / "unused", "--out", url, "--keep", 1)
    outputs = [command(before=partial(_stop_at_step_3, tmp_path / "first")).output]
    outputs += [command("--spawn", 3, "--dp-mode", "fsdp", **machine(tmp_path)).output]
    stored = s3.contents(url)
    outputs += [command(**machine(tmp_path)).output]
    assert f"Resuming from {url}/checkpoints/step-00000003" in outputs[1] and "already finished" in outputs[2]
    assert s3.contents(url) == stored and json.loads(stored["run.json"])["settings"]["out"] == url
    for ours, theirs in zip(kit.numbers(fetched(url)), kit.numbers(tmp_path / "local"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-5)
    assert not any(s3.SECRET in text for text in outputs) and not any(
        s3.SECRET.encode() in each for each in stored.values()
    )
    for words in (
        ["checkpoint", "list", url],
        ["checkpoint", "verify", f"{url}/checkpoints/step-00000008"],
        ["checkpoint", "export", url, "exported"],
        ["compare", url, "local"],
        ["plot", url],
        ["eval", f"{url}/checkpoints/step-00000008", "--backend", "cpu"],
        ["sample", url, "--tokenizer", "bytes", "--prompt", "0", "--tokens", "2", "--backend", "cpu"],
    ):
        assert (harness.run_cli(words).returncode if words[0] == "eval" else main(words)) == 0, capsys.readouterr()
    assert f"{url}/checkpoints/step-00000008: ok" in capsys.readouterr().out
    assert (tmp_path / "exported" / "model.safetensors").read_bytes() == stored["model/model.safetensors"]
    assert main(["checkpoint", "export", url, f"{url}/exported"]) == main(["plot", f"{url}-absent"]) == 2
    assert (tmp_path / "plot.png").exists() and not (tmp_path / "s3:").exists()


def test_a_bucket_that_is_missing_or_down_is_refused_before_training(tmp_path, server, url):
    result = start(tmp_path, "s3://no-such-bucket/run").wait()
    assert result.returncode == 2 and "does not exist" in result.stderr, result.output
    server.fault = lambda *_: "error"
    result = start(tmp_path, url, patience=0.2).wait()
    assert result.returncode == 2 and "cannot be reached" in result.stderr and "Traceback" not in result.stderr
