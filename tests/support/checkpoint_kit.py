"""Minute runs of the real recipe, and the faults that the checkpoint tests inject into them."""

import json
import os
import signal
from functools import partial

import numpy as np
import torch

from devkit.loop.checkpoint.manifest import verify
from devkit.loop.checkpoint.storage import TensorReader
from devkit.loop.report.metrics import read_metrics
from tests.support import harness

MODEL = ("hidden_size=16", "intermediate_size=32", "num_hidden_layers=2", "vocab_size=67")
DROPOUT = ("--model-set", "attention_dropout=0.2")
STEPS = 8


def write_tokens(path, seed=0):
    """20 training windows of 8, so that step 4 of 6 rows spans two epochs. Raw tokens spare the tests a tokenizer."""
    np.random.default_rng(seed).integers(0, 67, 202).astype("uint16").tofile(path)
    return path


def command(out, *flags, data=None):
    """The data lies beside `out`. Later flags win, and --model-set adds."""
    data = data or write_tokens(out.parent / "tokens.bin")
    return [
        *("pretrain", "--backend", "cpu", "--threads", 1, "--precision", "fp32", "--model-set", *MODEL),
        *("--data", data, "--token-dtype", "uint16", "--val-fraction", 0.2, "--seq-len", 8, "--batch-size", 6),
        *("--steps", STEPS, "--lr", 0.01, "--log-every", 1, "--eval-every", 4, "--save-every", 2, "--keep", 0),
        *("--out", out, *flags),
    ]


def train(out, *flags, status=0, data=None, **options):
    result = harness.run_cli(command(out, *flags, data=data), **options)
    assert result.returncode == status, result.output
    return result


def refused(out, *flags, **options):
    """The one message of a command that must leave the folder as it was."""
    before = contents(out)
    result = train(out, *flags, status=2, **options)
    assert contents(out) == before
    assert result.output.count("error:") == 1 and "Traceback" not in result.output, result.output
    return result.stderr


def contents(folder):
    if not folder.exists():
        return None
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run_json(out):
    return json.loads((out / "run.json").read_text())


def checkpoint(out, step):
    return out / "checkpoints" / f"step-{step:08d}"


def saved_steps(out):
    """Fails unless every folder with a checkpoint's name is whole."""
    return [verify(path).step for path in sorted(out.glob("checkpoints/step-*"))]


def leftovers(out):
    return list(out.rglob(".partial-*"))


def tensors(path, prefixes=("model.", "optimizer.")):
    reader = TensorReader(verify(path))
    return {name: reader.read(name) for name in reader.entries if name.startswith(prefixes)}


def numbers(out):
    """metrics.jsonl without its timings."""
    fields = ("step", "loss", "grad_norm", "lr", "tokens", "val_loss", "batch_checksum", "loss_scale")
    return [{field: line[field] for field in fields if field in line} for line in read_metrics(out)]


def assert_identical(out, reference, step=STEPS):
    assert numbers(out) == numbers(reference)
    assert [line["step"] for line in numbers(out)] == list(range(1, step + 1))
    torch.testing.assert_close(tensors(checkpoint(out, step)), tensors(checkpoint(reference, step)), rtol=0, atol=0)
    weights = "model/model.safetensors"
    assert (out / weights).read_bytes() == (reference / weights).read_bytes()
    assert run_json(out)["status"] == "finished"
    assert not leftovers(out)


def flip_byte(path, where=0.5):
    content = bytearray(path.read_bytes())
    content[int((len(content) - 1) * where)] ^= 0x01
    path.write_bytes(content)


def _hook_report(step, only_rank, action, rank):
    from devkit.run.run import Run

    report = Run.report

    def report_after_action(run, **values):
        if run._batch.step == step and only_rank in (None, rank):
            action(run)
        report(run, **values)

    Run.report = report_after_action


def at_step(step, action, rank=None):
    """A `before` hook for the harness: `action(run)` happens between that step's update and its report."""
    return partial(_hook_report, step, rank, action)


def _signal_self(number, run):
    os.kill(os.getpid(), number)


def send(number):
    return partial(_signal_self, number)


def stop_at(step):
    """One rank stops after this very step. Several may vote for one step more."""
    return at_step(step, send(signal.SIGTERM), rank=0)
