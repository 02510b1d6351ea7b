"""A real pretrained model, and installing devkit as its users do."""

import json
import shutil
import sys
import sysconfig

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from devkit.data.sampling.sampler import step_indices
from devkit.models.weights.adapters import import_peft
from tests.support import checkpoint_kit as kit
from tests.support import harness

pytestmark = pytest.mark.slow

SMOLLM2, SEQ_LEN, BATCH = "HuggingFaceTB/SmolLM2-135M", 64, 2
TEXT = harness.ROOT / "LICENSE"


def train(name, out, *flags):
    shape = ("--seq-len", SEQ_LEN, "--batch-size", BATCH, "--steps", 2, "--log-every", 1, "--val-fraction", 0)
    argv = ["pretrain", "--backend", "cpu", "--precision", "fp32", "--model", name, "--pretrained", "--data", TEXT]
    result = harness.run_cli([*argv, *shape, "--out", out, *flags], timeout=900)
    assert result.returncode == 0, result.output
    numbers = [line[field] for line in kit.numbers(out) for field in ("loss", "grad_norm")]
    shutil.rmtree(out)
    return numbers


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train(SMOLLM2, tmp_path_factory.mktemp("one") / "run")


def test_the_first_loss_is_transformers_own(tmp_path):
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(TEXT.read_text())["input_ids"]
    windows = step_indices(0, (len(ids) - 1) // SEQ_LEN, BATCH, 1)
    rows = torch.tensor([ids[index * SEQ_LEN : (index + 1) * SEQ_LEN + 1] for index in windows])
    expected = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)(rows, labels=rows).loss.item()
    assert train(SMOLLM2, tmp_path / "run", "--spawn", 2)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("layout", ["--spawn 3 --tp 3", "--spawn 2 --cp 2", "--spawn 2 --dp-mode fsdp --deferred-init"])
def test_each_layout_matches_one_process(tmp_path, one_process, layout):
    assert train(SMOLLM2, tmp_path / "run", *layout.split()) == pytest.approx(one_process, rel=1e-5)


def test_lora_teaches_facts_that_plain_transformers_then_tells(tmp_path):
    data = harness.ROOT / "examples/chats.jsonl"
    turns = [json.loads(line)["messages"] for line in data.read_text().splitlines()]
    argv = ["finetune", "--backend", "cpu", "--precision", "fp32", "--model", f"{SMOLLM2}-Instruct", "--data", data]
    shape = ("--lora-rank", 16, "--steps", 40, "--threads", 2)
    result = harness.run_cli([*argv, *shape, "--out", tmp_path / "run"], timeout=600)
    assert result.returncode == 0, result.output
    print(result.output)
    model, tokenizer = (kind.from_pretrained(tmp_path / "run/model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    for question, answer in turns:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].size(1) :]
        assert tokenizer.decode(written) == f"{answer['content']}<|im_end|>"
    adapted = import_peft().AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter", dtype=torch.float32)
    torch.testing.assert_close(adapted(**prompt).logits, model(**prompt).logits, rtol=0, atol=1e-3)
    shutil.rmtree(tmp_path / "run")


def succeed(*command, **options):
    result = harness.run_command(command, timeout=900, **options)
    assert result.returncode == 0, result.output
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains(tmp_path, source):
    """It installs what is committed. The dependencies are this environment's, which spares downloading torch."""
    target = f"git+file://{harness.ROOT}"
    if source == "wheel":
        succeed("git", "clone", "--quiet", harness.ROOT, tmp_path / "clone")
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        (target,) = tmp_path.glob("*.whl")
    succeed(sys.executable, "-m", "venv", environment := tmp_path / "environment")
    succeed(environment / "bin/pip", "install", "--no-deps", target)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    script = "import devkit.recipes.fp8 as recipe; print(recipe.__file__)"
    assert succeed(environment / "bin/python", "-c", script, cwd=tmp_path).startswith(str(site))
    output = succeed(
        environment / "bin/devkit", "pretrain", "--backend", "cpu", "--spawn", 2, "--steps", 5, cwd=tmp_path
    )
    assert "2 ranks" in output and "Finished at step 5" in output
