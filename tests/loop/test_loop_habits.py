"""What people bring to a loop of their own: wrapped optimizers, moving averages, and layers that thaw."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import devkit
from tests.support import harness
from tests.support import loop_kit as kit


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class OneOwner(torch.optim.Optimizer):
    """As the distributed Muons do, each rank keeps the momentum of some weights, and sends out their new values."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for index, weight in enumerate(self.param_groups[0]["params"]):
            if (owner := index % dist.get_world_size()) == dist.get_rank():
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.sub_(momentum.mul_(0.9).add_(weight.grad), alpha=0.1)
            dist.broadcast(weight.data, owner)


def _train(rt, folder, steps, build=lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9), thaw=None):
    net = kit.new_net()
    frozen = {None: (), "first": net.first.parameters(), "all": net.parameters()}[thaw]
    for weight in frozen:
        weight.requires_grad_(False)
    model = rt.prepare(net)
    optimizer = build(list(model.parameters()))
    with devkit.Loop(rt, folder, state={"model": model, "optimizer": optimizer}, steps=steps) as loop:
        for inputs, targets in loop.batches(rt.loader(kit.samples(), batch_size=kit.SAMPLES)):
            net.requires_grad_(True)
            rt.backward(loss := F.mse_loss(model(inputs), targets))
            rt.step(optimizer, clip_norm=0.1)
            loop.report(loss=loss)
    return rt.full_state_dict(model)


def _follow_a_teacher(rt, dp_mode):
    student = kit.new_net()
    teacher = copy.deepcopy(student).requires_grad_(False)
    teacher.last.bias += 1 + rt.rank
    student, teacher = (rt.prepare(net, dp_mode=dp_mode, blocks=kit.Block) for net in (student, teacher))
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    pairs = list(zip(teacher.parameters(), student.parameters(), strict=True))
    for _ in range(3):
        for inputs, _ in rt.loader(kit.samples(), batch_size=kit.SAMPLES):
            rt.backward(F.mse_loss(student(inputs), teacher(inputs)))
            with torch.no_grad():
                student(inputs)
                rt.step(optimizer)
                for average, weight in pairs:
                    average.lerp_(weight, 0.5)
    return rt.full_state_dict(teacher)


def _begin_alone(rt, folder):
    _train(rt, folder / "from-one", 1, OneOwner)
    return _follow_a_teacher(rt, "ddp")


def _on_two_ranks(rt, folder):
    trained = {}
    _train(rt, folder / "moved", 2, OneOwner)
    for steps in (2, 3, 4):
        trained |= {name: _train(rt, folder / name, steps, OneOwner) for name in ("owners", "from-one")}
    trained |= {thaw: _train(rt, folder / thaw, 4, thaw=thaw) for thaw in ("first", "all")}
    trained["delegating"] = _train(
        rt, folder / "delegating", 4, lambda weights: Delegating(torch.optim.SGD(weights, 0.1, 0.9, fused=True))
    )
    return trained, {dp_mode: _follow_a_teacher(rt, dp_mode) for dp_mode in ("ddp", "fsdp")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    (teacher,) = harness.run_ranks(_begin_alone, 1, folder, precision="fp32", threads=1)
    return folder, teacher, harness.run_ranks(_on_two_ranks, 2, folder, precision="fp32", threads=1)


@pytest.mark.parametrize("case", ["owners", "from-one", "first", "all", "delegating"])
def test_wrapped_optimizers_and_unfrozen_layers_match_plain_pytorch(results, case):
    model, (inputs, targets) = kit.new_net(), kit.samples().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        F.mse_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    for trained, _ in results[2]:
        torch.testing.assert_close(trained[case], dict(model.state_dict()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dp_mode", ["ddp", "fsdp"])
def test_ema_teacher_is_the_same_on_any_ranks(results, dp_mode):
    for _, teachers in results[2]:
        torch.testing.assert_close(teachers[dp_mode], results[1], rtol=0, atol=1e-6)


def _alone_again(rt, folder):
    with (
        pytest.raises(devkit.Refusal, match="both give accuracy"),
        devkit.Loop(rt, folder / "names", state={}, steps=1, validate=lambda: {"accuracy": 0.5}) as loop,
    ):
        for _ in loop.batches():
            loop.report(loss=1.0, accuracy=1.0)
    with pytest.raises(devkit.Refusal, match=r"optimizer that differed between its 2 ranks.* Start 2 ranks"):
        _train(rt, folder / "from-one", 5, OneOwner)  # Each rank has kept a stale copy of the other's state.
    return _train(rt, folder / "moved", 4, OneOwner)


def test_per_rank_optimizer_state_moves_to_other_ranks_or_is_refused(results):
    (moved,) = harness.run_ranks(_alone_again, 1, results[0], precision="fp32", threads=1)
    torch.testing.assert_close(moved, results[2][0][0]["owners"], rtol=0, atol=1e-6)
