"""FP8 really runs, within bounds of the plain loop, under each layout; and what cannot work is refused."""

import copy
import io
import pickle
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from backends.base import Placement
from backends.cpu import CpuBackend
from devkit.core.private import fp8_gathered_shard
from devkit.core.shards import local, plain, whole
from devkit.lm.amp.grad_buckets import GradientBuckets
from devkit.lm.amp.mixed_precision import MixedPrecision
from devkit.runtime.fp8 import convert_to_fp8, precompute_fp8_scales, precompute_fp8_scales_in_forward
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts

SCALINGS = ("tensorwise", "rowwise", "rowwise_with_gw_hp")

outcome = layouts.matrix(
    {
        2: [
            *(
                f"wide --fp8 {scaling} --precision {precision}"
                for scaling in SCALINGS
                for precision in ("fp32", "bf16")
            ),
            "gpt2 --fp8 tensorwise",
            "wide --fp8 tensorwise --dp-mode fsdp --deferred-init --precision bf16",
            "wide --fp8 rowwise --cp 2 --activation-checkpointing",
            "wide --fp8 tensorwise --pp 2 --precision fp16",
            *(f"wide --fp8 {scaling} --tp 2" for scaling in SCALINGS),
            "gpt2 --fp8 tensorwise --tp 2 --sequence-parallel",
        ],
    },
    slow={
        2: ["wide --fp8 tensorwise --compile", "wide --fp8 tensorwise --compile --no-packing"],
        4: ["wide --fp8 tensorwise --tp 2 --dp-mode fsdp --deferred-init --precision bf16"],
    },
)


def _gradient_error(outcome):
    expected = layouts.reference(outcome.family, outcome.packing)
    ours, theirs = (
        torch.cat([g[name].flatten() for name in outcome.last]) for g in (outcome.gradients[0], expected.gradients[0])
    )
    return float((ours - theirs).norm() / theirs.norm())


def test_fp8_rounds_but_follows_the_plain_loop_and_moves_every_weight(outcome):
    """Gathering the outcome has shown that replicas are equal, bit for bit."""
    expected = layouts.reference(outcome.family, outcome.packing)
    # bf16 alone stays below the lower bound. e5m2 keeps 2 bits of a gradient.
    assert 0.06 < _gradient_error(outcome) < 0.5
    for name in (name for name in outcome.last if name.endswith("c_proj.bias")):  # Under --tp each rank adds a share.
        ratio = outcome.gradients[0][name].norm() / expected.gradients[0][name].norm()
        assert 0.75 < ratio < 1.33, name
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(expected.losses, rel=0.02)
    assert outcome.metrics[-1]["val_loss"] == pytest.approx(expected.val_loss, rel=0.02)
    assert outcome.last.keys() == layouts.first_weights(outcome.family).keys()
    assert all(not torch.equal(weight, outcome.first[name]) for name, weight in outcome.last.items())
    report = outcome.run_json["fp8"]
    assert (report["level"], report["converted"]) == ("emulated", 18 if outcome.family == "gpt2" else 21)
    assert report["not_converted"] == {"the output head": ["lm_head"]}


class _Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, width) for width in (64, 32, 32))
        self.layers[1].weight.data.mul_(3)

    def forward(self, inputs):
        return [layer(inputs) for layer in self.layers]


def _uneven_tokens():
    """Inputs and gradients for `_Heads`, whose sizes differ between tokens and between layers. One token is padding."""
    sizes = torch.logspace(-1, 1, 48).unsqueeze(1)
    gradients = [torch.randn(2, 48, width) * size / sizes for width, size in ((64, 1e-6), (32, 1e-4), (32, 1e-3))]
    for gradient in gradients:
        gradient[0, 0] = 0
    return torch.randn(2, 48, 64) * sizes, gradients


@pytest.mark.parametrize("scaling", SCALINGS)
def test_joined_layers_round_no_worse_than_torchaos_and_follow_changed_weights(scaling):
    torch.manual_seed(0)
    backend, exact = CpuBackend(), _Heads().layers
    backend.device = torch.device("cpu")
    convert_to_fp8(SimpleNamespace(backend=backend), ours := copy.deepcopy(exact), scaling, shards=1, head=None)
    torchaos = pickle.loads(pickle.dumps(ours))
    precision = MixedPrecision(backend, ours, [list(ours)], torch.float32, chunked_head=None, is_sharded=False)
    units = [*precision.joined_weights(), *([layer.bias] for layer in ours)]
    precision.write_to(buckets := GradientBuckets(backend, units, None, written_directly=True))
    buckets.begin()
    precision.switch.is_on = True
    inputs, gradients = _uneven_tokens()

    def results(layers):
        for change in (1, -3):  # The weights' gradients add up over the two passes.
            for layer in layers:
                layer.weight.data.mul_(change)
            precision.cast_weights()
            leaf = inputs.clone().requires_grad_()
            torch.autograd.backward(outputs := [layer(leaf) for layer in layers], gradients)
        return [*outputs, leaf.grad, *(weight.grad for weight in layers.parameters())]

    with mock.patch.object(type(torchaos[0]), "forward", side_effect=AssertionError("torchao's path was taken")):
        found = results(ours)
    torch.save(ours[0], stored := io.BytesIO())  # pickle itself cannot hold a tensor in FP8.
    assert type(torch.load(io.BytesIO(stored.getvalue()), weights_only=False)) is type(ours[0])
    for own, theirs, right in zip(found, results(torchaos), results(exact), strict=True):
        assert (own - right).norm() <= 1.2 * (theirs - right).norm() + 1e-6 * right.norm()


def test_fp8_can_be_switched_on_and_off_at_a_resume(tmp_path):
    out = tmp_path / "run"
    for steps, scaling in ((2, "off"), (4, "rowwise"), (6, "off")):
        output = kit.train(out, "--steps", steps, "--fp8", scaling).output
        assert ("fp8: converted" in output) == (scaling != "off")
    assert [line["step"] for line in kit.numbers(out)] == [1, 2, 3, 4, 5, 6]
    assert kit.tensors(kit.checkpoint(out, 2)).keys() == kit.tensors(kit.checkpoint(out, 4)).keys()


def test_layers_that_cuda_would_refuse_are_named_and_left(tmp_path):
    result = kit.train(
        tmp_path / "run", "--fp8", "tensorwise", "--steps", 1, "--model-set", "intermediate_size=24", "head_dim=16"
    )
    assert "converted 8 layers" in result.stdout and "mlp.gate_proj" in result.stdout and "24 x 16" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--model-set", "hidden_size=24", "head_dim=16"), "would convert no layer"),
        (("--seq-len", 7), "multiple of 16 tokens"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, flags, said):
    assert said in kit.refused(tmp_path / "run", "--fp8", "tensorwise", *flags)


def test_against_trains_both_ways_and_compares(tmp_path):
    kit.train(tmp_path / "run", "--fp8", "rowwise", "--lr", 0.002)  # The baseline must follow this, not the next flags.
    argv = ["fp8", *kit.command(tmp_path / "run", "--no-compile", "--against", "fp32")[1:]]
    result = harness.run_cli(argv)
    assert result.returncode == 0, result.output
    fp8, baseline = (kit.numbers(tmp_path / name) for name in ("run", "run/against-fp32"))
    assert [line["batch_checksum"] for line in fp8] == [line["batch_checksum"] for line in baseline]
    assert [line["lr"] for line in fp8] == [line["lr"] for line in baseline] and "fp8 rowwise" in result.stdout
    gap = fp8[-1]["val_loss"] - baseline[-1]["val_loss"]
    assert gap != 0 and f"loss gap {gap:+.4f}" in result.stdout
    assert "speed ratio" in result.stdout and "peak memory" in result.stdout


@pytest.mark.slow
def test_torchao_is_imported_only_for_fp8_and_then_quietly(tmp_path):
    script = "import sys; from devkit.commands import main; main(sys.argv[1:]); print('torchao' in sys.modules)"
    for scaling in ("off", "tensorwise"):
        argv = kit.command(tmp_path / scaling, "--steps", 1, "--fp8", scaling)
        result = harness.run_command([sys.executable, "-c", script, *argv])
        assert (result.stdout.split()[-1], result.stderr) == (str(scaling != "off"), "")


def _gather_in_fp8(rank):
    CpuBackend.carries_fp8 = lambda *args: True


# In bf16 FSDP would round the norms and the embedding too.
@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
def test_gathering_weights_in_fp8_gives_the_losses_of_replicas(tmp_path, precision):
    cases = [
        f"wide --fp8 tensorwise --precision {precision} --dp-mode {mode}" for mode in ("ddp", "fsdp --deferred-init")
    ]
    replicated, gathered = layouts.train_cases(tmp_path, 2, cases, before=_gather_in_fp8).values()
    assert gathered.run_json["fp8"]["all_gather"]
    assert gathered.run_json["model"]["speed"]["mixed_precision"] == (precision == "fp16")
    assert gathered.metrics[0]["loss"] == pytest.approx(replicated.metrics[0]["loss"], abs=1e-5)
    assert gathered.metrics[-1]["val_loss"] == pytest.approx(replicated.metrics[-1]["val_loss"], abs=1e-2)
    assert _gradient_error(gathered) == pytest.approx(_gradient_error(replicated), rel=0.1)


def _shards_cast_once(rt):
    """The tuned path's errors against torchao's, whose second pass would find any copy that was left behind."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    exact, inputs, gradients = _Heads(), *_uneven_tokens()
    convert_to_fp8(rt.job, ours := copy.deepcopy(exact), "tensorwise", shards=2, head=None)
    fully_shard(ours, mesh=rt.backend.create_mesh((2,), ("shard",)), reshard_after_forward=True)
    precision = MixedPrecision(rt.backend, ours, [list(ours.layers)], torch.float32, chunked_head=None, is_sharded=True)

    def results(model):
        model.zero_grad()
        torch.autograd.backward(outputs := model(leaf := inputs.clone().requires_grad_()), gradients)
        return [*outputs, leaf.grad, *(whole(weight.grad) for weight in model.parameters())]

    ratios = []
    for change in (1, -3):
        for weight in (*ours.parameters(), *exact.parameters()):
            local(plain(weight)).data.mul_(change)
        precompute_fp8_scales(ours)
        right, torchaos = results(exact), results(ours)
        precision.switch.is_on = True
        unprepared = results(ours)  # Each weight has a scale of its own.
        precision.cast_weights()
        with mock.patch.object(type(fp8_gathered_shard(ours.layers[0].weight)), "fsdp_pre_all_gather", None):
            found = results(ours)
        precision.switch.is_on = False
        precision.end_step()
        errors = [
            torch.stack([(value - true).norm() / true.norm() for value, true in zip(each, right, strict=True)])
            for each in (torchaos, unprepared, found)
        ]
        assert errors[0].max() < 0.1
        ratios += [float((each / (errors[0] + 1e-6)).max()) for each in errors[1:]]
    return ratios


def test_shards_cast_once_round_no_worse_than_torchaos_and_are_dropped_after_the_step():
    assert max(harness.run_ranks(_shards_cast_once, 2, before=_gather_in_fp8)[0]) < 1.2


def _scales_in_one_collective(rt):
    from torch.distributed.fsdp import fully_shard
    from torchao.float8 import float8_utils

    mesh, models = rt.backend.create_mesh((1, 2), ("replicate", "shard")), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(model := nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))))
        assert convert_to_fp8(rt.job, model, "tensorwise", shards=2, head=None)["all_gather"]
        for module in (*model[:2], model):
            fully_shard(module, mesh=mesh)
    precompute_fp8_scales_in_forward(models[0])
    inputs = torch.randn(16, 16)
    for change in (1, 10 + 20 * rt.rank):  # as a restore writes: behind the back of autograd and of any optimizer
        results, collectives = [], []
        for model in models:
            model.zero_grad()
            for layer in model:
                local(plain(layer.weight)).data.mul_(change)
            with (
                mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as ours,
                mock.patch.object(float8_utils, "all_reduce", wraps=float8_utils.all_reduce) as torchaos,
            ):
                (output := model(inputs)).sum().backward()
            maxima = [call for call in ours.call_args_list if dist.ReduceOp.MAX in call.args[1:2]]
            collectives.append(len(maxima) + torchaos.call_count)
            results.append([output, *(local(weight.grad) for weight in model.parameters())])
        torch.testing.assert_close(*results, rtol=0, atol=0)
    return collectives


def test_scales_found_in_one_collective_are_those_of_each_gather_even_after_a_restore():
    assert harness.run_ranks(_scales_in_one_collective, 2, before=_gather_in_fp8) == [[1, 5]] * 2


def test_layers_too_narrow_to_gain_are_named(capsys):
    def too_narrow(scaling, **shapes):
        layers = nn.ModuleDict({name: nn.Linear(*shape, device="meta") for name, shape in shapes.items()})
        job = SimpleNamespace(backend=CpuBackend(), placement=Placement())
        return convert_to_fp8(job, layers, scaling, shards=1, head=None)["too_narrow"], capsys.readouterr().out

    names, said = too_narrow("tensorwise", query=(2048, 2048), key=(2048, 512), up=(2048, 8192))
    assert names == ["key"] and "key: too narrow to gain speed (at most 512 x 2048 on a rank)" in said
    names, said = too_narrow("rowwise", query=(2048, 2048), key=(2048, 512))
    assert names == ["query", "key"] and "--fp8 off is likely to be faster" in said
    names, said = too_narrow("rowwise", up=(4096, 14336))
    assert names == [] and "narrow" not in said
