"""`devkit finetune` with its defaults on models with towers, and what transformers and peft make of its exports."""

import copy
import importlib.util
import json
import shutil
import traceback
import warnings
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import CONFIG_MAPPING, modeling_auto

import devkit
from devkit.core.messages import collected
from devkit.loop.checkpoint.manifest import checkpoints_at, verify
from devkit.models.config.architecture import change_config
from devkit.models.config.multimodal import leaves_towers_out, other_modalities
from devkit.models.weights.adapters import import_peft
from devkit.run.export.hf import export, export_is_whole
from recipes import finetune
from tests.run.test_finetune import END_OF_TURN, chat_tokenizer
from tests.support import families, harness, model_kit

TOKENS = torch.tensor([[259, *b"12 squared?", END_OF_TURN, 260, *b"144", END_OF_TURN]])
_DEPTHS = ("num_hidden_layers", "depth", "num_blocks")
# What a default config lacks to have its towers, or to be built at all.
FIELDS = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
}
_TEXT = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
_LAYERS = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_VQ = {"codebook_size": 4, "base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 2}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_KINDS = ["sliding_attention", "full_attention"]
# The families that do not shrink by the rules below.
SMALL = {
    "apertus1p5": {
        "text_config": _TEXT | {"vocab_size": 272, "output_vocab_size": 264},
        "vision_config": _VQ | {"embed_dim": 32, "latent_channels": 32},
        "audio_config": {"codebook_size": 4},
        **{"image_token_id": 262, "audio_token_id": 263, "image_token_offset": 264, "audio_token_offset": 268},
    },
    "cohere_compass": {
        "text_config": _TEXT | {"layer_types": _KINDS, "rope_parameters": {kind: dict(_ROPE) for kind in _KINDS}},
        "vision_config": _TOWER,
    },
    "dots3_note": {
        "text_config": _TEXT
        | _EXPERTS
        | {"n_routed_experts": 4, "shared_experts_intermediate_size": 16, "num_key_value_heads": 4, "index_n_heads": 2},
        "vision_config": _LAYERS
        | _EXPERTS
        | {"pyramid_num_routed": [-1, 4], "adapter_in_dim": 32, "adapter_out_dim": 32},
        "audio_config": _LAYERS | {"downsample_hidden_size": 8, "adapter_input_size": 32, "adapter_out_dim": 32},
    },
    "emu3": {
        "text_config": _TEXT,
        "vq_config": _VQ | {"hidden_size": 32, "attn_resolutions": []},
        "vocabulary_map": {"<image>": 262, "<|extra_200|>": 263},
    },
    "gemma3n": {
        "text_config": _TEXT
        | {"num_hidden_layers": 4, "layer_types": _KINDS * 2, "num_kv_shared_layers": 2, "head_dim": 8}
        | {"vocab_size": 280, "vocab_size_per_layer_input": 264, "hidden_size_per_layer_input": 8, "laurel_rank": 8},
        "vision_config": {"architecture": "mobilenetv4_conv_small_035", "vocab_size": 8, "vocab_offset": 264},
        "audio_config": {"hidden_size": 32, "conf_num_hidden_layers": 2, "vocab_size": 8, "vocab_offset": 272},
    },
    "inkling_mm_model": {
        "text_config": _TEXT
        | _EXPERTS
        | {"n_routed_experts": 4, "head_dim": 8, "swa_head_dim": 8, "local_layer_ids": [0]}
        | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "logits_mup_width_multiplier": 1.0},
        "vision_config": {"n_layers": 2, "patch_size": 4, "hidden_size": 32},
    },
    "perception_lm": {
        "text_config": _TEXT,
        "vision_config": {"architecture": "test_vit", "model_args": {"embed_dim": 64, "depth": 2}},
    },
    "qwen4_exp": {
        "text_config": _TEXT
        | _EXPERTS
        | {"num_hidden_layers": 4, "head_dim": 8, "rope_parameters": _ROPE, "hc_lowrank": 8, "num_experts": 4}
        | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_compress_ratio": 2}
        | {"indexer_budget": 1024, "shared_expert_intermediate_size": 16},
        "vision_config": _TOWER,
    },
}
NO_SMALL_COPY = set() if importlib.util.find_spec("timm") else {"fast_vlm", "gemma3n", "perception_lm"}


def own_class(config):
    has_images = type(config) in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_images else AutoModelForCausalLM


def _resize(fields, widths, is_tower=False):
    """Give the language model room for the tokenizer, and each tower two layers and an output of these `widths`."""
    layers = next((fields[name] for name in _DEPTHS if isinstance(fields.get(name), int)), None)
    for name, value in fields.items():
        if isinstance(value, dict):
            _resize(value, widths, is_tower or (name.endswith("_config") and name != "text_config"))
        elif name in ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input") and value and not is_tower:
            fields[name] = 264
        elif is_tower and name in _DEPTHS and isinstance(value, int):
            fields[name] = 2
        elif is_tower and isinstance(value, list) and len(value) == layers:
            fields[name] = (value * 2)[:2]
        elif is_tower and str(name).endswith(("out_hidden_size", "text_hidden_size")):
            fields[name] = widths.get(value, value)


def _narrow_config(family):
    if family in SMALL:
        return AutoConfig.for_model(family, **copy.deepcopy(SMALL[family]))
    config = families.small_config(family, **FIELDS.get(family, {}))
    _resize(fields := config.to_dict(), {})
    return type(config).from_dict(fields)


def _config_with_wide_towers(family):
    """For a family whose towers' widths are bound together."""
    config = AutoConfig.for_model(family, **copy.deepcopy(FIELDS.get(family, {})))
    text, fields = config.text_config, config.to_dict()
    given = {name: value for name, value in fields["text_config"].items() if name != "model_type"}
    fields["text_config"] = families.small_config(text.model_type, **given).to_dict()
    _resize(fields, {text.hidden_size: fields["text_config"]["hidden_size"]})
    return type(config).from_dict(fields)


def small_model(family):
    for make in (_narrow_config, _config_with_wide_towers):
        try:
            config = make(family)
            with torch.device("meta"):
                assert own_class(config).from_config(config).num_parameters() < 2e8, "too large"
            torch.manual_seed(0)
            return own_class(config).from_config(config, dtype=torch.float32)
        except Exception:
            if make is _config_with_wide_towers:
                raise


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS, use_cache=False).logits


def save_base(model, folder):
    head = model.get_output_embeddings() or model.language_model.get_output_embeddings()
    for layer in (model.get_input_embeddings(), head):  # as if it had never learned the token
        layer.weight.data[END_OF_TURN] = layer.weight.data[258]
    model.save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(model_kit.PROCESSOR))


def tune_and_check(rt, base, out, *flags):
    turns = [(("user", f"{number} squared?"), ("assistant", str(number**2))) for number in range(24)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    (data := base.parent / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    argv = ["--model", str(base), "--data", str(data), "--out", str(out), *flags]
    settings = devkit.parse_settings(argv, defaults=finetune.DEFAULTS, settings_class=finetune.Finetuning)
    with mock.patch.object(devkit, "build_optimizer", wraps=devkit.build_optimizer) as build, collected():
        finetune.train(rt, settings)
    trained, config = logits(build.call_args.args[0].module), AutoConfig.from_pretrained(base)

    before = own_class(config).from_pretrained(base)
    after, report = own_class(config).from_pretrained(out / "model", output_loading_info=True)
    assert not any(report.values()), report
    assert (logits(before) - trained).abs().max() > 1e-3, "Training must show."
    torch.testing.assert_close(logits(after), trained, rtol=0, atol=5e-5)
    assert json.loads((out / "model/preprocessor_config.json").read_text()) == model_kit.PROCESSOR
    before(input_ids=TOKENS, use_cache=False).logits.sum().backward()
    unreached = {name: weight for name, weight in before.named_parameters() if weight.grad is None}
    assert all(torch.equal(after.get_parameter(name), weight) for name, weight in unreached.items())
    if flags:
        peft = import_peft()
        loaded = [peft.PeftModel.from_pretrained(before, out / "adapter")]
        if leaves_towers_out(config):
            loaded.append(peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter"))
        for adapted in loaded:
            torch.testing.assert_close(logits(adapted), trained, rtol=0, atol=5e-5)


def _without_its_base(rt, folder):
    save_base(model_kit.save("qwen3_5", folder / "base"), folder / "base")
    tune_and_check(rt, folder / "base", folder / "lora", "--lora-rank", "4")
    tune_and_check(rt, folder / "base", folder / "full")
    (folder / "base").rename(folder / "moved")
    checkpoint = verify(checkpoints_at(folder / "full")[-1])
    for name, base in (("alone", None), ("whole", str(folder / "moved"))):
        export(checkpoint, folder / name, base=base)
        assert export_is_whole(folder / name, checkpoint) == (name == "whole")
    return [type(AutoConfig.from_pretrained(folder / name)).__name__ for name in ("alone", "whole")]


def test_a_tower_that_training_leaves_out_reaches_both_exports_if_the_base_is_there(tmp_path):
    assert harness.run_ranks(_without_its_base, 1, tmp_path, precision="fp32") == [
        ["Qwen3_5TextConfig", "Qwen3_5Config"]
    ]


@pytest.mark.parametrize("family", ["blip-2", "shieldgemma2"])
def test_a_model_that_runs_only_with_an_image_is_refused(family):
    with pytest.raises(devkit.Refusal, match="only with an image"):
        change_config(AutoConfig.for_model(family), devkit.Settings(model=family))


def trainable_families():
    names = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    for family in sorted(name for name in names if CONFIG_MAPPING[name].sub_configs):
        try:
            config = change_config(CONFIG_MAPPING[family](**FIELDS.get(family, {})), devkit.Settings(model=family))
        except Exception:  # It is refused as no causal language model, or transformers rejects its own defaults.
            continue
        if other_modalities(config):
            yield family


def _sweep(rt, folder, only=None):
    """The families that have no small copy, and how any other has failed."""
    warnings.simplefilter("ignore")
    skipped, failed = {}, {}
    for family in only or trainable_families():
        try:
            save_base(model := small_model(family), folder / family)
            torch.testing.assert_close(logits(own_class(model.config).from_pretrained(folder / family)), logits(model))
        except Exception as error:
            skipped[family] = repr(error)[:200]
            continue
        for name, flags in (("full", ()), ("lora", ("--lora-rank", "4"))):
            try:
                tune_and_check(rt, folder / family, folder / f"{family}-{name}", *flags)
            except Exception as error:
                failed[family, name] = "".join(traceback.format_exception(error, limit=-3))
        for made in folder.glob(f"{family}*"):
            shutil.rmtree(made)
    return skipped, failed


@pytest.mark.slow
def test_every_multimodal_family_tunes_with_the_defaults_and_its_exports_give_the_trained_logits(tmp_path):
    ((skipped, failed),) = harness.run_ranks(_sweep, 1, tmp_path, precision="fp32", timeout=3000)
    assert not failed
    assert skipped.keys() <= NO_SMALL_COPY
