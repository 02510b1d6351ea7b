"""Each file of examples/configs keeps its layout and options, and runs with a smaller model, batch and data."""

import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import devkit
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.spec import ModelSpec, max_positions, resolve_config
from devkit.run.batch_shape import choose_shape
from tests.support import checkpoint_kit as kit
from tests.support import harness

FOLDER = harness.ROOT / "examples" / "configs"
LLAMA = (
    "--model-set hidden_size=32 intermediate_size=64 num_hidden_layers=1 num_attention_heads=2 num_key_value_heads=2"
)
SMALL = f"{LLAMA} head_dim=16 vocab_size=257 --tokenizer bytes"
# The recipe, the real job's ranks, and the flags that shrink it.
JOBS = {
    "smollm2-tinystories-3d": ("parallel3d", 8, f"--spawn 8 {SMALL} --data dataset"),
    "llama3.2-1b-fp8": ("fp8", 8, f"--spawn 2 {SMALL} --data dataset"),
    "gpt2-124m-tokens": ("parallel3d", 8, "--spawn 4 --model-set n_embd=24 n_layer=1"),
    "llama3-8b-slurm": ("parallel3d", 16, f"--spawn 2 {SMALL}"),
    "llama-mini-wikipedia-xpu": ("pretrain", 16, f"--spawn 2 {SMALL} --data dataset"),
}
CARD = """---
configs:
- config_name: stories
  default: true
  data_files: corpus/*.parquet
- config_name: 20231101.en
  data_files: corpus/*.parquet
---
"""


def test_every_file_is_tested():
    assert {path.stem for path in FOLDER.iterdir()} == {*JOBS, "trunk", "cooldown"}


SLOW = ("llama3.2-1b-fp8", "llama3-8b-slurm", "smollm2-tinystories-3d")  # two that compile, and one of eight ranks


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in JOBS]
)
def test_an_example_config_is_valid_at_full_size_and_runs_reduced(tmp_path, name):
    recipe, ranks, flags = JOBS[name]
    settings = devkit.parse_settings(["--config", str(FOLDER / f"{name}.toml")])
    config = resolve_config(settings)
    choose_shape(settings, ModelSpec(config, None, None, False, config.vocab_size, max_positions(config)), ranks, {})

    for folder in ("data/corpus", "data/openwebtext", "dataset/corpus"):
        (tmp_path / folder).mkdir(parents=True)
    for folder in ("data", "dataset"):
        pq.write_table(
            pa.table({"text": [f"Story {n} is short." for n in range(1000)]}), tmp_path / folder / "corpus/a.parquet"
        )
    (tmp_path / "dataset/README.md").write_text(CARD)
    for split, first in (("train", 49_000), ("val", 50_000)):
        np.arange(first, 50_257, dtype="uint16").tofile(tmp_path / f"data/openwebtext/{split}.bin")
    common = "--backend cpu --precision fp32 --seq-len 16 --batch-size 4 --steps 2 --eval-batches 1"
    argv = [recipe, "--config", FOLDER / f"{name}.toml", *common.split(), *flags.split()]
    result = harness.run_cli(argv, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.output
    run = kit.run_json(tmp_path / settings.out)
    kept = ("tp", "cp", "dp_mode", "fp8", "compile", "deferred_init", "time_limit", "split", "data_config")
    assert run["status"] == "finished" and all(run["settings"][key] == getattr(settings, key) for key in kept)


def test_the_campaign_runs_reduced(tmp_path):
    for folder, name in (("devkit/core", "errors.py"), ("docs/guides", "campaign.md")):
        (tmp_path / folder).mkdir(parents=True)
        words = (harness.ROOT / folder / name).read_text().split() * 9
        random.Random(0).shuffle(words)  # A held-out end that copies the training text would not validate.
        (tmp_path / folder / name).write_text(" ".join(words))
    common = ["--backend", "cpu", "--precision", "fp32", *LLAMA.split(), "--eval-batches", 1]
    trunk = kit.checkpoint(tmp_path / "runs" / "trunk", 2)
    for argv in (
        ["tokenizer", "--mix", "devkit/**/*.py=3", "docs/**/*.md=1", "--vocab-size", 300, "--out", "runs/tokenizer"],
        ["pretrain", "--config", FOLDER / "trunk.toml", *common, "--steps", 2, "--warmup-steps", 1],
        [
            "pretrain",
            "--config",
            FOLDER / "cooldown.toml",
            *common,
            "--resume",
            trunk,
            "--steps",
            4,
            "--decay-steps",
            2,
        ],
    ):
        result = harness.run_cli(argv, cwd=tmp_path)
        assert result.returncode == 0, result.output
    lines = read_metrics(tmp_path / "runs" / "cooldown")
    assert [(line["step"], line["lr"]) for line in lines] == [(3, 0.00195), (4, 0)]
    assert {"val_loss/devkit/**/*.py", "val_loss/docs/**/*.md"} <= lines[-1].keys()
