"""devkit eval, against transformers' own loss."""

import json
import math
import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from devkit.config.settings import Settings
from devkit.lm.amp.grad_buckets import GradientBuckets
from devkit.loop.report.metrics import read_metrics
from devkit.run.eval.harness import run_tasks
from tests.support import checkpoint_kit as kit
from tests.support import harness, model_kit
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

TEXT = "So: Ünïcode, then plain words; and 漢字 as well. " * 5 + "The end."


def plain_loss(name, ids, seq_len):
    """The summed loss. Each window goes through transformers alone, with its own labels."""
    model, total = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), 0.0
    for start in range(0, len(ids) - 1, seq_len):
        window = torch.tensor([ids[start : start + seq_len + 1]])
        with torch.no_grad():
            total += model(input_ids=window, labels=window).loss.item() * (window.size(1) - 1)
    return total


def evaluate(*words):
    result = harness.run_cli(["eval", *words, "--backend", "cpu", "--precision", "fp32", "--json"])
    assert result.returncode == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on a mix of two texts."""
    folder = tmp_path_factory.mktemp("eval")
    (folder / "a.txt").write_text(TEXT * 3)
    (folder / "b.txt").write_text("0123456789 " * 60)
    words = ["pretrain", "--backend", "cpu", "--precision", "fp32", "--model-set", *kit.MODEL[:3], "--seq-len", 16]
    words += ["--mix", f"{folder / 'a.txt'}=3", f"{folder / 'b.txt'}=1", "--val-fraction", 0.1, "--steps", 6]
    result = harness.run_cli([*words, "--save-every", 3, "--lr", 0.02, "--out", folder / "run"])
    assert result.returncode == 0 and "a.txt: 75% of the tokens, 1.17 epochs" in result.stdout, result.output
    (folder / "text.txt").write_text(TEXT + "Fin")
    return folder / "run"


@pytest.mark.parametrize(
    ("path", "flags"), [("", ("--micro-batch-size", 2**20)), ("checkpoints/step-00000006", ("--spawn", 3))]
)
def test_every_token_counts_once_on_any_ranks(run, path, flags):
    ids = list((run.parent / "text.txt").read_bytes())
    assert (len(ids) - 1) % 16, "The last window must be a short one."
    found = evaluate(run / path, "--data", run.parent / "text.txt", *flags)
    nats = plain_loss(run / "model", ids, 16)
    assert (found["tokens"], found["bytes"]) == (len(ids) - 1, len(ids) - 1)
    assert found["loss"] == pytest.approx(nats / (len(ids) - 1), abs=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert found["bits_per_byte"] == pytest.approx(found["loss"] / math.log(2))


def test_without_data_eval_measures_what_each_source_held_out(run):
    logged, sources = read_metrics(run)[-1], evaluate(run, "--max-tokens", 64)["sources"]
    first, second = (logged[f"val_loss/{name}"] for name in sources)
    assert logged["val_loss"] == pytest.approx(0.75 * first + 0.25 * second)
    assert list(sources.values())[1]["loss"] == pytest.approx(second, abs=1e-5)  # It has four whole windows.


def _forbid_gradients(rank):
    def fail(*args, **kwargs):
        raise AssertionError("Evaluation has made gradients, or room for them.")

    torch.autograd.backward = GradientBuckets.__init__ = fail


@pytest.mark.usefixtures("simulated_backends")
def test_eval_takes_no_memory_for_gradients_on_an_accelerator(run):
    words = ["eval", run, "--data", run.parent / "text.txt", "--backend", "tuned", "--precision", "bf16", "--json"]
    result = harness.run_cli(words, before=_forbid_gradients)
    assert result.returncode == 0, result.output
    ids = list((run.parent / "text.txt").read_bytes())
    nats = plain_loss(run / "model", ids, 16)
    assert json.loads(result.stdout)["loss"] == pytest.approx(nats / (len(ids) - 1), rel=0.01)


def test_sample_finds_a_model_as_eval_does(run):
    paths = (run, run / "checkpoints/step-00000006", run / "absent")
    whole, exported, absent = (harness.run_cli(["sample", path, "--backend", "cpu", "--tokens", 9]) for path in paths)
    assert (whole.returncode, exported.returncode, absent.returncode) == (0, 0, 2), whole.output + exported.output
    assert whole.stdout == exported.stdout and "Sampling from" in exported.stderr and "not a folder" in absent.stderr


def write_task(folder, pairs):
    (folder / "data.jsonl").write_text("".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in pairs))
    task = {"task": "mine", "dataset_path": "json", "test_split": "test", "output_type": "loglikelihood"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "c")}}
    task |= {"doc_to_text": "{{a}}", "doc_to_target": " {{b}}", "metric_list": [{"metric": "perplexity"}]}
    (folder / "mine.yaml").write_text(json.dumps(task))


def _as_under_torchrun(rt, folder):
    """The score in bf16 on a rank other than the host's first, and lm-eval's own."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    wrapped = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(folder))
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    own = simple_evaluate(wrapped, tasks=["mine"], task_manager=tasks, bootstrap_iters=0)["results"]["mine"]
    os.environ["LOCAL_RANK"] = "1"
    found = run_tasks(rt, Settings(model=str(folder), micro_batch_size=1), ["mine"], folder)
    return found["mine"]["perplexity"], own["perplexity,none"]


def test_tasks_get_lm_evals_own_scores_in_bf16_on_any_rank(tmp_path):
    model_kit.save("llama", tmp_path)
    model_kit.edit_config(tmp_path, max_position_embeddings=512)
    write_task(tmp_path, [(TEXT, "Fin")])
    ((found, own),) = harness.run_ranks(_as_under_torchrun, 1, tmp_path, precision="bf16")
    assert found == own


def test_a_local_task_runs_through_lm_eval(run, tmp_path):
    write_task(tmp_path, pairs := [("Ünïcode,", "then plain words"), ("0123", "456789")])
    found = evaluate(run, "--tasks", "mine", "--task-folder", tmp_path, "--seq-len", 64)["tasks"]["mine"]
    nats = [
        plain_loss(run / "model", list(f"{a} {b}".encode()), 64) - plain_loss(run / "model", list(a.encode()), 64)
        for a, b in pairs
    ]
    assert math.log(found["perplexity"]) == pytest.approx(sum(nats) / 2, rel=1e-4)


@pytest.mark.slow
def test_gpt2_gets_transformers_own_loss(tmp_path):
    name, text = "openai-community/gpt2", (harness.ROOT / "LICENSE").read_text() + TEXT
    (tmp_path / "text.txt").write_text(text)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text)["input_ids"]
    found, nats = evaluate(name, "--data", tmp_path / "text.txt", "--seq-len", 128), plain_loss(name, ids, 128)
    size = len(text.encode()) - len(tokenizer.decode(ids[:1]).encode())
    assert (found["tokens"], found["bytes"]) == (len(ids) - 1, size)
    assert (found["loss"], found["bits_per_byte"]) == pytest.approx(
        (nats / (len(ids) - 1), nats / math.log(2) / size), abs=1e-5
    )
