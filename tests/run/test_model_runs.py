"""Whole runs of the models that need more than a preset does: to the export, over a resume, and from the Hub."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from devkit.loop.checkpoint.manifest import verify
from devkit.models.config.tokenizer import bytes_tokenizer
from devkit.run.export.hf import export, export_is_whole
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts, model_kit


def command(folder, model, *flags):
    return ["pretrain", *layouts.command(folder, "llama --steps 2 --lr 0.01", folder / "run"), "--model", model, *flags]


def train(folder, model, *flags, **options):
    result = harness.run_cli(command(folder, model, *flags), **options)
    assert result.returncode == 0, result.output
    return result.stdout


@pytest.mark.parametrize("flags", [(), ("--deferred-init", "--dp-mode", "fsdp", "--spawn", 2)])
def test_a_vision_tower_and_its_processor_reach_the_export_unchanged(tmp_path, flags):
    model_kit.save("gemma3", tmp_path / "gemma3")
    assert "vision weights are frozen" in train(tmp_path, tmp_path / "gemma3", "--pretrained", *flags)
    before, after = (load_file(tmp_path / folder / "model.safetensors") for folder in ("gemma3", "run/model"))
    changed = {key for key in after if not torch.equal(before[key], after[key])}
    assert before.keys() == after.keys() and changed == {key for key in before if key.startswith("language_model")}
    assert json.loads((tmp_path / "run/model/preprocessor_config.json").read_text()) == model_kit.PROCESSOR


def test_a_quantised_model_with_new_tokens_trains_resumes_and_exports(tmp_path):
    model_kit.save("qwen3", source := tmp_path / "int8")
    model_kit.quantise(source, torch.int8, (1, 64), "_scale")
    model_kit.edit_config(source, quantization_config={"quant_method": "compressed-tensors", "format": "int-quantized"})
    (tokenizer := bytes_tokenizer()).add_tokens(["ab"])
    tokenizer.save_pretrained(tmp_path / "bigger")
    flags = ("--pretrained", "--tokenizer", tmp_path / "bigger")
    assert "grows from 257 to 258" in train(tmp_path, source, *flags)
    assert "Resuming" in train(tmp_path, source, *flags, "--steps", 3, "--deferred-init")
    exported = AutoModelForCausalLM.from_pretrained(folder := tmp_path / "run" / "model")
    assert len(exported.lm_head.weight) == len(AutoTokenizer.from_pretrained(folder)) == 258
    assert not hasattr(exported.config, "quantization_config")

    checkpoint = verify(kit.checkpoint(tmp_path / "run", 3))
    (folder / "generation_config.json").write_text("{}")
    assert export_is_whole(folder, checkpoint)
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[:-9])
        assert not export_is_whole(folder, checkpoint)
        (folder / name).unlink()
        assert not export_is_whole(folder, checkpoint)
        (folder / name).write_bytes(content)


class GainConfig(LlamaConfig):
    model_type = "with_gain"


class GainModel(LlamaForCausalLM):
    config_class = GainConfig

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(config.hidden_size))
        self.model.norm.register_forward_hook(lambda module, inputs, output: output * self.gain)


def _register(rank=None):
    AutoConfig.register("with_gain", GainConfig)
    AutoModelForCausalLM.register(GainConfig, GainModel)


def _load_gain(folder):
    _register()
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert type(model) is GainModel and not any(report.values()) and (model.gain != 1).all()


def test_a_registered_class_trains_resumes_and_exports(tmp_path):
    model_kit.save("llama", source := tmp_path / "own")
    model_kit.edit_config(source, model_type="with_gain")
    unknown = harness.run_cli(command(tmp_path, source))
    assert unknown.returncode == 2 and "AutoModelForCausalLM.register" in unknown.stderr
    train(tmp_path, source, before=_register)
    assert "Resuming" in train(tmp_path, source, "--steps", 3, before=_register)
    export(verify(kit.checkpoint(tmp_path / "run", 3)), tmp_path / "elsewhere")  # This process does not know it.
    for folder in (tmp_path / "run" / "model", tmp_path / "elsewhere"):
        loaded = harness.start_call(_load_gain, folder).wait()
        assert loaded.returncode == 0, loaded.output


def test_a_model_that_no_machine_holds_is_refused(tmp_path):
    said = kit.refused(tmp_path / "run", "--model-set", "hidden_size=65536", "intermediate_size=268435456")
    assert "cannot fit" in said and "--dp-mode fsdp --deferred-init" in said
