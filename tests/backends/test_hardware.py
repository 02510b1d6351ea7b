"""The real thing, on a machine that has a GPU. Elsewhere each test is skipped with the backend's reason.

The quick tests of single kernels come first, because `make bench-gpu` may not have the time for all.
"""

import json
import os

import pytest
import torch
import torch.nn.functional as F

from backends.registry import load_backend
from devkit.data.sampling.sampler import step_indices
from devkit.lm.loss.chunked import HeadLoss, summed_loss
from devkit.lm.moe.grouped_mm import Stack, grouped_linear, kernel_problem
from tests.lm.test_documents import each_alone
from tests.support import checkpoint_kit as kit
from tests.support import harness, layouts, plain

pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "xpu")]
)


def ranks(name):
    return min(load_backend(name).device_count(), 2)


def _fused_loss_gaps(rt):
    """With GPT-2's odd vocabulary, a bias and a cap, against autograd in fp32."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape).bfloat16().float().to(rt.device) / 4 for shape in ((2, 300, 64), (50257, 64), 50257)]
    hidden, weight, bias = (tensor.requires_grad_() for tensor in tensors)
    targets = torch.randint(50257, (2, 300)).index_fill(1, torch.arange(9), -100).to(rt.device)
    expected = summed_loss(torch.tanh(F.linear(hidden, weight, bias) / 30) * 30, targets, z_loss=1e-3)
    head = HeadLoss(backend=rt.backend, dtype=torch.bfloat16, cap=30.0, z_loss=1e-3, fused=True)
    total = torch.ones_like(weight)
    loss = head(hidden, weight.detach().bfloat16(), bias, targets, torch.ones((), device=rt.device), total)
    assert head.is_fused
    found = [loss, *torch.autograd.grad(loss, (hidden, bias)), total - 1]
    wanted = [expected, *torch.autograd.grad(expected, (hidden, bias, weight))]
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(found, wanted, strict=True)]


def test_the_fused_loss_matches_autograd(name):
    ((loss_gap, *gradient_gaps),) = harness.run_ranks(_fused_loss_gaps, 1, backend=name)
    assert loss_gap < 1e-4 and max(gradient_gaps) < 1e-2


def grouped_gaps(rt, dtypes, counts=(0, 130, 1, 0, 19), outputs=133, inputs=144):
    """By format, the largest error in the experts' products or gradients. Default sizes end in a second tile."""
    torch.manual_seed(0)
    shapes = (sum(counts), inputs), (len(counts), outputs, inputs), (sum(counts), outputs)
    counts, gaps = torch.tensor(counts), {}
    for dtype in filter(rt.backend.multiplies_groups, dtypes):
        assert kernel_problem(rt.backend, dtype, [Stack(len(counts), outputs, inputs)]) is None
        *leaves, grad = (torch.randn(shape).to(dtype).float() for shape in shapes)
        rows, weight = (leaf.requires_grad_() for leaf in leaves)
        expected = torch.cat([own @ matrix.T for own, matrix in zip(rows.split(counts.tolist()), weight, strict=True)])
        found = grouped_linear(rows.to(rt.device, dtype), weight.to(rt.device), None, counts.to(rt.device), True)
        ours, theirs = ([each, *torch.autograd.grad(each, leaves, grad)] for each in (found.float().cpu(), expected))
        gaps[dtype] = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(ours, theirs, strict=True))
        assert all(each.isfinite().all() for each in ours)
    return gaps


GROUPED_TOLERANCES = {torch.bfloat16: 2**-8, torch.float16: 2**-10, torch.float32: 1e-5}


def test_the_experts_grouped_kernel_matches_autograd(name):
    (gaps,) = harness.run_ranks(grouped_gaps, 1, list(GROUPED_TOLERANCES), backend=name)
    if not gaps:
        pytest.skip("this device's experts multiply one by one")
    assert all(gap < GROUPED_TOLERANCES[dtype] for dtype, gap in gaps.items()), gaps


def _attention_gaps(rt):
    """Windows and documents, in the result and the gradients, against SDPA with a mask in fp32 on the CPU."""
    if (kernel := rt.backend.attention_kernel(torch.bfloat16, 64)) is None:
        return None
    torch.manual_seed(0)
    parts = [torch.randn(2, heads, 512, 64).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
    at, gaps = torch.arange(512), []
    for window, documents in ((100, None), (None, torch.stack([at % 300, at % 77]))):
        reach = window - 1 if documents is None else documents[:, None, :, None]
        mask = (at[:, None] >= at) & (at[:, None] - at <= reach)
        expected = F.scaled_dot_product_attention(*parts, mask, enable_gqa=True)
        moved = [part.to(rt.device, torch.bfloat16) for part in parts]
        documents = None if documents is None else documents.to(rt.device, torch.int32)
        found = kernel(*moved, window=window, dropout=0.0, scale=None, documents=documents).float().cpu()
        ours, theirs = ([each, *torch.autograd.grad(each.square().sum(), parts)] for each in (found, expected))
        gaps += [((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True)]
    return gaps


def test_the_attention_kernel_keeps_to_windows_and_documents(name):
    (gaps,) = harness.run_ranks(_attention_gaps, 1, backend=name)
    if gaps is None:
        pytest.skip("this device has no attention kernel besides SDPA")
    assert max(gaps) < 2e-2


def test_packed_documents_in_compiled_blocks_follow_each_document_alone(name, tmp_path):
    """What `devkit finetune` does by default: on a GPU that has it, FlexAttention inside each compiled block."""
    (outcome,) = layouts.train_cases(tmp_path, 1, ["wide --document-attention --precision bf16"], name).values()
    assert outcome.run_json["model"]["speed"]["compile"] and not outcome.run_json["model"]["speed"]["graph_breaks"]
    rows = layouts._rows(layouts.TRAINING, packing=True)
    documents = list(each_alone(rows[index] for index in step_indices(0, len(rows), layouts.BATCH, 1)))
    model = plain.load(layouts.config_of("wide"), layouts.first_weights("wide"))
    (loss := plain.mean_loss(model, documents)).backward()
    assert outcome.metrics[0]["loss"] == pytest.approx(loss.item(), rel=5e-3)
    for key, weight in model.named_parameters():
        assert (outcome.gradients[0][key] - weight.grad).norm() < 0.08 * weight.grad.norm(), key


def _replays_with_dropout(rt):
    backend = rt.backend
    if backend.graph_obstacle():
        return None
    kernel = backend.attention_kernel(torch.bfloat16, 64)
    inputs = torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, device=rt.device)

    def work():
        dropped = F.dropout(inputs, 0.5)
        return kernel(dropped, dropped, dropped, window=32, dropout=0.5, scale=None) if kernel else dropped

    replay, results = backend.capture(work), []
    for seed in (1, 2):
        for run in (replay, work):
            backend.seed(seed)
            results.append(run().to("cpu", copy=True))
    return results


def test_a_replays_dropout_follows_the_seed(name):
    (results,) = harness.run_ranks(_replays_with_dropout, 1, backend=name)
    if results is None:
        pytest.skip(f"the {name} backend records no graphs")
    assert torch.equal(*results[:2]) and torch.equal(*results[2:]) and not torch.equal(results[0], results[2])


def _goes_on_after_a_failed_recording(rt):
    if not rt.backend.graph_obstacle():
        with pytest.raises(RuntimeError):
            rt.backend.capture(lambda: torch.rand((), device=rt.device).item())
    rt.backend.seed(1)
    return torch.rand((), device=rt.device).item()


def test_work_that_cannot_be_recorded_leaves_the_device_usable(name):
    (drawn,) = harness.run_ranks(_goes_on_after_a_failed_recording, 1, backend=name)
    assert 0 < drawn < 1


def test_the_doctor_finds_nothing(name):
    result = harness.run_cli(["doctor", "--backend", name, "--spawn", ranks(name), "--json"])
    assert result.returncode == 0 and len(json.loads(result.stdout)["checks"]) > 15, result.output


def test_each_layout_matches_the_plain_loop_on_the_cpu(name, tmp_path):
    cases = ["llama", "gpt2 --deferred-init --no-packing", "gemma2", "mistral --compile --activation-checkpointing"]
    if ranks(name) == 2:
        cases += ["llama --dp-mode fsdp", "qwen3 --tp 2", "mistral --cp 2", "llama --pp 2"]
    for outcome in layouts.train_cases(tmp_path, ranks(name), cases, name).values():
        layouts.assert_matches_plain(outcome)


def test_a_resume_in_the_native_precision_is_bit_identical(name, tmp_path):
    flags = ("--backend", name, "--spawn", ranks(name), "--precision", "auto", "--deterministic", *kit.DROPOUT)
    kit.train(tmp_path / "whole", *flags)
    kit.train(tmp_path / "parts", *flags, before=kit.stop_at(3))
    kit.train(tmp_path / "parts", *flags)
    kit.assert_identical(tmp_path / "parts", tmp_path / "whole")


def test_compiled_fp8_follows_bf16(name, tmp_path):
    flags = ["--model-set", "hidden_size=64", "intermediate_size=128", "num_hidden_layers=1", "--seq-len", 32]
    flags += ["--batch-size", 4, "--steps", 20, "--eval-batches", 2, "--against", "bf16", "--out", tmp_path / "run"]
    result = harness.run_cli(["fp8", "--backend", name, *flags])
    if result.returncode == 2 and "cannot run here" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.output
    fp8, bf16 = (kit.numbers(tmp_path / folder)[-1]["val_loss"] for folder in ("run", "run/against-bf16"))
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.03)


def test_ranks_that_share_a_device_match_the_plain_loop(name, tmp_path):
    backend = load_backend(name)
    if obstacle := backend.sharing_obstacle(backend.choose_collective("auto")):
        pytest.skip(obstacle)
    cases = ["llama", "llama --dp-mode fsdp", "qwen3 --tp 2", "three-heads --cp 2", "llama --pp 2"]
    cases = [f"{case} --no-compile" for case in cases]  # Compiling all five takes minutes, and the doctor compiles.
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    for outcome in layouts.train_cases(tmp_path, 2, cases, name, share_device=True, env=one_gpu).values():
        layouts.assert_matches_plain(outcome)
