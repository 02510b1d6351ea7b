"""Trains small LoRA cases through the real Run, and holds each to plain peft on transformers' own model."""

import contextlib
import functools
import io
import json
import shlex
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import devkit
from devkit.core.shards import local, local_region
from devkit.data.sampling.sampler import step_indices
from devkit.lm.lora.adapters import is_adapter
from devkit.loop.report.metrics import read_metrics
from devkit.models.weights import token_rows
from devkit.models.weights.adapters import import_peft, vocabulary_layers
from tests.support import harness, layouts, plain

RANK, ALPHA = 3, 5  # No axis divides the rank.
LORA = ("--pretrained", "--lora-rank", str(RANK), "--lora-alpha", str(ALPHA))
WITH_ROWS, UNLEARNED = "+rows", [32, 97, 101, 200, 256]  # A case with this word takes these tokens for unlearned.
_ATTENTION_ONLY = dict.fromkeys(
    ("mixtral", "unrouted-mixtral", "qwen3_moe", "gpt_oss"), ("q_proj", "k_proj", "v_proj", "o_proj")
)
_STACKS = ("experts.gate_up_proj", "experts.down_proj")


def planted(name, shape):
    """With peft's zeros in lora_B, lora_A would have no gradient to compare."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))) / 8


def as_ours(model, tensors):
    """Views of a peft model's weights or their gradients, under devkit's names, and with an entry for each expert."""
    ours = {}
    for name, tensor in tensors.items():
        path, found, factor = name.partition(".lora_")
        if found and (stack := getattr(wrapper := model.get_submodule(path), "parameter_name", None)):
            name, count = f"{path.replace('.base_layer', '')}.{stack}_lora.lora_{factor}", wrapper.num_experts
            is_down = factor.startswith("A")
            tensor = (
                tensor.view(count, -1, tensor.size(1)) if is_down else tensor.view(len(tensor), -1, count).movedim(2, 0)
            )
        name = name.replace("token_adapter.trainable_tokens_delta.default", "token_rows.0")
        ours[name.removeprefix("base_model.model.").replace(".default.", ".")] = tensor
    return ours


def in_4_bits(folder):
    """The saved model on bitsandbytes' own layers. It has none for experts, which only go through its rounding."""
    import bitsandbytes

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    eager = {"attn_implementation": "eager", "experts_implementation": "eager", "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32, **eager)
    layers = [layer for layer in model.modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)]
    assert layers
    for layer in layers:
        layer.support_avx512bf16_for_cpu = False  # Its kernel for inference rounds to bf16.
    for stack in (weight for weight in model.parameters() if weight.dim() == 3):
        packed = bitsandbytes.functional.quantize_4bit(stack.data.flatten(), blocksize=64, quant_type="nf4")
        stack.data = bitsandbytes.functional.dequantize_4bit(*packed).view_as(stack)
    return model.train()


def base_model(family, is_quantised=False):
    model = plain.load(layouts.config_of(family), layouts.first_weights(family))
    if not is_quantised:
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return in_4_bits(folder)


@functools.cache
def reference(family, targets=(), has_rows=False, is_quantised=False):
    peft, names = import_peft(), [name for word in targets for name in word.split(",")]
    stacks = [stack for stack in _STACKS if {stack, "experts"} & set(names)]
    modules = [name for name in names if not name.startswith("experts")]
    if modules == ["all-linear"] or not names:
        modules = _ATTENTION_ONLY.get(family, "all-linear")
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=modules, target_parameters=stacks or None)
    config.fan_in_fan_out = family == "gpt2" and not is_quantised
    base = base_model(family, is_quantised)
    if has_rows:
        config.trainable_token_indices = dict.fromkeys(vocabulary_layers(base), UNLEARNED)
    model = peft.get_peft_model(base, config)
    trained = {name: weight.data for name, weight in model.named_parameters() if weight.requires_grad}
    for name, weight in as_ours(model, trained).items():
        weight.copy_(planted(name, weight.shape) + (weight if "token" in name else 0))
    rows, steps = layouts._rows(layouts.TRAINING, True), range(1, layouts.STEPS + 1)
    batches = [[rows[index] for index in step_indices(0, len(rows), layouts.BATCH, step)] for step in steps]
    validation = layouts._rows(layouts.VALIDATION, True)
    options = {"lr": layouts.LR, "clip_norm": layouts.CLIP_NORM, "balances": family in layouts.MOE_FAMILIES}
    history = plain.train(model, batches, validation, **options)
    history.gradients = [as_ours(model, step) for step in history.gradients]
    return history


@dataclass
class Outcome:
    family: str
    out: Path
    first: dict  # as the run made them, before other values were planted
    gradients: list
    last: dict
    frozen: dict  # the dtype of each of rank 0's other weights

    @property
    def expected(self):
        targets = tuple(self.run_json["settings"]["lora_targets"])
        return reference(self.family, targets, self.has_rows, self.is_quantised)

    @property
    def is_quantised(self):
        return bool(self.run_json["settings"]["quantize"])

    @property
    def has_rows(self):
        return bool(self.run_json["model"]["lora"]["token_rows"])

    @property
    def metrics(self):
        return read_metrics(self.out)

    @property
    def run_json(self):
        return json.loads((self.out / "run.json").read_text())


def _parts(tensors, scale=1):
    return {
        name: (each.shape, local_region(each), local(each).detach().cpu() / scale) for name, each in tensors.items()
    }


def _train(rt, argv):
    settings = devkit.parse_settings(argv)
    rt = devkit.Runtime(rt.job, precision=settings.precision)
    torch.compiler.reset()
    with devkit.Run(rt, settings) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = devkit.build_optimizer(model, run.settings)
        weights = model.tensors()
        snapshots = [_parts(weights)]
        with torch.no_grad():
            for name, weight in weights.items():
                local(weight).copy_(planted(name, weight.shape)[local_region(weight)])
        for batch in run.batches(model, optimizer):
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)
            gradients = {name: weight.grad for name, weight in weights.items()}
            snapshots.append(_parts(gradients, rt.scaler.scale.item() if rt.scaler else 1))
            others = {name: weight for name, weight in model.module.named_parameters() if not is_adapter(name)}
            assert all(weight.grad is None and weight not in optimizer.state for weight in others.values())
            run.report(loss=loss, grad_norm=rt.step(optimizer, clip_norm=layouts.CLIP_NORM), lr=lr)
        speed = model.details["speed"]
        assert not speed["declined"] and not speed["graph_breaks"], speed
        return [*snapshots, _parts(weights)], {name: weight.dtype for name, weight in others.items()}


def _train_all(rt, commands):
    from devkit.run import run

    run.print_sample = lambda *args: None
    results = []
    for argv, unlearned in commands:
        token_rows._unlearned_tokens = lambda *args, ids=unlearned: set(ids)
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                results.append(_train(rt, argv))
            except Exception as error:
                error.add_note(f"in: devkit pretrain {shlex.join(argv)}")
                raise
    return results


def _merge(by_rank):
    """Ranks that hold the same values must hold them bit for bit, or they would drift apart."""
    merged, parts = {}, [(name, *part) for tensors in by_rank for name, part in tensors.items() if part[2].numel()]
    for name, shape, region, values in parts:
        merged.setdefault(name, torch.full(shape, torch.nan))[region] = values
    for name, _, region, values in parts:
        assert torch.equal(merged[name][region], values), name
    return merged


def train_cases(folder, ranks, cases, backend="cpu", **options):
    """A case is one of `layouts.FAMILIES`, and then flags. Returns the outcome of each, by the case."""
    outs = [folder / f"run-{ranks}-{number}" for number in range(len(cases))]
    commands = [
        ([*layouts.command(folder, case.replace(WITH_ROWS, ""), out, backend), *LORA], UNLEARNED * (WITH_ROWS in case))
        for case, out in zip(cases, outs, strict=True)
    ]
    by_rank = harness.run_ranks(_train_all, ranks, commands, backend=backend, threads=1, timeout=900, **options)
    outcomes = {}
    for case, out, results in zip(cases, outs, zip(*by_rank, strict=True), strict=True):
        first, *gradients, last = map(_merge, zip(*(snapshots for snapshots, _ in results), strict=True))
        outcomes[case] = Outcome(case.split()[0], out, first, gradients, last, results[0][1])
    return outcomes


def gradient_gap(gradients, expected):
    """The largest error in any gradient, against that gradient's own largest value."""
    assert gradients.keys() == expected.keys()
    return max(((gradients[name] - each).abs().max() / each.abs().max()).item() for name, each in expected.items())


def assert_matches_peft(outcome):
    expected, tolerance = outcome.expected, layouts.TOLERANCE
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(expected.losses, abs=tolerance)
    assert [line["grad_norm"] for line in outcome.metrics] == pytest.approx(expected.norms, rel=tolerance)
    assert outcome.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, abs=tolerance)
    torch.testing.assert_close(outcome.gradients, expected.gradients, rtol=0, atol=tolerance)
    assert gradient_gap(outcome.gradients[0], expected.gradients[0]) <= tolerance


@torch.no_grad()
def assert_exports_agree(out, base, trained=None):
    """Plain peft loads the adapter on `base`, and gives the logits of the merged model."""
    before = base.eval()(layouts.TOKENS).logits
    adapted = import_peft().PeftModel.from_pretrained(base, out / "adapter")
    if trained is not None:
        loaded = as_ours(adapted, {name: weight for name, weight in adapted.named_parameters() if "lora_" in name})
        torch.testing.assert_close(
            loaded, {name: each for name, each in trained.items() if "lora_" in name}, rtol=0, atol=0
        )
    logits = adapted(layouts.TOKENS).logits
    merged = AutoModelForCausalLM.from_pretrained(out / "model")
    torch.testing.assert_close(merged(layouts.TOKENS).logits, logits, rtol=0, atol=2e-5)
    assert (logits - before).abs().max() > 0.01
