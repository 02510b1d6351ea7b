"""Pretrained models come back whole: quantised ones, those with new tokens, and those that also take images."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.models.config.spec import resolve_model
from devkit.models.config.tokenizer import bytes_tokenizer
from devkit.models.weights.build import initial_model
from devkit.models.weights.weight_files import WeightFiles
from devkit.run.export.hf import model_files
from tests.support import layouts, model_kit

_FP8 = {"quant_method": "fp8", "weight_block_size": [24, 24]}  # The last blocks are partial.
_INT8 = {"quant_method": "compressed-tensors", "format": "int-quantized"}


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "described", "dtype", "block", "suffix"),
    [
        ("qwen3", _FP8, torch.float8_e4m3fn, (24, 24), "_scale_inv"),
        ("mixtral", _FP8, torch.float8_e4m3fn, (24, 24), "_scale_inv"),  # Its experts are stored one by one.
        ("qwen3", _INT8, torch.int8, (1, 64), "_scale"),
        ("qwen3", _INT8, torch.int8, (1, 16), "_scale"),
        ("qwen3", None, torch.int8, (64, 64), "_scale"),
    ],
)
def test_quantised_weights_are_the_numbers_that_they_stand_for(tmp_path, family, described, dtype, block, suffix):
    for name in ("quantised", "plain"):
        model_kit.save(family, tmp_path / name)
    meant = model_kit.quantise(tmp_path / "quantised", dtype, block, suffix)
    model_kit.edit_config(tmp_path / "quantised", quantization_config=described)
    model_kit.edit_weights(tmp_path / "plain", lambda weights: weights.update(meant))
    spec, model = model_kit.load(tmp_path / "quantised")
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    assert b"quantization_config" not in model_files(spec)["transformers/config.json"]


def test_mxfp4_experts_are_unpacked(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_local_experts": 4, "head_dim": 8}
    config = AutoConfig.for_model("gpt_oss", **sizes, num_attention_heads=2, num_key_value_heads=1, vocab_size=257)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    key = "model.layers.0.mlp.experts.down_proj"

    def pack(weights):  # Each byte holds 0.5 and then -6, and the scale is 2 ** (128 - 127).
        del weights[key]
        weights[f"{key}_blocks"] = torch.full((4, 32, 1, 16), 0xF1, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((4, 32, 1), 128, dtype=torch.uint8)

    model_kit.edit_weights(tmp_path, pack)
    model_kit.edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert model_kit.load(tmp_path, tokenizer="bytes")[1].state_dict()[key][2, :, 5].tolist() == [1.0, -12.0] * 16


@pytest.mark.parametrize(
    ("described", "suffix", "said"),
    [
        ({"quant_method": "gptq"}, "_scale", "quantised with gptq"),
        (_INT8 | {"format": "pack-quantized"}, "_scale", "pack-quantized"),
        (_INT8, "_factor", "no plain scale"),
        (None, "_factor", "no plain scale"),
    ],
)
def test_other_quantised_weights_are_refused_by_name(tmp_path, described, suffix, said):
    model_kit.save("llama", tmp_path)
    model_kit.quantise(tmp_path, torch.int8, (64, 64), suffix)
    model_kit.edit_config(tmp_path, quantization_config=described)
    with pytest.raises(Refusal, match=said):
        model_kit.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "how"), [("llama", "flag"), ("phi", "flag"), ("llama", "own tokenizer"), ("mistral", "size")]
)
def test_the_embedding_grows_and_old_tokens_keep_their_logits(tmp_path, family, how):
    before, tokenizer = model_kit.save(family, tmp_path), bytes_tokenizer()
    tokenizer.add_tokens(["otterlamp", "riverboat"])
    flags = {"flag": {"tokenizer": str(tmp_path / "bigger")}, "size": {"model_set": ("vocab_size=259",)}}.get(how, {})
    tokenizer.save_pretrained(tmp_path if how == "own tokenizer" else tmp_path / "bigger")
    spec, after = model_kit.load(tmp_path, **flags)
    assert spec.vocab_size == 259 and len(spec.notes) == 1 and "grows from 257 to 259" in spec.notes[0]
    tokens = torch.arange(250, 257)[None]
    old, new = before(tokens).logits, after(tokens).logits
    torch.testing.assert_close(new, torch.cat([old, old.mean(-1, keepdim=True).expand(1, 7, 2)], -1))
    assert (after.lm_head.weight is after.model.embed_tokens.weight) == (family == "llama")


def test_a_special_token_beyond_the_models_own_embedding_changes_nothing(tmp_path):
    model_kit.save("llama", tmp_path)
    (tokenizer := bytes_tokenizer()).add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    spec = resolve_model(Settings(model=str(tmp_path), pretrained=True))
    assert (spec.vocab_size, spec.notes) == (257, ())


def test_another_tokenizer_gets_a_warning_and_ids_that_agree(tmp_path):
    model_kit.save("llama", tmp_path)
    (own := bytes_tokenizer()).add_special_tokens({"eos_token": "<stop>"})
    own.save_pretrained(tmp_path)
    model_kit.edit_config(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    settings = Settings(model=str(tmp_path), pretrained=True, tokenizer="bytes")
    spec = resolve_model(settings)
    assert spec.notes[0].startswith("warning: --tokenizer")
    for name in ("config", "generation_config"):
        assert json.loads(model_files(spec)[f"transformers/{name}.json"])["eos_token_id"] == 256
    assert resolve_model(settings, earlier=spec.record).config.eos_token_id == 256
    corrected = resolve_model(settings, earlier={})
    assert corrected.config.eos_token_id == 256 and "Release 0.1 began this run" in corrected.notes[-1]


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_a_vision_tower_is_kept_and_frozen(tmp_path, family):
    original = model_kit.save(family, tmp_path)
    spec, model = model_kit.load(tmp_path)
    assert_same_weights(model, original)
    original(input_ids=torch.arange(8)[None]).logits.sum().backward()
    reached = {name for name, weight in original.named_parameters() if weight.grad is not None}
    assert {name for name, weight in model.named_parameters() if weight.requires_grad} == reached
    assert json.loads(model_files(spec)["transformers/preprocessor_config.json"]) == model_kit.PROCESSOR


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_language_model_that_is_built_alone_has_the_whole_models_logits(tmp_path, family):
    original = model_kit.save(family, tmp_path)
    spec, model = model_kit.load(tmp_path)
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(model(input_ids=tokens).logits, original(input_ids=tokens).logits)
    assert "vision weights are frozen, and exported as they are" in spec.notes[0]


def test_the_digest_follows_the_values_and_not_the_files(tmp_path):
    model = model_kit.save("mistral", tmp_path / "one")
    model.save_pretrained(tmp_path / "many", max_shard_size=20_000)
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(layouts.first_weights("mistral"), tmp_path / "pickled" / "pytorch_model.bin")
    assert_same_weights(model_kit.load(tmp_path / "pickled", tokenizer="bytes")[1], model)
    (digest,) = {WeightFiles(str(tmp_path / name)).digest() for name in ("one", "many", "pickled")}
    model_kit.edit_weights(tmp_path / "one", lambda weights: weights["model.norm.weight"][3].add_(1e-3))
    assert WeightFiles(str(tmp_path / "one")).digest() != digest


def test_the_digest_covers_every_value_and_that_of_release_0_2_is_still_known(tmp_path):
    def files_with(value):
        (table := torch.ones(3000, 1024))[1, 5] = value  # Release 0.2 read every third row.
        save_file({"table": table, "scale": torch.tensor(2.0)}, tmp_path / "model.safetensors")
        return WeightFiles(str(tmp_path))

    stored = files_with(1).digest()
    assert files_with(1).has_digest(stored) and not files_with(2).has_digest(stored)
    assert files_with(1).has_digest("aa242e1c14ca54b9049c73389ab4f269") and not files_with(1).has_digest("0" * 32)


@pytest.mark.parametrize(("lora_rank", "dtype"), [(None, torch.float32), (2, torch.float32), (2, torch.bfloat16)])
def test_writing_to_the_base_models_file_leaves_a_runs_weights_alone(tmp_path, lora_rank, dtype):
    model_kit.save("llama", tmp_path).to(dtype).save_pretrained(tmp_path)
    settings = Settings(model=str(tmp_path), pretrained=True, lora_rank=lora_rank)
    model = initial_model(SimpleNamespace(dtype=dtype), resolve_model(settings), settings)
    before, size = copy.deepcopy(model), (tmp_path / "model.safetensors").stat().st_size
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(size))
    assert_same_weights(model, before)
