"""Between two log lines the host never waits for the device, so it can launch ahead."""

import contextlib
import io
import re

import null_gpu
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import devkit
from tests.stacks.cuda.kit import NO_PTXAS, on_gpu, on_gpus
from tests.support import families, layouts

QUIET = ["--steps", "5", "--log-every", "100", "--eval-every", "0", "--save-every", "0"]


def _waits(rt, argv, *, needs_plan=False):
    """The waits of steps 3 and 4, or None for a model that needs a plan and has none."""
    settings = devkit.parse_settings(argv)
    rt = devkit.Runtime(rt.job, precision=settings.precision)
    run = devkit.Run(rt, settings, trains_all=True)
    with contextlib.redirect_stdout(io.StringIO()), run, null_gpu.host_waits() as waits:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        if needs_plan and model._runner.network.plan is None:
            return None
        optimizer = devkit.build_optimizer(model, run.settings)
        for batch in run.batches(model, optimizer):
            if batch.step == 3:
                assert waits, "The first log line must wait, or nothing is being counted."
                waits.clear()
            if batch.step == 5:
                return list(waits)
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)
            run.report(loss=loss, grad_norm=rt.step(optimizer, clip_norm=1.0, check_finite=False), lr=lr)


def _waits_of_commands(rt, commands):
    return [_waits(rt, argv) for argv in commands]


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(
            [
                "wide --precision bf16 --fp8 tensorwise --graphs --no-compile",
                "gpt2 --precision fp16 --no-packing --no-graphs --no-compile",
                "mistral --precision bf16 --cp 2 --dp-mode fsdp --no-compile",
                "wide --precision bf16 --tp 2 --optimizer muon --no-compile",
                "llama --pp 2 --no-compile",
            ],
            id="eager",
        ),
        pytest.param(
            ["wide --precision bf16 --no-graphs --document-attention", "wide --precision bf16 --dp-mode fsdp"],
            id="compiled",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_no_layout_makes_the_host_wait(tmp_path, cases):
    commands = [[*layouts.command(tmp_path, case, tmp_path / str(n), "cuda"), *QUIET] for n, case in enumerate(cases)]
    for by_case in on_gpus(_waits_of_commands, 2, commands, env=NO_PTXAS, timeout=900):
        assert not {case: waits[0] for case, waits in zip(cases, by_case, strict=True) if waits}


def _waits_of_families(rt, folder, names, precision="bf16"):
    """Eager and without a graph, which would both leave some of the model's Python out."""
    np.random.default_rng(0).integers(0, 64, 400).astype("uint16").tofile(folder / "tokens.bin")
    flags = f"--data {folder}/tokens.bin --token-dtype uint16 --val-fraction 0 --seq-len {families.SEQ_LEN} "
    flags += f"--batch-size 2 --micro-batch-size 2 --precision {precision} --no-compile --no-graphs"
    found = {}
    for name in names:
        try:
            (config := families.small_config(name)).save_pretrained(folder / name)
        except Exception:  # transformers cannot build it from its default config.
            continue
        argv = [*flags.split(), *QUIET, "--model", str(folder / name), "--out", str(folder / f"run-{name}")]
        try:
            found[name] = _waits(rt, argv, needs_plan=True)
        except devkit.Refusal as refusal:
            print(f"{name} is refused: {refusal}")
        except (
            ValueError
        ) as error:  # as when a family needs more than tokens, and then transformers alone says the same
            with pytest.raises(ValueError, match=re.escape(str(error))):
                AutoModelForCausalLM.from_config(config).train()(torch.ones(2, families.SEQ_LEN, dtype=torch.long))
    return {name: waits for name, waits in found.items() if waits is not None}


def test_written_and_derived_plans_never_make_the_host_wait(tmp_path):
    names = ["llama", "gemma2", "gemma3_text", "phi3", "qwen3_moe", "gpt_oss", "phimoe", "glm4_moe_lite"]
    # DBRX gets no plan, and must still pass its start-up check.
    found = on_gpu(_waits_of_families, tmp_path, [*names, "dbrx"], env=NO_PTXAS, timeout=900)
    assert found == {name: [] for name in names}


@pytest.mark.parametrize(
    ("gpu", "precision"),
    [
        ("A100", "bf16"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("RTX4090", "fp16"), ("H100", "fp32"))),
    ],
)
def test_experts_never_make_the_host_wait_where_torch_has_no_grouped_kernel(tmp_path, gpu, precision):
    found = on_gpu(_waits_of_families, tmp_path, ["qwen3_moe"], precision, env={"NULL_GPU": gpu, **NO_PTXAS})
    assert found == {"qwen3_moe": []}


@pytest.mark.slow
def test_on_a_t4_only_the_experts_counts_make_the_host_wait(tmp_path):
    (waits,) = on_gpu(_waits_of_families, tmp_path, ["qwen3_moe"], "fp16", env={"NULL_GPU": "T4"}).values()
    assert waits and all("counts.tolist()" in wait for wait in waits)


@pytest.mark.slow
def test_no_family_with_a_plan_makes_the_host_wait(tmp_path):
    names, found = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), {}
    for start in range(0, len(names), 20):
        found |= on_gpu(_waits_of_families, tmp_path, names[start : start + 20], env=NO_PTXAS, timeout=1800)
    assert len(found) >= 120 and not {name: waits[0] for name, waits in found.items() if waits}
