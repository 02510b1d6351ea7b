"""devkit plan. tests/stacks/memory and benchmarks/memory.py hold its estimates to real runs."""

import shlex

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

from backends.cpu import CpuBackend
from backends.cuda import CudaBackend
from backends.xpu import XpuBackend
from devkit.commands import main
from devkit.config.settings import Settings
from devkit.models.config.spec import ModelSpec, resolve_config
from devkit.run.memory.model_profile import ModelProfile
from tests.support import checkpoint_kit as kit
from tests.support import harness


def plan(capsys, flags):
    status = main(["plan", *flags.split()])
    output = capsys.readouterr()
    return status, output.out + output.err


def test_an_8b_model_is_planned_without_its_weights(capsys):
    status, output = plan(capsys, "--model llama3-8b --ranks 16 --memory 80GiB --seq-len 8192 --all")
    rows = [line.split(maxsplit=5) for line in output.splitlines() if "  --dp " in line]
    by_layout = {flags.partition(" --micro")[0]: (float(state), fits) for state, _, _, _, fits, flags in rows}
    whole = 8_030_261_248 * 16 / 2**30  # a weight, its gradient and two moments, in fp32
    assert status == 0 and "8,030,261,248 parameters" in output
    # It does not fit even where 8 replicas share the moments.
    assert by_layout["--dp 16 --dp-mode ddp"] == (pytest.approx(whole * (8 + 1) / 16, abs=0.01), "no")
    assert by_layout["--dp 16 --dp-mode fsdp"] == (pytest.approx(whole / 16, abs=0.01), "yes")
    assert any("--tp 16" in layout for layout in by_layout)  # Two ranks then share each of its 8 KV heads.
    assert rows[0][5] in output.splitlines()[-1]


@pytest.mark.slow
def test_experts_are_divided_among_expert_parallel_ranks(capsys):
    status, output = plan(capsys, "--model qwen3-30b-a3b --ranks 16 --memory 80GiB --seq-len 4096 --all")
    rows = [line.split(maxsplit=5) for line in output.splitlines() if "  --dp " in line]
    states = {flags.partition(" --micro")[0]: float(state) for state, *_, flags in rows}
    total, experts = 30_532_122_624, 48 * 128 * 3 * 2048 * 768
    assert status == 0 and f"{total:,} parameters" in output
    for flags, held in (
        ("--dp 16 --dp-mode ddp --ep 8", (total - experts) * (8 + 1) / 16 + experts / 8),  # with --shard-optimizer
        ("--dp 8 --dp-mode ddp --tp 2 --ep 8", (total - experts) / 2 + experts / 16),
        ("--dp 16 --dp-mode fsdp --ep 4", total / 16),
    ):
        assert states[flags] == pytest.approx(held * 16 / 2**30, abs=0.01)


def test_lora_needs_the_frozen_weights_and_the_adapters_state(capsys):
    status, output = plan(capsys, "--model llama3-8b --ranks 1 --memory 40GiB --seq-len 2048 --lora-rank 16")
    state = next(float(line.split()[0]) for line in output.splitlines() if "  --dp " in line)
    adapters = 41_943_040  # peft's count for every linear layer of the blocks
    assert status == 0 and state == pytest.approx((2 * 8_030_261_248 + 16 * adapters) / 2**30, abs=0.01)


def test_lora_targets_and_muon_change_the_state(capsys):
    def state_of(flags):
        output = plan(capsys, f"--model llama3-8b --ranks 1 --memory 200GiB {flags}")[1]
        assert flags in output.splitlines()[-1]
        return next(float(line.split()[0]) for line in output.splitlines() if "  --dp " in line) * 2**30

    total, adapters = 8_030_261_248, 32 * 256 * (4096 + 4096)
    assert state_of("--lora-rank 256 --lora-targets q_proj") == pytest.approx(2 * total + 16 * adapters, rel=1e-3)
    matrices = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)  # Each has one moment.
    assert state_of("--optimizer muon") == pytest.approx(16 * total - 4 * matrices, rel=1e-3)


def test_the_best_flags_train(capsys, tmp_path):
    flags = f"--model tiny --model-set {' '.join(kit.MODEL)} --ranks 2 --memory 1GB --precision fp32 --seq-len 8"
    best = shlex.split(plan(capsys, flags)[1].splitlines()[-1].removeprefix("Best: "))
    result = harness.run_cli(kit.command(tmp_path / "run", "--spawn", 2, "--steps", 1, *best))
    assert result.returncode == 0, result.output


def config_with(layers):
    ungrouped = "num_key_value_heads=4"  # so that every torch takes the same attention kernel
    return resolve_config(Settings(model_set=(f"num_hidden_layers={layers}", ungrouped)))


def profile_of(config, backend, dtype=torch.float32, seq_len=256, **flags):
    return ModelProfile(ModelSpec(config, None, None, False, 257, None), Settings(**flags), backend, dtype, seq_len)


def saved_bytes(layers, config_with=config_with):
    model, storages = AutoModelForCausalLM.from_config(config_with(layers)), {}
    weights = {weight.data_ptr() for weight in model.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(torch.zeros(2, 256, dtype=torch.long), use_cache=False)
    assert output.logits.requires_grad
    return sum(size for place, size in storages.items() if place not in weights)


class Unfused(CpuBackend):
    def unfused_attention(self, dtype, **options):
        return "it has no kernel"


def estimated_for_a_block(backend, **flags):
    """The activations that it saves for two rows."""
    return 2 * profile_of(config_with(4), backend).activations(Settings(**flags), shards=1).saved


def test_estimated_activations_are_those_of_a_real_block():
    assert estimated_for_a_block(CpuBackend()) == pytest.approx(saved_bytes(2) - saved_bytes(1), rel=0.01)
    with sdpa_kernel(SDPBackend.MATH):
        unfused = saved_bytes(2) - saved_bytes(1)
    assert estimated_for_a_block(Unfused()) == pytest.approx(unfused, rel=0.01)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_family_that_holds_its_attention_scores_has_them_counted(family):
    def config_with(layers):
        shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8, "num_key_value_heads": 8}
        others = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1, "vocab_size": 257}
        return AutoConfig.for_model(family, num_hidden_layers=layers, sliding_window=128, **shape, **others)

    two_blocks = saved_bytes(4, config_with) - saved_bytes(2, config_with)
    estimated = profile_of(config_with(2), CpuBackend()).activations(Settings(), shards=1).saved
    assert 2 * 2 * estimated == pytest.approx(two_blocks, rel=0.05)


@pytest.mark.slow
def test_a_block_that_loops_over_its_positions_is_sized_from_a_short_row():
    config = AutoConfig.for_model("mamba", num_hidden_layers=1, hidden_size=16)
    short, long = (profile_of(config, CpuBackend(), seq_len=n).activations(Settings(), 1).saved for n in (32, 512))
    assert long == pytest.approx(16 * short, rel=0.05)


def test_selective_checkpointing_keeps_the_input_and_the_products():
    widths = 128 + 3 * 128 + 128 + (128 + 4) + 2 * 384 + 128  # the input; q, k and v; o; attention; gate and up; down
    # Attention keeps each head's logsumexp too.
    assert estimated_for_a_block(CpuBackend(), activation_checkpointing="selective") == pytest.approx(512 * 4 * widths)


def test_the_plan_says_when_it_counts_unfused_attention(capsys):
    output = plan(capsys, "--model tiny --ranks 1 --memory 1GiB --backend xpu --precision fp32")[1]
    assert "count unfused attention" in output


@pytest.mark.parametrize("family", ["mistral", "starcoder2"])
def test_a_window_counts_as_a_mask_only_in_the_fallback(monkeypatch, family):
    config = AutoConfig.for_model(family, num_hidden_layers=2, sliding_window=64)
    monkeypatch.setattr(torch, "__version__", "2.13.0+xpu")
    profile = profile_of(config, XpuBackend(), torch.bfloat16)
    assert profile.unfused_attention(Settings()) is None
    assert profile.with_own_attention().unfused_attention(Settings()) is not None


def test_a_plan_takes_what_a_backend_can_answer_without_its_device():
    def saved(backend):
        config = AutoConfig.for_model("llama", num_hidden_layers=1, num_key_value_heads=4)
        return profile_of(config, backend, torch.bfloat16).activations(Settings(), 1).saved

    assert saved(XpuBackend()) > saved(CudaBackend())  # Its attention needs the KV heads repeated.


@pytest.mark.parametrize(
    ("family", "changes"), [("bamba", {"z_loss_coefficient": 0.01}), ("inkling_text", {"unpadded_vocab_size": 200058})]
)
def test_a_model_that_will_keep_its_own_head_has_all_its_logits_counted(family, changes):
    plain, changed = (AutoConfig.for_model(family, num_hidden_layers=2, **fields) for fields in ({}, changes))
    assert profile_of(plain, CpuBackend()).has_plain_head and not profile_of(changed, CpuBackend()).has_plain_head


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        ("--model gpt2-124m --ranks 2 --memory 100MiB", 1, "Nothing fits"),
        ("--model tiny --ranks 2 --memory lots", 2, "such as 80GiB"),
        ("--model tiny --ranks 7 --memory 1GiB --batch-size 3", 2, "No layout cuts"),
    ],
)
def test_what_cannot_be_planned_says_why(capsys, flags, status, said):
    found, output = plan(capsys, flags)
    assert found == status and said in output
