"""--quantize nf4 as its users meet it. tests/lm/test_lora.py holds its gradients to peft's, layout by layout."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import devkit
from devkit import commands
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.build.constraints import check_quantisation
from devkit.lm.nf4 import packed
from devkit.lm.nf4.layers import packed_names
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.spec import resolve_model
from devkit.models.weights import nf4
from devkit.models.weights.build import whole_model
from devkit.run.memory.state import measure_state
from tests.run.test_preflight import check  # noqa: F401
from tests.support import harness, layouts, model_kit
from tests.support import lora_kit as kit

QLORA = (*kit.LORA, "--quantize", "nf4")


@pytest.mark.parametrize(
    ("shape", "region"),
    [
        ((7, 33), (slice(0, 7), slice(0, 33))),
        ((12, 40), (slice(6, 12), slice(0, 40))),
        ((12, 40), (slice(0, 12), slice(10, 20))),
        ((6, 256), (slice(0, 6), slice(128, 256))),
        ((4, 6, 10), (slice(1, 2), slice(0, 6), slice(0, 10))),
    ],
)
def test_any_part_of_a_matrix_has_the_values_that_bitsandbytes_gives_the_whole(monkeypatch, shape, region):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    whole = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    meant = dequantize_4bit(*quantize_4bit(whole.flatten(), blocksize=64, quant_type="nf4")).view(shape)
    with monkeypatch.context() as cut:
        cut.setattr(packed, "local_region", lambda weight: region)
        cut.setattr(packed, "local", lambda weight: weight[region])
        part = packed.PackedWeight("matrix", whole).to_empty(device="cpu")
    for module in (packed, nf4):
        monkeypatch.setattr(module, "VALUES_AT_ONCE", 128)
    part.fill(whole)
    assert torch.equal(part.unpacked(), meant[region])
    nf4.round_to_nf4(whole)
    assert torch.equal(whole, meant)


def _saved_and_held(rt, folder):
    settings = Settings(model=str(folder), pretrained=True, lora_rank=2, quantize="nf4", lora_targets=("q_proj",))
    settings = replace(settings, seq_len=layouts.SEQ_LEN, batch_size=4, micro_batch_size=1)
    model, saved = devkit.prepare_model(rt, resolve_model(settings), settings), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model.module(layouts.TOKENS[:1, :7])
    floats = {tuple(each.shape) for each in saved if each.is_floating_point()}
    return floats, sum(weight.nbytes for name, weight in model.module.named_parameters() if "_nf4." in name)


def test_no_unpacked_matrix_is_kept_and_a_weight_takes_four_and_a_half_bits(tmp_path):
    weights = dict(model_kit.save("mixtral", tmp_path).named_parameters())
    matrices = [weight for name, weight in weights.items() if "_proj" in name]
    floats, held = harness.run_ranks(_saved_and_held, 1, tmp_path)[0]
    assert floats and not floats & {tuple(each.shape) for matrix in matrices for each in (matrix, matrix.mT)}
    assert held == sum(matrix.numel() for matrix in matrices) * 4.5 / 8


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16}),
        ("gpt2", {}),
        ("llama", {"bnb_4bit_quant_type": "fp4"}),
        ("gpt2", {"load_in_4bit": False, "load_in_8bit": True}),
    ],
)
def test_weights_that_bitsandbytes_has_saved_load(tmp_path, family, options):
    from bitsandbytes.functional import dequantize_4bit

    model_kit.save(family, tmp_path / "plain")
    config = BitsAndBytesConfig(**{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} | options)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config, dtype=torch.float32)
    theirs.save_pretrained(tmp_path / "saved")
    spec = resolve_model(Settings(model=str(tmp_path / "saved"), pretrained=True), raw_tokens=True)
    ours = dict(whole_model(spec, pretrained=True, seed=0).named_parameters())
    layers = {
        name: each for name, each in theirs.named_parameters() if hasattr(each, "quant_state") or hasattr(each, "SCB")
    }
    assert len(layers) >= 12
    for name, weight in layers.items():
        found = ours[name].detach().T if family == "gpt2" else ours[name].detach()
        if config.load_in_8bit:
            torch.testing.assert_close(found, weight.data * weight.SCB.unsqueeze(1) / 127)
            continue
        assert torch.equal(found, meant := dequantize_4bit(weight.data, weight.quant_state))
        if config.bnb_4bit_quant_type == "nf4":  # Quantised again, it loses nothing.
            nf4.round_to_nf4(found)
            assert torch.equal(found, meant)


def _run(folder, case, out, *flags, ranks=1, status=0):
    words = [*layouts.command(folder, case, folder / out), *QLORA, "--lr", 0.01, "--save-every", 1, "--spawn", ranks]
    result = harness.run_cli(["pretrain", *words, *flags], cwd=folder)
    assert result.returncode == status, result.output
    return result.output


@pytest.mark.slow
def test_a_run_resumes_under_each_axis_and_eval_scores_the_model_that_was_trained(tmp_path):
    case, length = "mixtral --lora-targets all-linear experts", ("--steps", 7, "--keep", 9)
    _run(tmp_path, case, "whole", *length)
    expected, start = {line["step"]: line for line in read_metrics(tmp_path / "whole")}, tmp_path / "whole"
    for step, layout in enumerate(["--dp-mode fsdp", "--tp 2", "--cp 2", "--pp 2", "--ep 2"], 1):
        checkpoint = next(path for path in (start / "checkpoints").iterdir() if path.name.endswith(f"0{step}"))
        start = tmp_path / f"from-{step}"
        _run(tmp_path, f"{case} {layout}", start.name, *length, "--resume", checkpoint, ranks=2)
        for line in read_metrics(start):
            assert line["loss"] == pytest.approx(expected[line["step"]]["loss"], abs=layouts.TOLERANCE), layout
    scored = harness.run_cli(["eval", start, "--json", "--backend", "cpu", "--precision", "fp32"], cwd=tmp_path)
    assert scored.returncode == 0, scored.output
    model = AutoModelForCausalLM.from_pretrained(start / "model")
    loss = layouts.plain.mean_loss(model, layouts._rows(layouts.VALIDATION, True)).item()
    assert loss == pytest.approx(expected[7]["val_loss"], abs=1e-4)
    assert json.loads(scored.stdout)["loss"] == pytest.approx(loss, abs=0.05)  # It also scores the last, short window.
    words = [*layouts.command(tmp_path, case, start), *kit.LORA, "--steps", 8]
    assert "--quantize" in harness.run_cli(["pretrain", *words], cwd=tmp_path).output


def test_the_plan_counts_it_and_offers_it_where_nothing_fits(capsys):
    words = "plan --model llama3-8b --ranks 1 --memory 12GiB --seq-len 2048 --batch-size 1"
    assert commands.main(words.split()) == 1
    offers = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Or")]
    assert len(offers) == 1 and "add --lora-rank 16 --quantize nf4, which fits" in offers[0]
    settings = Settings(model="llama3-8b", pretrained=True, lora_rank=16, quantize="nf4")
    spec = resolve_model(Settings(model="llama3-8b"), raw_tokens=True)
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    sizes = [
        measure_state(spec, replace(settings, quantize=each), torch.bfloat16).whole.nbytes for each in (None, "nf4")
    ]
    assert sizes[0] - sizes[1] == pytest.approx(matrices * (16 - 4.5) / 8)


def test_the_refusal_offers_lora_and_4_bits_where_they_fit(check):  # noqa: F811
    one_gpu = {"gpus": 1, "pretrained": True}
    assert "Use --lora-rank 16 --deferred-init, --lora-rank 16 --quantize nf4, a smaller" in check(gpu=8, **one_gpu)
    assert "Use --lora-rank 16 --quantize nf4, a smaller" in check(gpu=3, **one_gpu)
    assert "Use --quantize nf4, a smaller" in check(gpu=3, lora_rank=16, **one_gpu)
    assert check(gpu=3, host=3, lora_rank=16, quantize="nf4", **one_gpu) == ""
    assert "lora" not in check(gpu=1, **one_gpu) + check(gpus=1, gpu=8)


def test_what_cannot_be_quantised_is_refused(tmp_path, monkeypatch):
    with pytest.raises(Refusal, match="Add --pretrained --lora-rank 16"):
        check_quantisation(Settings(quantize="nf4"), 1)
    with pytest.raises(Refusal, match="--fp8"):
        Settings(quantize="nf4", fp8="tensorwise")
    model_kit.save("llama4", tmp_path)
    with pytest.raises(Refusal, match="cannot multiply the experts"):
        packed_names(resolve_model(Settings(model=str(tmp_path), pretrained=True)))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(Refusal, match="Install the nf4 extra"):
        check_quantisation(Settings(quantize="nf4", pretrained=True, lora_rank=2), 1)
