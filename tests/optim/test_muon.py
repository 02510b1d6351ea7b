"""--optimizer muon, against a plain implementation in fp32."""

import math

import pytest
import torch

import devkit
from devkit.core.messages import collected
from devkit.core.shards import local_region, whole, with_sharding_of
from devkit.data.sampling.sampler import step_indices
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.spec import ModelSpec
from devkit.optim import orthogonalise
from devkit.optim.muon import Muon
from tests.support import checkpoint_kit as kit
from tests.support import families, harness, layouts, plain
from tests.support.layouts import BATCH, CLIP_NORM, STEPS
from tests.support.simulated.plug_in import needs_device, simulated_backends  # noqa: F401

LR, TOLERANCE = 1e-3, 1e-4
MUON = f"--optimizer muon --lr {LR}"


def _small_rounds(rank):
    orthogonalise._ROUND_VALUES = 3000  # so that the exchange takes several


outcome = layouts.matrix(
    {
        1: [f"llama {MUON}"],
        4: [
            f"llama {MUON}",
            f"mixtral {MUON} --dp-mode fsdp --model-set router_aux_loss_coef=0",
            f"qwen3 {MUON} --tp 2 --dp-mode fsdp --deferred-init",
            f"qwen2 {MUON} --tp 2 --pp 2",
            f"llama {MUON} --cp 2 --dp-mode hsdp --dp-shard 1",
        ],
    },
    before=_small_rounds,
)


def plain_newton_schulz(matrix):
    if matrix.dim() == 3:
        return torch.stack([plain_newton_schulz(expert) for expert in matrix])
    if matrix.size(0) > matrix.size(1):
        return plain_newton_schulz(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.7750 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


def train_plainly(family):
    rows = layouts._rows(layouts.TRAINING, packing=True)
    model = plain.load(layouts.config_of(family), layouts.first_weights(family))
    weights = dict(model.named_parameters())
    momenta = {name: torch.zeros_like(w) for name, w in weights.items() if ".layers." in name and w.dim() >= 2}
    groups = [{"params": [w], "weight_decay": 0.1 * (w.dim() >= 2)} for n, w in weights.items() if n not in momenta]
    adamw, losses, gradients = torch.optim.AdamW(groups, betas=(0.9, 0.95)), [], []
    for step in range(1, STEPS + 1):
        lr = LR * (0.1 + 0.45 * (1 + math.cos(math.pi * step / STEPS)))
        (loss := plain.mean_loss(model, [rows[index] for index in step_indices(0, len(rows), BATCH, step)])).backward()
        losses.append(loss.item())
        gradients.append({name: weight.grad.clone() for name, weight in weights.items()})
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        for name, momentum in momenta.items():
            weight = weights[name]
            update = plain_newton_schulz(weight.grad + 0.95 * momentum.mul_(0.95).add_(weight.grad))
            weight.data.mul_(1 - 0.1 * lr).sub_(lr * 0.2 * math.sqrt(max(weight.shape[-2:])) * update)
        for group in adamw.param_groups:
            group["lr"] = lr
        adamw.step()
        model.zero_grad()
    return losses, gradients, {name: weight.detach() for name, weight in weights.items()}, list(momenta)


def assert_matches_plain_muon(outcome):
    losses, gradients, weights, matrices = train_plainly(outcome.family)
    assert [line["loss"] for line in outcome.metrics] == pytest.approx(losses, abs=TOLERANCE)
    torch.testing.assert_close(outcome.gradients, gradients, rtol=0, atol=TOLERANCE)
    torch.testing.assert_close(outcome.last, weights, rtol=0, atol=TOLERANCE)
    for name in matrices:  # The weights move by little more than that tolerance, so hold the movement itself too.
        assert (outcome.last[name] - weights[name]).norm() < 1e-3 * (weights[name] - outcome.first[name]).norm(), name


def test_every_layout_matches_plain_muon(outcome):
    assert_matches_plain_muon(outcome)


@needs_device
@pytest.mark.usefixtures("simulated_backends")
@pytest.mark.slow
def test_a_device_with_a_strict_collective_matches_plain_muon(tmp_path):
    cases = [f"llama {MUON}", f"qwen3 {MUON} --dp-mode fsdp"]
    for each in layouts.train_cases(tmp_path, 2, cases, "sim", before=_small_rounds).values():
        assert_matches_plain_muon(each)


def test_fp8_weights_move_as_plain_muon_moves_them(tmp_path):
    """Under FSDP they are wrapped, to be gathered in FP8. fp16 adds a loss scale."""
    cases = [f"wide {MUON} --fp8 tensorwise --dp-mode fsdp", f"wide {MUON} --fp8 tensorwise --precision fp16"]
    losses, _, weights, matrices = train_plainly("wide")
    for each in layouts.train_cases(tmp_path, 2, cases).values():
        assert [line["loss"] for line in each.metrics] == pytest.approx(losses, rel=0.02)
        for name in matrices:
            ours, theirs = ((last[name] - each.first[name]).flatten() for last in (each.last, weights))
            assert torch.cosine_similarity(ours, theirs, 0) > 0.7, name
            assert ours.norm() / theirs.norm() == pytest.approx(1, abs=0.2), name


def test_muon_state_moves_between_layouts(tmp_path):
    moved, one = tmp_path / "moved", tmp_path / "one"
    flags = (*MUON.split(), "--schedule", "constant", "--warmup-steps", 0)
    kit.train(one, *flags, "--steps", 6)
    for stage, layout in enumerate(("--spawn 2 --tp 2", "--spawn 3 --dp-mode fsdp", ""), 1):
        kit.train(moved, *flags, *layout.split(), "--steps", 2 * stage)
    ours, theirs = (kit.tensors(kit.checkpoint(out, 6)) for out in (moved, one))
    assert any(name.endswith("momentum_buffer") for name in ours)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def _optimizer(device):
    weights = [torch.nn.Parameter(torch.ones(shape, device=device)) for shape in ((4, 6), (3,))]
    groups = [{"params": weights[:1], "muon": True, "weight_decay": 0.1}, {"params": weights[1:]}]
    return Muon(groups, lr=0.1, betas=(0.9, 0.95), eps=1e-8, fused=True, team=None, dtype=torch.float32), weights


def test_a_skipped_step_changes_nothing():
    optimizer, weights = _optimizer("cpu")
    snapshots = []
    for value, skip in ((0.5, 0.0), (math.nan, 1.0), (math.inf, 1.0), (3.0, 1.0)):
        for weight in weights:
            weight.grad = torch.full_like(weight, value)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(2 * value), torch.tensor(skip)
        optimizer.step()
        snapshots.append([each.clone() for weight in weights for each in (weight, *optimizer.state[weight].values())])
    assert all(weight.max() < 1 for weight in weights)
    torch.testing.assert_close(snapshots[1:], snapshots[:1] * 3, rtol=0, atol=0)


def test_a_step_never_reads_a_value_on_the_host():
    optimizer, (matrix, _) = _optimizer("meta")  # Its tensors have none to read.
    matrix.grad = torch.ones_like(matrix)
    one = torch.ones((), device="meta")
    optimizer._muon_step(optimizer.param_groups[0], optimizer._teams[0], one, one)
    assert optimizer.state[matrix]["momentum_buffer"].shape == matrix.shape


def _muon(model, **layout):
    settings = devkit.Settings(optimizer="muon", lr=LR, min_lr=LR, warmup_steps=0, steps=1, weight_decay=0, **layout)
    return devkit.build_optimizer(model, settings)


def _experts_updates(rt, cases):
    """For each family, how far its experts' first update is from the plain one of each expert alone."""
    gaps = {}
    for family, ends in cases.items():
        config = families.small_config(family)
        settings = devkit.Settings(seq_len=layouts.SEQ_LEN, batch_size=4, micro_batch_size=2, dp_mode="fsdp")
        model = devkit.prepare_model(rt, ModelSpec(config, None, None, False, config.vocab_size, None), settings)
        optimizer, count = _muon(model, dp_mode="fsdp"), experts_per_layer(config)
        for name, weight in model.tensors().items():
            values = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name)))
            weight.grad = with_sharding_of(weight, values[local_region(weight)].clone())
        experts = [weight for name, weight in model.tensors().items() if name.endswith(ends)]
        before = [(whole(weight).clone(), whole(weight.grad).view(count, -1, weight.size(-1))) for weight in experts]
        optimizer.step()
        for weight, (start, gradient) in zip(experts, before, strict=True):
            update = LR * 0.2 * math.sqrt(max(gradient.shape[1:])) * plain_newton_schulz(gradient).view_as(start)
            gaps.setdefault(family, []).append(((start - whole(weight) - update).norm() / update.norm()).item())
    return gaps


def test_muon_orthogonalises_each_expert_however_its_family_stores_them():
    cases = {"jetmoe": ("input_linear.weight", "output_linear.weight"), "dbrx": ("w1", "v1", "w2")}
    gaps = harness.run_ranks(_experts_updates, 2, cases, precision="fp32")[0]
    assert gaps.keys() == cases.keys() and max(map(max, gaps.values())) < 1e-3


def test_a_matrix_that_adamw_has_trained_goes_on_with_its_mean_gradient():
    optimizer, (matrix, _) = _optimizer("cpu")
    stored = optimizer.state_dict()
    stored["state"][0] = {"step": torch.ones(()), "exp_avg": torch.ones(4, 6), "exp_avg_sq": torch.ones(4, 6)}
    with collected() as said:
        optimizer.load_state_dict(stored)
    torch.testing.assert_close(optimizer.state[matrix], {"momentum_buffer": torch.full((4, 6), 20.0)})
    assert "From here on Muon does" in said[0]


def _with_a_faulty_all_to_all(rt):
    model, exchange = layouts.prepared(rt, "llama"), torch.distributed.all_to_all_single

    def corrupting(received, *args):
        exchange(received, *args)
        received[-1:] += rt.rank

    torch.distributed.all_to_all_single = corrupting
    with pytest.raises(devkit.Refusal, match="returns other values than were sent"):
        _muon(model)


def test_an_all_to_all_that_corrupts_one_value_on_one_rank_is_refused_on_all():
    harness.run_ranks(_with_a_faulty_all_to_all, 2)
