"""The dpo and distill commands as users run them, and a recipe's own dataset."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from dataclasses import replace

import pytest
import torch

import devkit
from devkit.commands import main
from devkit.core.messages import collected
from devkit.loop.report.metrics import read_metrics
from devkit.models.weights.adapters import import_peft
from devkit.run.objectives.reference import REFERENCE_FILE
from tests.support import chat_kit, harness, layouts, plain, s3
from tests.support import objectives_kit as kit

MADE = kit.pairs(48, 0)
NUMBERS = ("loss", "grad_norm", "reward_margin", "reward_accuracy", "pairs")


def _dpo(folder, out, *flags, data="pairs.jsonl"):
    if not (folder / "pairs.jsonl").exists():
        (folder / "pairs.jsonl").write_text(chat_kit.lines(kit.pair_rows(MADE)))
    return [
        *("dpo", "--backend", "cpu", "--precision", "fp32", "--model", kit.save_model(folder, "llama")),
        *("--data", folder / data, "--val-fraction", 0.2, "--seq-len", 128, "--batch-size", 4, "--log-every", 1),
        *("--lr", 1e-3, "--schedule", "constant", "--warmup-steps", 0, "--out", folder / out, *flags),
    ]


def _distill(folder, out, teacher, *flags):
    (folder / "chats.jsonl").write_text(chat_kit.lines({"messages": each} for each in chat_kit.conversations(40, 0)))
    return [
        *("distill", "--backend", "cpu", "--precision", "fp32", "--model", kit.save_model(folder, "llama")),
        *("--teacher", teacher, "--data", folder / "chats.jsonl", "--val-fraction", 0.2, "--batch-size", 4),
        *("--log-every", 1, "--schedule", "constant", "--warmup-steps", 0, "--out", folder / out, *flags),
    ]


def _succeeds(argv, **options):
    result = harness.run_cli(argv, **options)
    assert result.returncode == 0, result.output
    return result.stdout


def _is_refused(argv, cause):
    result = harness.run_cli(argv)
    assert result.returncode == 2 and re.search(cause, result.stderr), result.output


def _numbers(out, names=NUMBERS):
    return [line[name] for line in read_metrics(out) for name in names]


@pytest.mark.slow
def test_the_reference_stays_the_starting_model_at_a_resume_and_in_a_branch(tmp_path):
    trunk = tmp_path / "cut" / "checkpoints"
    kit.run_all(
        1,
        [
            _dpo(tmp_path, "whole", "--steps", 6),
            _dpo(tmp_path, "cut", "--steps", 2),
            _dpo(tmp_path, "branch", "--steps", 6, "--resume", trunk),  # It scores all anew, before it loads weights.
            _dpo(tmp_path, "cut", "--steps", 6),  # It has some scores, and needs others.
        ],
    )
    whole = _numbers(tmp_path / "whole")
    assert abs(read_metrics(tmp_path / "whole")[-1]["reward_margin"]) > 0.05
    assert _numbers(tmp_path / "cut") == pytest.approx(whole, abs=1e-5)
    assert _numbers(tmp_path / "branch") == pytest.approx(whole[2 * len(NUMBERS) :], abs=1e-5)


@pytest.mark.slow
def test_each_pair_meets_its_own_reference_in_a_data_mix_and_stale_scores_are_not_used(tmp_path):
    (tmp_path / "more.jsonl").write_text(chat_kit.lines(kit.pair_rows(kit.pairs(20, 5))))
    command = _dpo(tmp_path, "run", "--steps", 9, "--lr", 0, "--spawn", 2, "--micro-batch-size", 1)
    at = command.index("--data")
    command[at : at + 2] = ["--mix", f"{tmp_path}/pairs.jsonl=2", f"{tmp_path}/more.jsonl=1"]
    for seed in (0, 1):
        assert "Scoring" in _succeeds([*command, "--model", kit.save_model(tmp_path, "llama", seed)])
        lines = read_metrics(tmp_path / "run")
        losses = [value for line in lines for name, value in line.items() if name.startswith(("loss", "val_loss"))]
        assert losses == pytest.approx([math.log(2)] * 12, abs=1e-6)
        (tmp_path / "run" / REFERENCE_FILE).rename(tmp_path / REFERENCE_FILE)
        shutil.rmtree(tmp_path / "run")
        (tmp_path / "run").mkdir()
        (tmp_path / REFERENCE_FILE).rename(tmp_path / "run" / REFERENCE_FILE)


def _signal_in_the_third_pass(rank):
    from devkit.lm.engine.model import LanguageModel

    log_probs, calls = LanguageModel.log_probs, []

    def counted(*args, **options):
        calls.append(None)
        if len(calls) == 3 and rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return log_probs(*args, **options)

    LanguageModel.log_probs = counted


@pytest.mark.slow
def test_a_signal_keeps_the_scores_so_far_and_the_result_serves_eval_sample_and_export(tmp_path):
    command, count = _dpo(tmp_path, "run", "--spawn", 2, "--lora-rank", 2), re.compile(r"Scoring (\d+) pairs")
    first = _succeeds(command, before=_signal_in_the_third_pass)
    assert "Stopped by SIGTERM" in first and int(count.search(first)[1]) == 48
    assert 0 < int(count.search(_succeeds(command))[1]) < 30
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert "already finished" in _succeeds(command)

    measured = json.loads(_succeeds(["eval", tmp_path / "run", "--precision", "fp32", "--json"]))
    model = kit.load(tmp_path / "run" / "model")
    nats = -sum(kit.answer_log_prob(model, chosen).item() for chosen, _ in MADE[-10:])
    assert measured["loss"] * measured["tokens"] == pytest.approx(nats, rel=1e-5)
    (tmp_path / "held.jsonl").write_text(chat_kit.lines(kit.pair_rows(MADE[-10:])))
    given = _succeeds(["eval", tmp_path / "run", "--data", tmp_path / "held.jsonl", "--precision", "fp32", "--json"])
    assert json.loads(given)["loss"] == pytest.approx(measured["loss"], rel=1e-5)
    _succeeds(["sample", tmp_path / "run", "--chat", "--prompt", "b", "--tokens", 3])
    _succeeds(["checkpoint", "export", tmp_path / "run", tmp_path / "adapter", "--adapter"])
    shown = _succeeds(["prepare", "--pairs", "--model", command[6], "--data", tmp_path / "pairs.jsonl", "--show", 2])
    assert "pair 1, chosen" in shown and "pair 1, rejected" in shown

    # The reference of an adapter that goes on is that adapter, and not its base.
    _succeeds([*_dpo(tmp_path, "more", "--steps", 1), "--model", tmp_path / "run" / "adapter"])
    assert read_metrics(tmp_path / "more")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert abs(read_metrics(tmp_path / "run")[-1]["val_reward_margin"]) > 1e-3


@pytest.mark.slow
def test_a_blank_machine_finds_the_scores_in_the_runs_bucket(tmp_path):
    with s3.serving():
        command, count = _dpo(tmp_path, "unused", "--spawn", 2, "--out", s3.new_url()), r"Scoring (\d+) pairs"
        first = _succeeds(command, before=_signal_in_the_third_pass, env={"DEVKIT_CACHE": tmp_path / "first"})
        second = _succeeds(command, env={"DEVKIT_CACHE": tmp_path / "second"})
    assert 0 < int(re.search(count, second)[1]) < int(re.search(count, first)[1]) == 48


@pytest.mark.slow
def test_distillation_resumes_and_what_would_mislead_is_refused(tmp_path):
    teacher, other = (kit.save_model(tmp_path, "gemma2", seed) for seed in (1, 2))
    for out, flags in (("whole", [4]), ("cut", [2]), ("cut", [4, "--spawn", 2, "--tp", 2])):
        _succeeds(_distill(tmp_path, out, teacher, "--steps", *flags))
    assert _numbers(tmp_path / "cut", NUMBERS[:2]) == pytest.approx(_numbers(tmp_path / "whole", NUMBERS[:2]), rel=1e-5)
    measured = json.loads(_succeeds(["eval", tmp_path / "cut", "--precision", "fp32", "--json"]))
    assert measured["loss"] == pytest.approx(read_metrics(tmp_path / "cut")[-1]["val_loss"], abs=1e-5)

    _is_refused(_distill(tmp_path, "cut", other, "--steps", 5), "other weights than the teacher")
    _succeeds(_distill(tmp_path, "branch", other, "--steps", 5, "--resume", tmp_path / "cut" / "checkpoints"))
    renamed = chat_kit.tokenizer()
    renamed.add_tokens(["<new>"])
    renamed.save_pretrained(other)
    _is_refused(_distill(tmp_path, "new", other), r"other tokens.*id \d+ is '<new>' there, and unused")
    _is_refused(_distill(tmp_path, "new", tmp_path / "nowhere"), "--teacher .*nowhere")
    _is_refused(
        _distill(tmp_path, "new", kit.save_model(tmp_path, "zamba2"), "--spawn", 2, "--tp", 2), "--teacher .*zamba2"
    )
    tuning = [word for word in _distill(tmp_path, "cut", teacher, "--steps", 5) if word not in ("--teacher", teacher)]
    _is_refused(["finetune", *tuning[1:]], "was trained with a teacher")
    branch = ("--resume", tmp_path / "cut" / "checkpoints", "--new-data", "--steps", 9)
    _is_refused(_dpo(tmp_path, "new", *branch), "was not trained on preference pairs.*--model")
    _is_refused(_dpo(tmp_path, "new", "--z-loss", 0.1), "Drop --z-loss")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_losses_are_trls(tmp_path, lora):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM

    trl, path = pytest.importorskip("trl"), tmp_path / "model"
    # TRL also scores what a template writes after the end of the turn, so this one writes nothing there.
    tokenizer = chat_kit.tokenizer(chat_kit.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    tokenizer.pad_token = tokenizer.eos_token
    shutil.copytree(kit.save_model(tmp_path, "llama"), path)
    tokenizer.save_pretrained(path)
    forms = {
        "messages": kit.pair_rows(MADE[:4]),
        "implicit": [{"chosen": chosen, "rejected": rejected} for chosen, rejected in MADE[:4]],
        "strings": [{"chosen": f"Q{at}: is it a cat", "rejected": f"Q{at}: is it no{'t' * at}"} for at in range(4)],
    }
    commands = []
    for name, rows in forms.items():
        (tmp_path / f"{name}.jsonl").write_text(chat_kit.lines(rows))
        flags = ["--model", path, "--val-fraction", 0, "--steps", 4, "--lr", 3e-3 if lora else 2e-4]
        commands.append(_dpo(tmp_path, name, *flags, *["--lora-rank", 2] * lora, data=f"{name}.jsonl"))
    for (name, rows), outcome in zip(forms.items(), kit.run_all(1, commands), strict=True):
        arguments = trl.DPOConfig(
            **{"output_dir": str(tmp_path / "trl"), "use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"per_device_train_batch_size": 4, "max_steps": 4, "logging_steps": 1, "save_strategy": "no"},
            **{"learning_rate": 3e-3 if lora else 2e-4, "lr_scheduler_type": "constant", "adam_beta2": 0.95},
            report_to="none",
        )
        trainer = trl.DPOTrainer(
            AutoModelForCausalLM.from_pretrained(path),
            args=arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=import_peft().LoraConfig(r=2, lora_alpha=4, target_modules="all-linear") if lora else None,
        )
        for key, weight in trainer.model.named_parameters():
            if "lora_A" in key:
                weight.data.copy_(outcome.weights[0][key.removeprefix("base_model.model.").replace(".default", "")])
        trainer.train()
        for ours, theirs in (("loss", "loss"), ("reward_margin", "rewards/margins")):
            expected = [line[theirs] for line in trainer.state.log_history[:4]]
            assert _numbers(outcome.out, [ours]) == pytest.approx(expected, abs=1e-5), name
        assert outcome.metrics[-1]["loss"] < 0.65


@pytest.mark.slow
def test_the_plan_counts_a_teachers_weights_and_its_constraints(capsys):
    def plan(*flags):
        main(
            ["plan", "--model", "llama3.2-1b", "--ranks", "8", "--memory", "80GiB", "--seq-len", "512", "--all", *flags]
        )
        rows = re.findall(r"(?m)^ *[\d.]+ +([\d.]+) .*  (?:yes|no) +(.*)$", capsys.readouterr().out)
        return {layout: float(peak) for peak, layout in rows}

    alone, taught = plan(), plan("--teacher", "llama3-8b")
    replicated = "--dp 8 --dp-mode ddp --micro-batch-size 4"
    assert taught[replicated] - alone[replicated] == pytest.approx(8.03e9 * 2 / 2**30, rel=0.1)
    assert any("--tp 8" in layout for layout in alone)
    assert not any("--tp 8" in layout for layout in plan("--teacher", "gpt2-124m")), "It has 12 heads."


ITEMS = [
    {"input_ids": row[: 9 + at], "labels": row[: 9 + at].masked_fill(torch.arange(9 + at) < 3, -100)}
    for at, row in enumerate(layouts.TOKENS)
]
REWARDS = torch.tensor([1.0, -2.0, 0.5, 3.0])


def _own_dataset(rt, folder):
    model = kit.save_model(folder, "llama")
    settings = devkit.Settings(model=str(model), pretrained=True, batch_size=4, steps=1, lr=0, out=str(folder / "run"))
    with (
        pytest.raises(devkit.Refusal, match=r"dataset\[1\] has the id 999"),
        devkit.Run(rt, settings, dataset=[[1, 2], [999]]),
    ):
        pass
    with devkit.Run(rt, settings, dataset=ITEMS, val_dataset=[[5, 6, 7], ITEMS[0]]) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = devkit.build_optimizer(model, run.settings)

        def validate(batches):
            return {"loss": -sum(model.log_probs(batch).sum() for batch in batches), "other": 7}

        for batch in run.batches(model, optimizer, validate=validate):
            batch.weights *= REWARDS[batch.rows].unsqueeze(-1)
            run.report(loss=model.forward_backward(batch), grad_norm=rt.step(optimizer), lr=0)
    branch = replace(settings, out=str(folder / "branch"), resume=str(folder / "run"), new_data=True, steps=2)
    with (
        collected() as said,
        devkit.Run(rt, branch, dataset=[[5, 6, 7], [8, 9]], val_dataset=[ITEMS[1]["input_ids"], [3, 4]]),
    ):
        assert "dataset: left out 1 item, for copying what the trunk held out." in said
        assert "val_dataset: left out 1 item, for copying training data." in said


def test_a_recipe_brings_its_own_dataset_weights_and_validation(tmp_path):
    harness.run_ranks(_own_dataset, 1, tmp_path, precision="fp32")
    model, (line,) = kit.load(kit.save_model(tmp_path, "llama")), read_metrics(tmp_path / "run")
    losses = [
        plain.cross_entropy(kit.logits_of(model, each["input_ids"].tolist()), each["labels"][1:]) for each in ITEMS
    ]
    expected = sum(reward * each.sum() for reward, each in zip(REWARDS, losses, strict=True)) / (6 + 7 + 8 + 9)
    assert line["loss"] == pytest.approx(expected.item(), abs=1e-5) and line["val_other"] == 7
    assert line["val_loss"] == pytest.approx(2 * plain.mean_loss(model, [[5, 6, 7]]).item(), abs=1e-5)


@pytest.mark.slow
def test_the_guides_walk_takes_smollm2_to_a_held_out_accuracy_above_90_percent(tmp_path):
    guide = (harness.ROOT / "docs" / "guides" / "post-training.md").read_text()
    make, *commands = map(
        shlex.split, re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].replace("\\\n", "").splitlines()
    )
    assert [command[1] for command in commands] == ["finetune", "dpo", "sample"]
    assert harness.run_command([sys.executable, harness.ROOT / make[1], *make[2:]], cwd=tmp_path).returncode == 0
    began = time.monotonic()
    for command in commands:
        print(
            _succeeds(
                command[1:], cwd=tmp_path, timeout=began + 15 * 60 - time.monotonic(), env={"OMP_NUM_THREADS": None}
            )
        )
    lines = read_metrics(tmp_path / "runs" / "aligned")
    shutil.rmtree(tmp_path / "runs")
    assert lines[0]["loss"] == pytest.approx(math.log(2), abs=0.02)
    assert lines[-1]["val_reward_accuracy"] > 0.9
