"""Presets, --model-set, tokenizers, and models that cannot be had."""

import http.server
import json
import sys
import threading

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.lm.build.meta_init import fill_weights
from devkit.models.config.size import count_parameters, flops_per_token
from devkit.models.config.spec import ModelSpec, resolve_config, resolve_model
from devkit.models.config.tokenizer import bytes_tokenizer
from devkit.models.weights.build import empty_model, whole_model
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts, model_kit, plain


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("tiny", 820_480),
        ("gpt2-124m", 124_439_808 + 47 * 768),  # The published count, and 47 more tokens.
        ("llama-mini", 179_331_840),
        ("smollm2-1.7b", 1_711_376_384),
        ("llama3.2-1b", 1_235_814_400),
        ("llama3-8b", 8_030_261_248),
    ],
)
def test_a_preset_has_its_size(preset, parameters):
    assert count_parameters(empty_model(resolve_config(Settings(model=preset)))) == parameters


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_fresh_weights_have_transformers_own_spread_and_depend_on_the_seed_alone(family):
    config = layouts.config_of(family)
    ours, spec = layouts.first_weights(family), ModelSpec(config, None, None, False, 257, None)
    torch.manual_seed(0)
    for name, weight in type(empty_model(config))(config).named_parameters():
        assert ours[name].std().item() == pytest.approx(weight.std().item(), rel=0.25), name
    again, other = (dict(whole_model(spec, pretrained=False, seed=seed).named_parameters()) for seed in (0, 1))
    assert all(torch.equal(again[name], weight) for name, weight in ours.items())
    assert not any(torch.equal(other[name], weight) for name, weight in ours.items() if weight.dim() > 1)


def test_model_set_changes_any_field():
    changes = ("hidden_size=64", "tie_word_embeddings=false", "hidden_act=gelu", "rope_parameters.rope_theta=5e5")
    config = resolve_config(Settings(model_set=changes))
    found = config.hidden_size, config.tie_word_embeddings, config.hidden_act, config.rope_parameters["rope_theta"]
    assert found == (64, False, "gelu", 5e5)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model_set": ("hiden_size=64",)}, "hidden_size"),
        ({"model_set": ("hidden_size",)}, "KEY=VALUE"),
        ({"model_set": ("hidden_size=wide",)}, "hidden_size"),
        ({"model_set": ("num_key_value_heads=3",)}, "heads"),
        ({"model_set": ("vocab_size=100",)}, "smaller than the tokenizer's vocabulary of 257"),
        ({"model_set": ("num_hidden_layers=1000000",)}, "at most 10,000"),
        ({"model_set": ("hidden_size=1e12",)}, "no memory would hold"),
        ({"model_set": ("rope_parameters=" + "[" * 40 + "]" * 40,)}, "nested more than 32 deep"),
        ({"model_set": ("rope_parameters=" + "[" * 100_000,)}, "nested more than 32 deep"),
        ({"model": "llama3-8"}, "Did you mean llama3-8b"),
        ({"pretrained": True}, "no pretrained weights"),
    ],
)
def test_a_bad_model_is_refused(settings, said):
    with pytest.raises(Refusal, match=said):
        resolve_model(Settings(**settings))


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ('"extra": ' + "[" * 400 + "]" * 400, "nested more than 32 deep"),
        ('"extra": ' + '{"a":' * 100_000, "nested more than 32 deep"),
        ('"num_hidden_layers": 1000000000000', "at most 10,000"),
    ],
    ids=["deep", "deeper", "long"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, fields, said):
    (tmp_path / "config.json").write_text(f'{{"model_type": "qwen2", {fields}}}')
    with pytest.raises(Refusal, match=said):
        resolve_config(Settings(model=str(tmp_path)))


def test_from_scratch_the_vocabulary_and_special_ids_are_the_tokenizers(tmp_path):
    tokenizer = bytes_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<stop>", "pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    config = resolve_model(Settings(tokenizer=str(tmp_path))).config
    assert (config.vocab_size, config.eos_token_id, config.pad_token_id) == (
        259,
        tokenizer.eos_token_id,
        tokenizer.pad_token_id,
    )


def assert_refused_deferred_or_not(folder, change, said):
    settings = Settings(model=str(folder), pretrained=True, model_set=(change,))
    spec = resolve_model(settings)
    with pytest.raises(Refusal, match=said):
        whole_model(spec, pretrained=True, seed=0)
    with pytest.raises(Refusal, match=said):
        fill_weights(empty_model(spec.config).to_empty(device="cpu").state_dict(), spec, settings)


def test_pretrained_weights_that_do_not_fit_are_refused_not_replaced(tmp_path):
    model_kit.save("llama", tmp_path)
    for change in ("num_hidden_layers=4", "intermediate_size=32"):
        assert_refused_deferred_or_not(tmp_path, change, "do not fit the model")


def test_remote_code_runs_only_when_trusted(tmp_path):
    plain.load(layouts.config_of("llama"), layouts.first_weights("llama")).save_pretrained(folder := tmp_path / "llama")
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    argv, env = (
        ["pretrain", *layouts.command(tmp_path, "llama --steps 1", tmp_path / "run")],
        {"HF_HOME": tmp_path / "hf"},
    )
    refused = harness.run_cli(argv)
    assert refused.returncode == 2 and "--trust-remote-code" in refused.stderr and not (tmp_path / "ran").exists()
    trusted = harness.run_command([sys.executable, "-m", "devkit", *argv, "--trust-remote-code"], env=env)
    assert trusted.returncode == 0 and (tmp_path / "ran").exists(), trusted.output
    assert kit.run_json(tmp_path / "run")["model"]["type"] == "own"
    assert AutoTokenizer.from_pretrained(tmp_path / "run" / "model", trust_remote_code=False)("é")["input_ids"] == [
        195,
        169,
    ]


class _Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = (403, "GatedRepo") if "gated" in self.path else (404, "RepoNotFound")
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *args): ...


_ASK = """
import sys
from devkit.commands import main
for name in sys.argv[1:]:
    assert main(["prepare", "--model", name]) == 2
"""


@pytest.mark.slow
def test_a_gated_missing_or_unreachable_model_gets_one_clear_line(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "NO_PROXY": "127.0.0.1"}
        answered = harness.run_command([sys.executable, "-c", _ASK, "acme/gated", "acme/absent"], env=env)
        hub.shutdown()
    offline = harness.run_command([sys.executable, "-c", _ASK, "acme/any"], env=env | {"HF_HUB_OFFLINE": 1})
    gated, missing, unreachable = (answered.output + offline.output).splitlines()
    assert "is gated" in gated and "neither a folder nor a model" in missing and "cannot be reached" in unreachable


def test_a_head_that_differs_from_its_tied_embedding_is_refused(tmp_path):
    model_kit.save("mistral", tmp_path)
    assert_refused_deferred_or_not(tmp_path, "tie_word_embeddings=true", "tie_word_embeddings=false")


def test_a_config_whose_layers_differ_can_be_changed_and_sized(tmp_path):
    AutoConfig.for_model("gemma4_text").save_pretrained(tmp_path)
    model = empty_model(resolve_config(Settings(model=str(tmp_path), model_set=("attention_dropout=0.1",))))
    assert flops_per_token(model, 512) > flops_per_token(model, 1) > 0


@pytest.mark.parametrize(
    ("family", "top_k", "width", "fields"),
    [
        ("gemma4_text", "top_k_experts", 8, {"enable_moe_block": True, "num_experts": 8, "moe_intermediate_size": 8}),
        ("jetmoe", "num_experts_per_tok", 5632, {}),
        ("hunyuan_v1_moe", "moe_topk", 11008, {"num_experts": 4, "head_dim": 128}),
    ],
)
def test_flops_grow_by_one_expert_with_the_top_k(family, top_k, width, fields):
    configs = [AutoConfig.for_model(family, **fields, **{top_k: count}) for count in (1, 2)]
    one, two = (flops_per_token(empty_model(config), 0) for config in configs)
    hidden, attention = configs[0].hidden_size, 2 * 2048 * (family == "jetmoe")  # It routes queries and outputs too.
    assert two - one == 6 * configs[0].num_hidden_layers * hidden * (3 * width + attention)
