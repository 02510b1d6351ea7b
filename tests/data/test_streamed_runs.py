"""Whole jobs under --stream, with shards of a few hundred bytes."""

import io
import json
import os
import random
import signal
import sys
import threading
import time
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from devkit.commands import main
from devkit.core import bucket, lease
from devkit.data import batches
from devkit.data.streaming import blocks, held_out, rows, shards
from devkit.loop.bucket.fetch import fetched
from devkit.run.run import Run
from tests.data.test_streaming import stories, write_files
from tests.support import chat_kit, harness, hub, s3
from tests.support import checkpoint_kit as kit
from tests.support.data_inputs import jsonl, write

FLAGS = ("--stream", "--model-set", "vocab_size=257", "--seq-len", 32, "--batch-size", 12, "--val-fraction", 0.05)


def _before(others, rank):
    shards.SHARD, blocks.OPEN_SHARDS, held_out.MOST_HELD_OUT, batches._READ_AHEAD_TOKENS = 256, 4, 1000, 1
    for other in others:
        other(rank)


def train(out, data, *flags, before=(), **options):
    return kit.train(out, *FLAGS, *flags, data=data, before=partial(_before, before), **options)


def assert_same_run(out, reference):
    assert len(kit.numbers(out)) == len(kit.numbers(reference))
    for ours, theirs in zip(kit.numbers(out), kit.numbers(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4) and ours["batch_checksum"] == theirs["batch_checksum"]
    weights = [load_file(each / "model" / "model.safetensors") for each in (out, reference)]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_a_run_is_the_same_on_any_ranks_and_across_resumes(tmp_path, seed):
    draw = random.Random(seed)
    data = write_files(tmp_path / "data", stories(100, seed), draw)
    flags = ("--seed", seed, "--steps", 10, *draw.sample(["--document-attention", "--no-packing"], seed % 2))
    assert "epoch 1 ends" in train(tmp_path / "whole", data, *flags).stdout
    layouts = [("--spawn", 3, "--dp-mode", "fsdp"), ("--spawn", 2, "--cp", 2), ("--spawn", 2, "--pp", 2), ()]
    for stop, layout in zip(
        sorted(draw.sample(range(2, 8), 2)), draw.sample(layouts, 2) if seed else [()], strict=False
    ):
        train(tmp_path / "run", data, *flags, *layout, before=[kit.stop_at(stop)])
    assert "Resuming" in train(tmp_path / "run", data, *flags, "--spawn", 2).stdout
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.slow
def test_eval_branches_and_refusals_of_a_streamed_run(tmp_path):
    data, out = write(tmp_path, "a.jsonl", jsonl(stories(300))), tmp_path / "run"
    train(out, data)
    result = harness.run_cli(["eval", out, "--json", "--backend", "cpu", "--spawn", 2], before=partial(_before, ()))
    assert json.loads(result.stdout)["loss"] == pytest.approx(kit.numbers(out)[-1]["val_loss"], abs=0.05), result.output
    trunk = ("--resume", kit.checkpoint(out, 4))
    train(tmp_path / "same", data, *trunk)
    assert kit.numbers(tmp_path / "same")[-4:] == kit.numbers(out)[-4:]
    assert "stream" in train(out, data, "--no-stream", status=2).stderr
    command = kit.command(tmp_path / "new", *FLAGS, data=data)
    command[command.index("--steps")] = "--epochs"
    assert "Give --steps or --tokens" in harness.run_cli(command, before=partial(_before, ())).stderr
    data.write_text(jsonl(["a new first row"]) + data.read_text())
    assert "--new-data" in train(out, data, "--steps", 9, status=2).stderr
    branch = (*trunk, "--new-data", "--val-fraction", 0)
    train(tmp_path / "branch", data, *branch)
    train(tmp_path / "stopped", data, *branch, before=[kit.stop_at(6)])
    train(tmp_path / "stopped", data, *branch)
    assert kit.numbers(tmp_path / "stopped") == kit.numbers(tmp_path / "branch")
    assert main(["prepare", "--stream", "--data", str(data), "--show", "1"]) == 0


def _read_slowly(seconds, flag, rank):
    """The twentieth shard takes so long, or until the flag is removed."""
    documents, calls = shards.Shards.documents, []

    def slow(self, shard):
        calls.append(shard)
        if len(calls) == 20:
            flag.touch()
            for _ in range(10 * seconds):
                time.sleep(0.1 * flag.exists())
        return documents(self, shard)

    shards.Shards.documents, rows._WAIT_WHEN_STOPPING = slow, 1


@pytest.mark.slow
def test_a_slow_read_is_no_timeout_and_a_signal_does_not_wait_for_it(tmp_path):
    data, flag = write(tmp_path, "a.jsonl", jsonl(stories(300))), tmp_path / "reading"
    flags = ("--spawn", 2, "--timeout", 8, "--steps", 12, "--save-every", 0)
    train(tmp_path / "slow", data, *flags, before=[partial(_read_slowly, 25, flag)])
    assert flag.exists()
    flag.unlink()
    before = partial(_before, [partial(_read_slowly, 200, flag)])
    job = harness.start_cli(kit.command(tmp_path / "run", *FLAGS, *flags, data=data), before=before)
    job.wait_until(lambda: flag.exists() and "step 1/12" in " ".join(job.stdout.split()))
    time.sleep(3)
    os.kill(job.pid, signal.SIGTERM)
    assert "still waiting to read" in job.wait(60).stderr and kit.saved_steps(tmp_path / "run")
    train(tmp_path / "run", data, *flags)
    kit.assert_identical(tmp_path / "run", tmp_path / "slow", step=12)


@pytest.mark.slow
def test_conversations_are_tuned_with_lora_across_a_resume(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=chat_kit.VOCABULARY, **sizes)).save_pretrained(model := tmp_path / "model")
    chat_kit.tokenizer().save_pretrained(model)
    data = write(tmp_path, "a.jsonl", chat_kit.lines({"messages": each} for each in chat_kit.conversations(150, 0)))

    def tune(out, *flags, before=(), status=0):
        words = ["finetune", "--model", model, "--data", data, "--stream", "--lora-rank", 2, "--log-every", 1, *flags]
        words += ["--backend", "cpu", "--precision", "fp32", "--out", tmp_path / out]
        result = harness.run_cli(words, before=partial(_before, before))
        assert result.returncode == status, result.output
        return result.stderr

    assert "Give --steps or --tokens" in tune("whole", status=2)
    assert "Give --seq-len" in tune("whole", "--steps", 8, status=2)
    tune("whole", *(flags := ("--steps", 8, "--seq-len", 128)))
    tune("run", *flags, before=[kit.stop_at(5)])
    tune("run", *flags, "--spawn", 2)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def _dawdle(rank):
    """So that checkpoints arrive while training goes on."""
    report = Run.report
    Run.report = lambda run, **values: (time.sleep(0.5), report(run, **values))


@pytest.mark.slow
def test_a_finished_job_does_not_wait_for_the_block_that_is_being_read_ahead(tmp_path):
    data, script = write(tmp_path, "a.jsonl", jsonl(stories(300))), tmp_path / "train.py"
    script.write_text(
        "import threading, time\n"
        "from devkit.data.streaming import shards\n"
        "from devkit.recipes.pretrain import main\n"
        "shards.SHARD, documents = 256, shards.Shards.documents\n"
        "def stuck(*args):\n"
        "    time.sleep(999 * (threading.current_thread() is not threading.main_thread()))\n"
        "    return documents(*args)\n"
        "shards.Shards.documents = stuck\n"
        "main()\n"
    )
    words = kit.command(tmp_path / "run", *FLAGS, "--steps", 1, data=data)[1:]
    assert harness.run_command([sys.executable, script, *words], timeout=120).returncode == 0


def _impatient(rank):
    bucket.PATIENCE = 0.2


@pytest.mark.slow
def test_restarts_outlast_an_outage_of_the_datas_bucket_that_spans_one_of_them(tmp_path):
    data = write(tmp_path, "data/a.jsonl", jsonl(stories(300))).parent
    train(tmp_path / "whole", data)
    with s3.serving() as server:
        s3.upload(data, url := s3.new_url())
        train(tmp_path / "run", url, before=[kit.stop_at(3)])
        server.fault = lambda *_: "error"
        command = kit.command(tmp_path / "run", *FLAGS, "--restarts", 1, data=url)
        job = harness.start_cli(command, before=partial(_before, [_impatient]))
        job.wait_for_output("restart 1 of 1")
        server.fault = None
        assert job.wait().returncode == 0, job.stderr
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def _blank_machine(disk, rank):
    os.environ["DEVKIT_CACHE"], lease.LEASE_SECONDS = str(disk / str(rank)), 2


@pytest.mark.slow
def test_with_data_and_run_in_a_faulty_bucket_killed_jobs_on_blank_machines_give_the_unbroken_run(tmp_path):
    chance, flags = random.Random(0), ("--steps", 16, "--save-every", 1, "--keep", 1)
    data = write_files(tmp_path / "data", stories(200), random.Random(5))
    train(tmp_path / "whole", data, *flags)
    with s3.serving() as server:
        s3.upload(data, corpus := (url := s3.new_url()).replace("runs/one", "corpus"))
        command = kit.command(tmp_path / "unused", *FLAGS, *flags, "--out", url, data=corpus)
        for number, ranks in enumerate([3, 1, 2, 2]):
            writes, last, is_due = [], chance.randrange(8, 20) if number < 3 else None, threading.Event()

            def fault(method, path, writes=writes, last=last, is_due=is_due):
                writes += [path] * (method == "PUT" and "/checkpoints/" in path)
                if len(writes) == last:
                    is_due.set()
                return "cut" if is_due.is_set() else chance.choice([None] * 19 + ["error"])

            server.fault = fault
            before = partial(_before, [partial(_blank_machine, tmp_path / f"disk-{number}"), _dawdle])
            with harness.start_cli([*command, "--spawn", ranks], before=before) as job:
                job.wait_until(lambda job=job, is_due=is_due: is_due.is_set() or job.poll() == 0)
                output = job.stdout
        server.fault = None
        assert "Resuming from" in output
        assert_same_run(fetched(url, "model"), tmp_path / "whole")


@pytest.mark.slow
def test_a_hub_dataset_is_streamed_by_ranges_and_gives_the_run_of_its_files(tmp_path):
    chance, files = random.Random(0), {}
    for number in range(24):
        texts = [chance.randbytes(1000).hex() for _ in range(1100)]
        pq.write_table(pa.table({"text": texts}), sink := io.BytesIO(), row_group_size=100, compression="none")
        files[f"data/train-{number:05}-of-00024.parquet"] = sink.getvalue()
    pq.write_table(pa.table({"text": stories(50)}), sink := io.BytesIO())
    files["data/validation-00000-of-00001.parquet"] = sink.getvalue()
    for name, content in files.items():
        write(tmp_path / "local", name, content)
    flags = (*FLAGS, "--val-fraction", 0, "--steps", 2)
    kit.train(tmp_path / "whole", *flags, "--val-data", tmp_path / "local", data=tmp_path / "local")
    with hub.serving(files, tmp_path / "home") as server:
        command = kit.command(tmp_path / "run", *flags, "--val-data", hub.NAME, "--spawn", 2, data=hub.NAME)
        result = harness.run_command([sys.executable, "-m", "devkit", *command], env=server.env, cwd=harness.ROOT)
        assert result.returncode == 0, result.output
        assert server.bytes_sent < 1.5 * sum(map(len, files.values()))  # once for both ranks, with what is read ahead
        branch = ("--resume", kit.checkpoint(tmp_path / "run", 2), "--new-data", "--no-stream", "--steps", 3)
        command = kit.command(tmp_path / "branch", *FLAGS, *branch, data=hub.NAME)
        result = harness.run_command([sys.executable, "-m", "devkit", *command], env=server.env, cwd=harness.ROOT)
        assert "the trunk has streamed it" in result.stderr, result.output
    assert kit.run_json(tmp_path / "run")["data"]["revisions"] == {hub.NAME: hub.COMMIT}
    assert_same_run(tmp_path / "run", tmp_path / "whole")
