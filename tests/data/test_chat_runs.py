"""Training on conversations, against each one run alone through plain PyTorch with a mask made by hand."""

import io
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from devkit.commands import main
from devkit.config.mix import parse_mix
from devkit.config.settings import Settings
from devkit.data.sampling.sampler import step_indices
from devkit.loop.report.metrics import read_metrics
from devkit.run.conversations import ConversationChoices
from tests.support import chat_kit, harness, layouts, plain
from tests.support.chat_kit import by_hand, conversations, lines
from tests.support.data_inputs import write
from tests.support.data_kit import corpus
from tests.support.layouts import BATCH, CLIP_NORM, LR, STEPS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING, VALIDATION = conversations(50, 0), conversations(9, 1)
PADDED = "--no-packing"
LAYOUTS = {
    1: ["", PADDED, "--train-on all"],
    2: [f"{axis} {rows}" for axis in ("", "--dp-mode fsdp", "--tp 2", "--cp 2", "--pp 2") for rows in ("", PADDED)],
}


def prepare(folder, chat_tokenizer, family="qwen3"):
    config = layouts.config_of(family)
    config.update({"vocab_size": len(chat_tokenizer), "num_hidden_layers": 2, "initializer_range": 0.1})
    if family == "qwen3":
        config.layer_types = config.layer_types[:2]
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    chat_tokenizer.save_pretrained(folder / "model")
    for name, chosen in (("train", TRAINING), ("val", VALIDATION)):
        write(folder, f"{name}.jsonl", lines({"messages": messages} for messages in chosen))
    return folder


def command(folder, out, *flags):
    words = ["--backend", "cpu", "--precision", "fp32", "--model", folder / "model", "--pretrained", "--lr", LR]
    words += ["--val-data", folder / "val.jsonl", "--batch-size", BATCH, "--warmup-steps", 0, "--log-every", 1]
    data = [] if "--mix" in flags else ["--data", folder / "train.jsonl"]
    return [str(word) for word in (*words, *data, "--out", folder / out, *flags)]


def examples(chat_tokenizer, chosen, train_on="answers"):
    """Each conversation's tokens, and its labels as transformers takes them."""
    found = [by_hand(chat_tokenizer, messages) for messages in chosen]
    return [
        (ids, [t if kept or train_on == "all" else -100 for t, kept in zip(ids, mask, strict=True)])
        for ids, mask in found
    ]


def masked_loss(model, batch):
    total = count = 0
    for ids, labels in batch:
        logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")
        count += sum(label >= 0 for label in labels[1:])
    return total / count


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


def reference(folder, chat_tokenizer, seq_len, packing, train_on):
    """Only which conversations share a row is taken from devkit."""
    known = examples(chat_tokenizer, TRAINING, train_on)
    options = {"seq_len": seq_len, "packing": packing, "train_on": train_on, "document_attention": packing}
    found = corpus(folder / "train.jsonl", chat_tokenizer, len(chat_tokenizer), batch_size=BATCH, **options)
    rows = [
        [next(each for each in known if each[0][: len(ids)] == ids) for ids, _ in row]
        for row in chat_kit.in_rows(found.train)
    ]
    assert sorted(each for row in rows for each in row) == sorted(known)
    assert len(rows) < len(known) / 1.5 if packing else len(rows) == len(known)
    batches = [
        [each for index in step_indices(0, len(rows), BATCH, step) for each in rows[index]]
        for step in range(1, STEPS + 1)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "mean_loss", masked_loss)
        validation = examples(chat_tokenizer, VALIDATION, train_on)
        return plain.train(load(folder / "model"), batches, validation, lr=LR, clip_norm=CLIP_NORM)


@pytest.mark.parametrize("ranks", LAYOUTS)
@pytest.mark.parametrize("name", ["tiny", pytest.param(SMOLLM2, marks=pytest.mark.slow)])
def test_loss_and_gradients_equal_a_plain_masked_computation(tmp_path, name, ranks):
    # As in SmolLM2, the end of a turn is the end-of-text token.
    chat_tokenizer = chat_kit.tokenizer(eos="<|im_end|>") if name == "tiny" else AutoTokenizer.from_pretrained(name)
    prepare(tmp_path, chat_tokenizer)
    seq_len, cases = 96 if name == "tiny" else 128, LAYOUTS[ranks]
    flags = ("--seq-len", seq_len, "--steps", STEPS, "--micro-batch-size", 2)
    jobs = [(command(tmp_path, f"run-{at}", *flags, *case.split()), ()) for at, case in enumerate(cases)]
    by_rank = harness.run_ranks(layouts._train_all, ranks, jobs, backend="cpu", threads=1, timeout=900)
    references, config = {}, load(tmp_path / "model").config
    for at, (case, snapshots) in enumerate(zip(cases, zip(*by_rank, strict=True), strict=True)):
        kind = (PADDED not in case, "all" if "--train-on" in case else "answers")
        if kind not in references:
            references[kind] = reference(tmp_path, chat_tokenizer, seq_len, *kind)
        expected, metrics = references[kind], read_metrics(tmp_path / f"run-{at}")
        _, *gradients, _ = (layouts._merge(config, same) for same in zip(*snapshots, strict=True))
        assert [line["loss"] for line in metrics] == pytest.approx(expected.losses, abs=1e-5), case
        assert metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=1e-5), case
        torch.testing.assert_close(
            gradients, expected.gradients, rtol=0, atol=1e-5, msg=lambda text, case=case: case + text
        )
        assert (
            json.loads((tmp_path / f"run-{at}" / "run.json").read_text())["settings"]["document_attention"] == kind[0]
        )


def run_cli(*words):
    result = harness.run_cli(list(words))
    assert result.returncode == 0, result.output
    return result.stdout


def test_a_run_chooses_its_rows_resumes_exports_its_template_and_is_evaluated(tmp_path):
    prepare(tmp_path, chat_kit.tokenizer(None))
    template, out = write(tmp_path, "chat.jinja", chat_kit.CHATML), tmp_path / "run"
    flags = ("--chat-template", template, "--epochs", 2, "--save-every", 1, "--lr", 0.01)
    shown = run_cli("prepare", *command(tmp_path, "run", *flags), "--show", 1)
    assert f"<|im_start|>assistant\n[[{TRAINING[0][-1]['content']}<|im_end|>]]\n" in shown
    assert "8 packed rows of 256" in run_cli("pretrain", *command(tmp_path, "run", *flags))
    run_cli("pretrain", *command(tmp_path, "again", *flags, "--resume", out / "checkpoints" / "step-00000001"))
    last, again = read_metrics(out)[-1], read_metrics(tmp_path / "again")[-1]
    assert (again["step"], again["loss"], again["val_loss"]) == (2, last["loss"], last["val_loss"])

    template.unlink()
    exported = AutoTokenizer.from_pretrained(out / "model")
    assert exported.chat_template == chat_kit.CHATML
    assert exported.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(out / "model").eos_token_id
    expected = masked_loss(load(out / "model"), examples(exported, VALIDATION)).item()
    answers = [each["content"].encode() for messages in VALIDATION for each in messages if each["role"] == "assistant"]
    for data in ((), ("--data", tmp_path / "val.jsonl")):
        found = json.loads(run_cli("eval", out, *data, "--backend", "cpu", "--precision", "fp32", "--json"))
        assert found["loss"] == pytest.approx(expected, abs=1e-5) == last["val_loss"]
        assert (found["bytes"], found["tokens"]) == (sum(map(len, answers)), sum(map(len, answers)) + len(answers))


def test_beside_text_each_kind_keeps_its_own_documents(tmp_path):
    chat_tokenizer = chat_kit.tokenizer(eos="<|im_end|>")
    prepare(tmp_path, chat_tokenizer)
    texts = write(tmp_path, "text.jsonl", lines({"text": text} for text in layouts.TRAINING))
    mix = [f"{tmp_path / 'train.jsonl'}=1", f"{texts}=2"]
    run_cli("pretrain", *command(tmp_path, "run", "--mix", *mix, "--seq-len", 96, "--steps", 1, "--val-fraction", 0))
    options = {"mix": parse_mix(mix), "seq_len": 96, "document_attention": True}
    data_mix, batch = chat_kit.chats(None, chat_tokenizer, **options).train, []
    packed, indices = chat_kit.in_rows(data_mix.sources[0]), data_mix.order(0, 0, BATCH)
    assert 0 < sum(indices < len(packed)) < BATCH
    for index in indices:
        if index < len(packed):
            batch += [([*ids, 0], [-100, *targets]) for ids, targets in packed[index]]
            continue
        (inputs,), (targets,) = data_mix.read([index])
        row = [int(inputs[0]), *targets.tolist()]
        starts = [0, *(at + 1 for at, token in enumerate(row[:-2]) if token == chat_tokenizer.eos_token_id)]
        batch += [(row[start : stop + 1],) * 2 for start, stop in zip(starts, [*starts[1:], 96], strict=True)]
    expected = masked_loss(load(tmp_path / "model"), batch).item()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_model_that_cannot_keep_them_apart_gets_padded_rows(tmp_path):
    chat_tokenizer = chat_kit.tokenizer()
    prepare(tmp_path, chat_tokenizer, "xglm")
    said = run_cli("pretrain", *command(tmp_path, "run", "--steps", 1))
    assert "padded row of its own" in said and "50 rows of" in said
    known = examples(chat_tokenizer, TRAINING)
    expected = masked_loss(load(tmp_path / "model"), [known[index] for index in step_indices(0, 50, BATCH, 1)]).item()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, abs=1e-5)


def test_the_default_rows_cut_nothing_that_the_model_holds():
    spec = SimpleNamespace(max_positions=5000)
    fit = ConversationChoices(spec, chooses_seq_len=True)
    chosen = [fit(Settings(seq_len=256, packing=False), longest).seq_len for longest in (3000, 4999, 9000)]
    assert chosen == [3008, 5000, 5000]


def test_a_batch_of_many_times_the_data_is_refused(tmp_path):
    prepare(tmp_path, chat_kit.tokenizer())
    result = harness.run_cli(["finetune", *command(tmp_path, "run", "--batch-size", 2**20)])
    assert result.returncode == 2 and "times the data" in result.stderr, result.output


def test_examples_are_shown_in_an_ascii_locale(tmp_path, monkeypatch):
    prepare(tmp_path, chat_kit.tokenizer())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["prepare", *command(tmp_path, "run"), "--show", "50"]) == 0 and b"?<|im_end|>]]" in printed.getvalue()
