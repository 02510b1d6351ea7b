"""--model ADAPTER: a run starts as the model that peft loads from that folder."""

import contextlib
import io
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import devkit
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models.config.spec import resolve_model
from devkit.models.weights.adapters import import_peft
from devkit.models.weights.saved_adapter import follow_adapter, load_adapter
from tests.support import harness, layouts, model_kit, plain
from tests.support import lora_kit as kit

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# A family, the layout on two ranks, and peft's config.
CASES = {
    "patterns": (
        "llama",
        "--tp 2",
        {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"up_proj": 3}},
    ),
    "rows": ("llama", "--pp 2", {"trainable_token_indices": [97, 256], "lora_dropout": 0.1}),
    "experts": ("mixtral", "--ep 2", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
    "head": (
        "mistral",
        "--dp-mode fsdp",
        {"modules_to_save": ["lm_head"], "layers_to_transform": [1], "target_modules": ["o_proj"]},
    ),
    "fused": ("qwen3_moe", "", {"target_modules": ["v_proj", "gate_proj", "up_proj", "down_proj"]}),
    "conv1d": ("gpt2", "--tp 2", {"fan_in_fan_out": True}),
}
QUICK = ("patterns", "rows", "experts")


def save_adapter(folder, family, **fields):
    model_kit.save(family, folder / family)
    peft, base = import_peft(), AutoModelForCausalLM.from_pretrained(folder / family)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "target_modules": "all-linear"} | fields))
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data += kit.planted(name, weight.shape) / 2
    model.save_pretrained(folder / "adapter")
    return model.eval()


def _train_all(rt, commands):
    """Each run's validation loss before its first step."""
    from devkit.run import run as module

    module.print_sample, losses = lambda *args: None, []
    for argv in commands:
        with contextlib.redirect_stdout(io.StringIO()), devkit.Run(rt, devkit.parse_settings(argv)) as run:
            model = devkit.prepare_model(rt, run.spec, run.settings)
            optimizer = devkit.build_optimizer(model, run.settings)
            for batch in run.batches(model, optimizer):
                if batch.step == 1:
                    losses.append(run._validate()["val_loss"])
                lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
                run.report(loss=model.forward_backward(batch), grad_norm=rt.step(optimizer), lr=lr)
    return losses


def _command(folder, case, out, model):
    words = layouts.command(folder, case, folder / out)
    del words[words.index("--tokenizer") : words.index("--tokenizer") + 2]
    return [*words, "--model", str(folder / model), "--lr", "0.01"]


@torch.no_grad()
def _validation_loss(model):
    return plain.mean_loss(model, layouts._rows(layouts.VALIDATION, True)).item()


@pytest.mark.parametrize(
    "names", [QUICK, pytest.param(sorted(CASES.keys() - QUICK), marks=pytest.mark.slow)], ids=",".join
)
def test_a_run_starts_from_pefts_adapter_and_peft_loads_what_it_leaves(tmp_path, names):
    expected, commands = [], []
    for name in names:
        family, layout, fields = CASES[name]
        expected.append(_validation_loss(save_adapter(tmp_path / name, family, **fields)))
        commands.append(_command(tmp_path / name, f"{family} {layout}", "run", "adapter"))
    assert harness.run_ranks(_train_all, 2, commands, threads=1, timeout=600)[0] == pytest.approx(expected, abs=1e-5)
    for name in names:
        kit.assert_exports_agree(tmp_path / name / "run", kit.base_model(CASES[name][0]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma3"])
def test_a_run_goes_on_from_its_own_export_in_4_bits_and_with_new_tokens(tmp_path, family):
    model_kit.save(family, tmp_path / "base")
    tokenizer = model_kit.bytes_tokenizer()
    tokenizer.add_tokens(["ab"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    first = [*_command(tmp_path, "llama", "first", "base"), *kit.LORA, "--quantize", "nf4"]
    second = _command(tmp_path, "llama", "second", "first/adapter")
    losses = harness.run_ranks(_train_all, 1, [[*first, "--tokenizer", str(tmp_path / "tokenizer")], second])[0]
    assert losses[1] == pytest.approx(kit.read_metrics(tmp_path / "first")[-1]["val_loss"], abs=1e-5)
    assert json.loads((tmp_path / "second/run.json").read_text())["settings"]["quantize"] == "nf4"
    moved = Settings(model=str(tmp_path / "base"), adapter=str(tmp_path / "first/adapter"))
    assert follow_adapter(moved).quantize == "nf4"
    shutil.copytree(tmp_path / "second", tmp_path / "kept")
    assert harness.run_cli(["pretrain", *second, "--steps", 5, "--out", tmp_path / "kept"]).returncode == 0
    shutil.rmtree(tmp_path / "first")
    resumed = harness.run_cli(["pretrain", *second, "--steps", 5])
    assert resumed.returncode == 0 and "has changed or gone" in resumed.output, resumed.output
    assert kit.read_metrics(tmp_path / "second")[-1]["loss"] == kit.read_metrics(tmp_path / "kept")[-1]["loss"]
    refused = harness.run_cli(["pretrain", *second, "--steps", 6, "--model", tmp_path / "second/adapter"])
    assert refused.returncode == 2 and "began from another adapter" in refused.output


@pytest.mark.parametrize(
    ("fields", "edits", "flags", "message"),
    [
        ({"use_dora": True}, {}, {}, "it has use_dora=True"),
        ({}, {"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({}, {"peft_type": "IA3"}, {}, "it is IA3, and not LoRA"),
        ({}, {"r": 4}, {}, "does not fit this llama model"),
        ({}, {"target_modules": ["q_proj"]}, {}, "only one of them has"),
        ({}, {"base_model_name_or_path": "/gone"}, {}, "Give --model BASE --adapter"),
        ({"target_modules": ["lm_head"]}, {}, {}, "it adapts lm_head"),
        ({"modules_to_save": ["lm_head"]}, {}, {}, "which the model ties"),
        ({"modules_to_save": ["norm"]}, {}, {}, "norm.weight whole"),
        ({}, {}, {"lora_rank": 4}, "its rank is 3"),
        ({}, {}, {"lora_alpha": 1.0}, "its alpha is 8"),
        ({}, {}, {"lora_targets": ("q_proj",)}, "names other layers"),
    ],
)
def test_an_adapter_that_would_not_go_on_as_it_is_is_refused(tmp_path, fields, edits, flags, message):
    save_adapter(tmp_path, "llama", **fields)
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    with pytest.raises(Refusal, match=message):
        settings = follow_adapter(Settings(model=str(config.parent), **flags))
        load_adapter(resolve_model(settings), settings, None)
