"""`devkit finetune` with LoRA as its users meet it: checkpoints, exports, refusals, and talking to the result."""

import io
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from devkit import commands
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import printable
from devkit.loop.checkpoint.manifest import checkpoints_at, read_checkpoint
from devkit.loop.checkpoint.storage import TensorReader
from devkit.loop.report.metrics import read_metrics
from devkit.models.config.spec import resolve_model
from devkit.models.config.tokenizer import bytes_tokenizer
from devkit.models.weights.adapters import choose_adapters, import_peft
from devkit.models.weights.build import empty_model, initial_model, template_of
from devkit.run.export.hf import run_export_is_whole
from devkit.run.inference.chat import Chat
from devkit.run.memory.state import measure_state
from tests.support import harness, layouts, model_kit
from tests.support import lora_kit as kit

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ROLES, END_OF_TURN = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"], 257


def chat_tokenizer():
    tokenizer = bytes_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ROLES})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def base_model():
    torch.manual_seed(0)
    config = layouts.config_of("llama")
    config.update({"vocab_size": 261, "num_hidden_layers": 2, "attention_dropout": 0.1})
    return AutoModelForCausalLM.from_config(config)


def finetune(home, out, *flags, model="base", data="chats.jsonl", status=0):
    shape = ("--lora-rank", 4, "--steps", 4, "--save-every", 2, "--log-every", 1, "--seq-len", 32, "--lr", 0.01)
    where = ("--backend", "cpu", "--precision", "fp32", "--model", model, "--data", data, "--out", out)
    result = harness.run_cli(["finetune", *where, *shape, *flags], cwd=home)
    assert result.returncode == status, result.output
    return result.output


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With a base model, conversations, and a finished run that names both by relative paths."""
    home = tmp_path_factory.mktemp("finetune")
    base_model().save_pretrained(home / "base")
    chat_tokenizer().save_pretrained(home / "base")
    turns = [(("user", f"{number} squared?"), ("assistant", str(number**2))) for number in range(30)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    (home / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (home / "output").write_text(finetune(home, "run"))
    return home


def devkit(capsys, *argv):
    status = commands.main([str(word) for word in argv])
    return status, "".join(capsys.readouterr())


def adapter(run):
    return load_file(run / "adapter" / "adapter_model.safetensors")


def test_the_run_leaves_an_adapter_a_merged_model_and_a_chat(home):
    kit.assert_exports_agree(home / "run", base_model())
    assert GenerationConfig.from_pretrained(home / "run/model").eos_token_id == [256, END_OF_TURN]
    assert AutoTokenizer.from_pretrained(home / "run/adapter").chat_template == TEMPLATE
    config = json.loads((home / "run/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (str(home / "base"), 4, 8)
    output = (home / "output").read_text()
    assert "\nUser: " in output and "\nAssistant:" in output and "devkit sample run --chat" in output
    settings = json.loads((home / "run/run.json").read_text())["settings"]
    assert (settings["batch_size"], settings["weight_decay"], settings["pretrained"]) == (4, 0, True)


def test_a_checkpoint_holds_the_adapters_and_no_frozen_weight(home):
    entries = TensorReader(read_checkpoint(home / "run/checkpoints/step-00000002")).entries
    assert len([name for name in entries if name.startswith("model.")]) == 2 * 7 * 2
    assert all(".lora_" in name for name in entries if name.startswith(("model.", "optimizer.")))


def test_a_resume_is_exact_with_a_base_that_has_moved(home):
    shutil.copytree(home / "base", home / "moved")
    finetune(home, "branch", "--resume", "run/checkpoints/step-00000002", model="moved")
    torch.testing.assert_close(adapter(home / "branch"), adapter(home / "run"), rtol=0, atol=0)


def test_a_resume_may_change_the_layout(home):
    still = ("--model-set", "attention_dropout=0")
    finetune(home, "sharded", *still, "--spawn", 2, "--dp-mode", "fsdp", "--deferred-init")
    finetune(home, "staged", *still, "--spawn", 2, "--pp", 2, "--resume", "sharded/checkpoints/step-00000002")
    first, second = ([line["loss"] for line in read_metrics(home / run)[-2:]] for run in ("sharded", "staged"))
    assert second == pytest.approx(first, abs=1e-5)
    torch.testing.assert_close(adapter(home / "staged"), adapter(home / "sharded"), rtol=0, atol=1e-5)


def test_another_base_is_refused_by_a_resume_and_by_an_export(home, capsys):
    shutil.copytree(home / "base", home / "other")
    model_kit.edit_weights(home / "other", lambda weights: weights["model.norm.weight"][3].add_(0.01))
    assert "has other pretrained weights" in finetune(home, "run", "--steps", 5, model="other", status=2)
    status, output = devkit(capsys, "checkpoint", "export", home / "run", home / "no", "--base", home / "other")
    assert status == 2 and "other weights" in output and not (home / "no").exists()


def test_a_checkpoint_is_verified_and_exported_wherever_its_base_is(home, capsys):
    assert devkit(capsys, "checkpoint", "verify", home / "run")[0] == 0
    (home / "base").rename(home / "away")
    try:
        status, output = devkit(capsys, "checkpoint", "export", home / "run", home / "merged")
        assert status == 2 and "which is not there" in output and "--base" in output
        assert devkit(capsys, "checkpoint", "export", home / "run", home / "merged", "--base", home / "away")[0] == 0
        assert devkit(capsys, "checkpoint", "export", home / "run", home / "small/adapter", "--adapter")[0] == 0
    finally:
        (home / "away").rename(home / "base")
    merged, own = (load_file(folder / "model.safetensors") for folder in (home / "merged", home / "run/model"))
    torch.testing.assert_close((merged, adapter(home / "small")), (own, adapter(home / "run")), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "model/model.safetensors"])
def test_the_same_command_repairs_an_export(home, name):
    whole = (home / "run" / name).read_bytes()
    (home / "run" / name).write_bytes(whole[:-5])
    assert "already finished" in finetune(home, "run")
    assert (home / "run" / name).read_bytes() == whole


def test_sample_answers_each_line_of_its_input_from_a_checkpoint(home, capsys, monkeypatch):
    flags = ("--chat", "--backend", "cpu", "--temperature", 0, "--tokens", 5)
    model, tokenizer = (kind.from_pretrained(home / "run/model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "3?"}], add_generation_prompt=True)["input_ids"]
    drawn = model.generate(torch.tensor([asked]), max_new_tokens=5, do_sample=False)[0, len(asked) :]
    expected = printable(tokenizer.decode(drawn, skip_special_tokens=True)) + "\n"
    assert commands.main([str(word) for word in ("sample", home / "run", "--prompt", "3?", *flags)]) == 0
    assert capsys.readouterr().out == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbf3?\r\n\r\n4?")))
    assert commands.main([str(word) for word in ("sample", home / "run/checkpoints/step-00000004", *flags)]) == 0
    output = capsys.readouterr().out
    assert output.startswith(expected) and len(output) > len(expected)


class Scripted:
    """A model that writes these tokens, whatever it is asked."""

    device, generation_config = "cpu", GenerationConfig(eos_token_id=256)

    def __init__(self, tokens):
        self.tokens, self.prompts = iter(tokens), []

    def get_input_embeddings(self):
        return torch.nn.Embedding(261, 1)

    def __call__(self, input_ids, use_cache, past_key_values=None):
        if past_key_values is None:
            self.prompts.append(input_ids[0].tolist())
        return SimpleNamespace(logits=torch.eye(261)[None, None, next(self.tokens)], past_key_values="kept")


def test_a_chat_stops_at_the_end_of_each_turn_and_remembers_what_fits():
    model, tokenizer = Scripted([*"né".encode(), END_OF_TURN, *b"b", 256, END_OF_TURN]), chat_tokenizer()
    chat = Chat(model, tokenizer, tokens=9, context=24, system="s", temperature=0)
    assert list(filter(None, chat.answer("<|end|>"))) == ["n", "é"]
    assert "".join(chat.answer("2")) == "b" and not chat.warnings
    assert "".join(chat.answer("3")) == "" and "forgotten" in chat.warnings[0]
    assert model.prompts[0] == [258, *b"s", END_OF_TURN, 259, *b"<|end|>", END_OF_TURN, 260]
    assert [tokenizer.decode(prompt) for prompt in model.prompts[1:]] == [
        "<|system|>s<|end|><|user|><|end|><|end|><|assistant|>né<|end|><|user|>2<|end|><|assistant|>",
        "<|system|>s<|end|><|user|>2<|end|><|assistant|>b<|end|><|user|>3<|end|><|assistant|>",
    ]


def test_new_tokens_are_learned_and_peft_loads_them(home):
    before = model_kit.save("llama", home / "plain")
    finetune(home, "grown", "--tokenizer", "base", model="plain")
    merged = AutoModelForCausalLM.from_pretrained(home / "grown/model")
    assert len(merged.lm_head.weight[257:].unique(dim=0)) == 4
    before.resize_token_embeddings(261, mean_resizing=False)
    kit.assert_exports_agree(home / "grown", before)
    loaded = import_peft().AutoPeftModelForCausalLM.from_pretrained(home / "grown/adapter")
    tokens = torch.arange(250, 261)[None]
    torch.testing.assert_close(loaded(tokens).logits, merged(tokens).logits, rtol=0, atol=2e-5)
    assert changed_rows(home, "plain", "grown") == {"model.embed_tokens.weight": []}


def changed_rows(home, base, run):
    """Of the base model's embedding and head."""
    before, after = (load_file(home / folder / "model.safetensors") for folder in (base, f"{run}/model"))
    tables = {name: table for name, table in before.items() if "embed" in name or "lm_head" in name}
    return {name: (after[name][: len(t)] != t).any(1).nonzero().flatten().tolist() for name, t in tables.items()}


def save_untied(home, name, change):
    (model := base_model()).config.tie_word_embeddings = False
    model = AutoModelForCausalLM.from_config(model.config)
    change(model.model.embed_tokens.weight.data, model.lm_head.weight.data)
    model.save_pretrained(home / name)
    chat_tokenizer().save_pretrained(home / name)
    return model


def _never_learned(embedding, head):
    head[END_OF_TURN] = head[258] * 1.01  # as the unused <|system|>
    embedding[259] *= 1e-6
    embedding[ord("q")] = embedding[ord("Z")]


def test_only_the_datas_tokens_that_the_base_never_learned_get_trained_rows(home, capsys):
    base = save_untied(home, "raw", _never_learned)
    assert "3 tokens that the base model never learned (q, <|end|>, <|user|>)" in finetune(home, "rows", model="raw")
    assert list(changed_rows(home, "raw", "rows").values()) == [[ord("q"), END_OF_TURN, 259]] * 2
    kit.assert_exports_agree(home / "rows", base)
    finetune(home, "rows-again", "--resume", "rows/checkpoints/step-00000002", model="raw")
    torch.testing.assert_close(adapter(home / "rows-again"), adapter(home / "rows"), rtol=0, atol=0)

    # A branch whose data holds another such token goes on with one more row.
    said = [{"role": role, "content": "Z"} for role in ("user", "assistant")]
    (home / "more.jsonl").write_text((json.dumps({"messages": said}) + "\n") * 8)
    branch = ("--resume", "rows/checkpoints/step-00000002", "--new-data", "--val-fraction", 0)
    finetune(home, "more-rows", *branch, model="raw", data="more.jsonl")
    assert list(changed_rows(home, "raw", "more-rows").values()) == [[ord("Z"), ord("q"), END_OF_TURN, 259]] * 2
    (home / "raw").rename(home / "raw-moved")
    assert devkit(capsys, "checkpoint", "export", home / "rows", home / "rows-alone", "--adapter")[0] == 0
    assert (home / "rows-alone/adapter_model.safetensors").read_bytes() == (
        home / "rows/adapter/adapter_model.safetensors"
    ).read_bytes()


def test_new_tokens_in_an_embeddings_spare_rows_are_trained(home):
    save_untied(home, "padded", lambda embedding, head: None)
    bytes_tokenizer().save_pretrained(home / "padded")
    (home / "padded/chat_template.jinja").unlink()
    finetune(home, "filled", "--tokenizer", "base", model="padded")
    assert list(changed_rows(home, "padded", "filled").values()) == [[END_OF_TURN, 259, 260]] * 2


def test_a_tokenizer_that_numbers_tokens_otherwise_trains_the_whole_vocabulary(home):
    base = save_untied(home, "foreign", lambda embedding, head: None)
    stored = json.loads((home / "foreign/tokenizer.json").read_text())
    stored["model"]["vocab"] = {token: 255 - number for token, number in stored["model"]["vocab"].items()}
    (home / "foreign/tokenizer.json").write_text(json.dumps(stored))
    assert "with the whole embedding and head" in finetune(home, "relearned", "--tokenizer", "base", model="foreign")
    assert len(changed_rows(home, "foreign", "relearned")["lm_head.weight"]) == 261
    kit.assert_exports_agree(home / "relearned", base)


def test_the_adapter_carries_model_set_and_exports_follow_the_umask(home):
    changes = ("--model-set", "hidden_act=gelu", "rope_theta=10")
    assert "wrong results on the original" in finetune(home, "unmoved", *changes)
    (home / "unmoved").rename(home / "changed")
    assert "already finished" in finetune(home, "changed", *changes)
    assert run_export_is_whole(home / "changed", read_checkpoint(checkpoints_at(home / "changed")[-1]))
    merged = AutoModelForCausalLM.from_pretrained(home / "changed/model")
    adapted = import_peft().AutoPeftModelForCausalLM.from_pretrained(home / "changed/adapter")
    assert merged.config.hidden_act == "gelu"
    torch.testing.assert_close(adapted(layouts.TOKENS).logits, merged(layouts.TOKENS).logits, rtol=0, atol=2e-5)
    files = [path for folder in ("model", "adapter") for path in (home / "changed" / folder).glob("*.*")]
    assert {path.stat().st_mode for path in files} == {(home / "chats.jsonl").stat().st_mode}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_targets": ("q_proj", "v_prj")}, "is no layer of this llama model. Did you mean v_proj"),
        ({"lora_targets": ("proj",)}, "Choose from q_proj, k_proj"),
        ({"lora_targets": ("lm_head",)}, "lm_head cannot be adapted"),
        ({"lora_targets": ("embed_tokens",)}, "embed_tokens cannot be adapted"),
        ({"pretrained": False}, "Add --pretrained"),
        ({"lora_rank": None, "lora_alpha": 2.0}, "Add --lora-rank"),
        ({"lora_alpha": 0.0}, "above 0"),
        ({"lora_rank": 65536}, "no layer that is adapted has a rank above 32"),
    ],
)
def test_adapters_that_cannot_be_made_are_refused(flags, message):
    with pytest.raises(Refusal, match=message):
        choose_adapters(
            empty_model(layouts.config_of("llama")), Settings(**{"pretrained": True, "lora_rank": 2} | flags)
        )


def test_the_command_refuses_to_start_without_a_model_data_or_peft(monkeypatch, capsys):
    for given in ((), ("--model", "some/model"), ("--data", "chats.jsonl")):
        status, output = devkit(capsys, "finetune", *given)
        assert status == 2 and "Give --model HUB_ID|FOLDER and --data FILE" in output
    monkeypatch.setitem(sys.modules, "peft", None)
    status, output = devkit(capsys, "finetune", "--model", "some/model", "--data", "chats.jsonl", "--lora-rank", 2)
    assert status == 2 and "Install the lora extra" in output


def test_peft_is_told_exactly_the_layers_that_were_trained(tmp_path):
    """By their short names it would also adapt a vision tower, and stacked experts."""
    model_kit.save("gemma3", tmp_path)
    settings = Settings(model=str(tmp_path), pretrained=True, lora_rank=2)
    shared = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "num_hidden_layers": 1}
    for template in (template_of(resolve_model(settings)), empty_model(AutoConfig.for_model("qwen2_moe", **shared))):
        layers = choose_adapters(template, settings).peft_layers(template)
        assert len([name for name in layers if name.endswith("_proj")]) == 7
        assert not [name for name in layers if "vision" in name or ".experts" in name or name.endswith(".gate")]


@pytest.mark.parametrize("deferred", [False, True])
def test_a_model_that_is_stored_in_bf16_stays_so_and_the_room_check_knows(tmp_path, deferred):
    model_kit.save("llama", tmp_path).to(torch.bfloat16).save_pretrained(tmp_path)
    settings = Settings(model=str(tmp_path), pretrained=True, lora_rank=2, deferred_init=deferred)
    spec = resolve_model(settings)
    weights = dict(initial_model(SimpleNamespace(dtype=torch.bfloat16), spec, settings).named_parameters())
    assert all(each.dtype == (torch.bfloat16 if each.dim() == 2 else torch.float32) for each in weights.values())
    if not deferred:
        torch.testing.assert_close(
            weights, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0, check_dtype=False
        )
    adapters = 3 * 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 64))
    held = sum(each.nbytes for each in weights.values()) + 4 * adapters
    whole = measure_state(spec, settings, torch.bfloat16).whole
    assert (round(whole.nbytes), round(whole.trained)) == (held, adapters)
