"""Flags, --config files, and settings that are refused before training."""

import json
import re
import sys

import pytest
from torch.distributed.run import get_args_parser

import devkit
from devkit.commands import COMMANDS
from devkit.config.flags import build_parser
from devkit.lm.build.constraints import check_layout
from devkit.models.config.spec import resolve_config
from devkit.optim.schedule import Schedule
from tests.support import checkpoint_kit as kit
from tests.support import harness

FLAGS = list(build_parser()._option_string_actions)


def parse(text):
    return devkit.parse_settings(text.split())


def test_torchrun_passes_every_flag_on():
    for flag in FLAGS:
        assert get_args_parser().parse_args(["script.py", flag, "1"]).training_script_args == [flag, "1"]


def test_flags_override_the_file_which_overrides_the_recipe(tmp_path):
    (path := tmp_path / "a.toml").write_text(
        "seq-len = 32\nbatch_size = 4\nepochs = 2\nno-packing = true\nbetas = [0.8, 0.9]\ntp = 4\n"
        '[model_set]\nhidden_act = "gelu"\n'
    )
    found = devkit.parse_settings(
        ["--config", str(path), "--batch-size", "8", "--steps", "5"], defaults={"tp": 2, "cp": 2}
    )
    expected = {"seq_len": 32, "batch_size": 8, "steps": 5, "packing": False, "betas": (0.8, 0.9), "tp": 4, "cp": 2}
    assert found == devkit.Settings(**expected, model_set=("hidden_act=gelu",))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--batchsize 4", "Did you mean --batch-size"),
        ("--steps ten", "whole number"),
        ("--lr -1e-3", "at least 0"),
        ("--lr nan", "at least 0"),
        ("--steps 1 --epochs 1", "Give one of them"),
        ("--precision fp64", "Give one of auto, fp32, bf16, fp16"),
        ("--tokens 1B --epochs 1", "Give one of them"),
        ("--tokens lots", "such as 2.5B"),
        ("--decay-steps 5", "Add --schedule wsd"),
        ("--mix a.txt", "with its weight"),
        ("--mix a=1 b=-1", "above 0"),
        ("--mix a=1 a=2", "twice"),
        ("--mix a=1 --data b", "Give one of them"),
        ("--activation-checkpointing some", "selective"),
        *(
            (f"--{flag} {10**30}", "beyond its limit")
            for flag in ("batch-size", "steps", "epochs", "seed", "timeout", "spawn")
        ),
        ("--config nowhere.toml", "cannot be read"),
    ],
)
def test_a_bad_flag_is_refused(flags, said):
    with pytest.raises(devkit.Refusal, match=said):
        parse(flags)


def test_an_unknown_key_is_refused_with_the_nearest(tmp_path):
    (tmp_path / "a.toml").write_text("warmup = 3")
    with pytest.raises(devkit.Refusal, match="Did you mean warmup_steps"):
        parse(f"--config {tmp_path / 'a.toml'}")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (
            "--spawn 4",
            "--batch-size 6 does not divide by 4 data-parallel ranks (6 / 4 = 1.5). Use --batch-size 4 or 8.",
        ),
        ("--spawn 2 --backend cpuu", "Did you mean cpu?"),
        ("--spawn 2 --collective nccl", "Use gloo"),
        ("--spawn 2 --data nowhere.txt", "There is no file or folder 'nowhere.txt'"),
        ("--spawn 2 --seq-len 9000", "longer than the model's 8192 positions"),
        ("--spawn 2 --time-limit soon", "HH:MM:SS"),
        ("--model-set hidden_act=gleu", "gleu"),
        ("--requeue", "this is not one"),
    ],
)
def test_a_bad_setting_gets_one_message_and_leaves_no_trace(tmp_path, flags, said):
    assert said in kit.refused(tmp_path / "run", *flags.split())


@pytest.mark.parametrize(
    ("ranks", "flags", "said"),
    [
        (
            6,
            "--tp 2 --cp 2",
            "--tp 2 x --cp 2 needs a multiple of 4 ranks, but 6 were started. Start 4 or 8, or use --cp 1.",
        ),
        (4, "--dp 3", "needs exactly 3 ranks, but 4 were started"),
        (3, "--tp 3", "4 attention heads (4 / 3 = 1.333)"),
        (6, "--pp 6", "the model has 4"),
        (3, "--cp 3", "--seq-len 64 (64 / 3 = 21.33)"),
        (4, "--pp 2 --batch-size 2", "a micro-batch for each stage"),
        (2, "--micro-batch-size 4", "2 data-parallel ranks x --micro-batch-size 4 (12 / 8 = 1.5)"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_one_that_can(ranks, flags, said):
    config, flags = resolve_config(devkit.Settings()), f"--seq-len 64 --batch-size 12 {flags}"
    with pytest.raises(devkit.Refusal) as refusal:
        check_layout(parse(flags), config, ranks)
    assert said in str(refusal.value)
    advice = re.search(r"[Uu]se ((?:--\S+ \d+ ?)+)", str(refusal.value))[1]
    check_layout(parse(f"{flags} {advice}"), config, ranks)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("wsd --decay-steps 2", [0.5, 1, 1, 0.6, 0.2]),
        ("cosine", [0.5, 1, 0.8, 0.4, 0.2]),
        ("linear", [0.5, 1, 11 / 15, 7 / 15, 0.2]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_the_schedules(schedule, rates):
    settings = parse(f"--steps 5 --warmup-steps 2 --lr 1 --min-lr 0.2 --schedule {schedule}")
    assert [Schedule.of(settings).learning_rate(step) for step in range(1, 6)] == pytest.approx(rates)


def test_epochs_become_steps(tmp_path):
    argv = kit.command(tmp_path / "run")
    argv[argv.index("--steps") : argv.index("--steps") + 2] = ["--epochs", 2]
    assert harness.run_cli(argv).returncode == 0
    assert kit.numbers(tmp_path / "run")[-1]["step"] == 7  # 2 x 20 windows, 6 a step


def test_the_3d_recipe_reads_its_axes_from_the_environment_and_flags_win(tmp_path):
    argv = ["parallel3d", *kit.command(tmp_path / "run", "--spawn", 4, "--steps", 1, "--cp", 1)[1:]]
    assert harness.run_cli(argv, env={"TP_SIZE": 2, "DP_SIZE": 2, "CP_SIZE": 2}).returncode == 0
    assert [kit.run_json(tmp_path / "run")["layout"][axis] for axis in ("dp", "tp", "cp")] == [2, 2, 1]


def test_help_needs_no_torch():
    script = "import json, sys; from devkit.commands import main; [main([name, '--help']) for name in sys.argv[1:]]"
    result = harness.run_command([sys.executable, "-c", f"{script}; print(json.dumps(list(sys.modules)))", *COMMANDS])
    assert result.stdout.count("usage: ") == len(COMMANDS)
    assert "torch" not in json.loads(result.stdout.splitlines()[-1])


def test_with_no_flags_it_trains_tiny_offline_and_prints_a_sample(tmp_path):
    result = harness.run_cli(["pretrain", "--backend", "cpu", "--steps", 3, "--eval-batches", 1], cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "") and "Python's standard library" in result.stdout
    assert "Sample:" in result.stdout
    (run,) = (tmp_path / "runs").iterdir()
    first, again = (harness.run_cli(["sample", run, "--prompt", "def ", "--tokens", 70]).stdout for _ in range(2))
    assert first.startswith("def ") and first == again


def test_model_set_is_merged_field_by_field(tmp_path):
    (tmp_path / "a.toml").write_text("[model-set]\nrope_parameters.rope_theta = 5.0\nhead_dim = 8\n")
    found = parse(f"--config {tmp_path / 'a.toml'} --model-set head_dim=16")
    assert found.model_set == ("rope_parameters.rope_theta=5.0", "head_dim=16")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"lr": ' + "[" * 10**5),
        ("a.json", '{"model_set": ' + '{"a": ' * 40 + "1" + "}" * 41),
        ("a.toml", "lr = " + "[" * 10**5),
        ("a.toml", "model_set" + ".a" * 10**5 + " = 1"),
    ],
    ids=["open lists", "tables", "open arrays", "a dotted key"],
)
def test_deep_nesting_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(devkit.Refusal, match="more than 32 deep"):
        parse(f"--config {tmp_path / name}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.toml").write_text('data = "é.txt"\n', encoding, newline="\r\n")
    assert parse(f"--config {tmp_path / 'a.toml'}").data == "é.txt"


@pytest.mark.parametrize(
    "text",
    [
        'mix = ["a=b.txt=3", "c=1"]',
        '[mix]\n"a=b.txt" = 3\nc = { weight = 1 }',
        '[[mix]]\nsource = "a=b.txt"\nweight = 3\n[[mix]]\nsource = "c"\nweight = 1',
    ],
)
def test_each_way_to_write_a_data_mix_gives_the_same(tmp_path, text):
    (tmp_path / "a.toml").write_text(f'tokens = "2.5B"\n{text}')
    assert parse(f"--config {tmp_path / 'a.toml'}") == parse("--mix a=b.txt=3 c=1 --tokens 2500000000")
    assert parse(f"--config {tmp_path / 'a.toml'} --data d --steps 3") == parse("--data d --steps 3")
