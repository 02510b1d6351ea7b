"""`rt.prepare(tp=, parallelize=)` and models on the meta device, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import TensorDataset

import devkit
from tests.loop.test_loop import series
from tests.support import harness

VOCABULARY, BATCH, STEPS, CLIP_NORM = 11, 5, 4, 0.1


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.head_norm, self.dropout = nn.LayerNorm(4), nn.Dropout(dropout)

    def forward(self, hidden):
        heads = self.head_norm(self.up(self.norm(hidden)).unflatten(2, (-1, 4)))
        return hidden + self.dropout(self.down(heads.flatten(2).tanh()))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(VOCABULARY, 8), nn.ModuleList([Block(dropout), Block(dropout)])
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.blocks[0].down.weight.requires_grad_(False)
        self.register_buffer("scale", torch.empty(()))

    def reset_parameters(self):
        self.scale.fill_(0.5)
        for block in self.blocks:
            nn.init.normal_(block.down.weight, mean=0.25, std=0.01)

    def forward(self, tokens):
        hidden = self.tokens(tokens) * self.scale
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def _parallelize(model, mesh, without=()):
    plan = {
        "tokens": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.head_norm": SequenceParallel(sequence_dim=2, use_local_output=True),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, {name: style for name, style in plan.items() if name not in without})


def _on_meta(build=Net):
    torch.manual_seed(0)
    with torch.device("meta"):
        return build()


def _with_weights(weights):
    (net := Net()).load_state_dict(weights)
    return net


def _samples():
    tokens = torch.randint(VOCABULARY, (11, 4), generator=torch.Generator().manual_seed(0))
    return tokens, tokens.roll(1).where(tokens > 3, -100)


def _loss(model, tokens, targets):
    return F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())


def _gradients(model):
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [getattr(weight.grad, "full_tensor", weight.grad.detach)().clone() for weight in trained]


def _train(rt, folder, net, steps, kernel, **layout):
    model, gradients = rt.prepare(net, parallelize=_parallelize, **layout), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **{kernel: True})
    loop = devkit.Loop(rt, folder, state={"model": model, "optimizer": optimizer}, steps=steps, log_every=1)
    with loop, loss_parallel():
        for batch in loop.batches(rt.loader(TensorDataset(*_samples()), BATCH, shuffle=False)):
            rt.backward(loss := _loss(model, *batch))
            gradients.append(_gradients(model))
            rt.step(optimizer, clip_norm=CLIP_NORM)
            loop.report(loss=loss)
    return gradients, rt.full_state_dict(model)


def _llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, tie_word_embeddings=True, **sizes))


def _fresh_weights(rt, **layout):
    llama = rt.prepare(_on_meta(_llama), dp_mode=layout.get("dp_mode", "ddp"))
    net = rt.prepare(_on_meta(), parallelize=_parallelize, **layout)
    return rt.full_state_dict(net), rt.full_state_dict(llama), rt.unwrap(llama).model.rotary_emb.inv_freq


class SetInConstructor(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.gain = nn.Parameter(torch.ones(2))


def _scaled_in_constructor():
    nn.init.zeros_((layer := nn.Linear(2, 2)).bias)
    return layer


def _alone(rt):
    for build, message in ((SetInConstructor, "gain .* is set by no"), (_scaled_in_constructor, "bias .* constructor")):
        with pytest.raises(devkit.Refusal, match=message):
            rt.prepare(_on_meta(build))
    return _fresh_weights(rt)


def _check_refusals(rt):
    def train_without(*names):
        model = rt.prepare(_on_meta(), tp=2, parallelize=lambda *args: _parallelize(*args, without=names))
        with loss_parallel():
            rt.backward(_loss(model, *_samples()))
        rt.step(torch.optim.SGD(model.parameters()))

    for name, message in (("tokens", "are one weight"), ("blocks.*.head_norm", "gradients for blocks.0.head_norm")):
        with pytest.raises(devkit.Refusal, match=message):
            train_without(name)
    with pytest.raises(devkit.Refusal, match="needs parallelize"):
        rt.prepare(Net(), tp=2)


def _on_ranks(rt, folder, weights, layouts):
    found = {"fresh": [_fresh_weights(rt, **layout) for layout in layouts]}
    found["trained"] = [
        _train(rt, folder / str(index), _with_weights(weights), STEPS, kernel, **layout)
        for index, (layout, kernel) in enumerate(zip(layouts, ("foreach", "fused"), strict=True))
    ]
    for steps, layout in enumerate([layouts[0], {"dp_mode": "fsdp"}, layouts[1], {}], 1):
        found["moved"] = _train(rt, folder / "moved", _on_meta(), steps, "foreach", **layout)[1]
    for steps, layout in enumerate([{}, layouts[0]], 1):  # Its ranks must then draw the same masks.
        _train(rt, folder / "dropout", _on_meta(lambda: Net(dropout=0.5)), steps, "foreach", **layout)
    found["draw"] = torch.rand(()).item()
    _check_refusals(rt)
    return found


@pytest.fixture(scope="module")
def fresh():
    return harness.run_ranks(_alone, 1, precision="fp32", threads=1)[0]


def test_a_model_on_meta_is_initialised_by_its_own_methods(fresh):
    net, llama, frequencies = fresh
    assert net["scale"] == 0.5 and net["blocks.1.down.weight"].mean() == pytest.approx(0.25, abs=0.01)
    assert net["tokens.weight"].std() > 0.7 and torch.equal(net["head.weight"], net["tokens.weight"])
    assert not torch.equal(net["blocks.0.up.weight"], net["blocks.1.up.weight"])
    assert llama["model.layers.1.mlp.up_proj.weight"].std() == pytest.approx(0.02, rel=0.3)
    assert torch.equal(frequencies, _llama().model.rotary_emb.inv_freq)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_tensor_parallelism_trains_and_resumes_as_one_process(tmp_path, fresh, ranks):
    model, gradients, losses, norms = _with_weights(fresh[0]), [], [], []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    for batch in (2 * list(zip(*(each.split(BATCH) for each in _samples()), strict=True)))[:STEPS]:
        (loss := _loss(model, *batch)).backward()
        losses.append(loss.item())
        gradients.append(_gradients(model))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    layouts, weights = [{"tp": 2, "dp_mode": "fsdp"}, {"tp": 2}], dict(model.state_dict())
    results = harness.run_ranks(_on_ranks, ranks, tmp_path, fresh[0], layouts, precision="fp32", threads=1)
    for found in results:
        torch.testing.assert_close(found["fresh"], [fresh] * 2, rtol=0, atol=0)
        torch.testing.assert_close(found["trained"], [(gradients, weights)] * 2, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(found["moved"], weights, rtol=1e-4, atol=1e-5)
    for name in ("0", "1", "moved"):
        assert series(tmp_path / name, "loss") == pytest.approx(losses, rel=1e-5)
        assert series(tmp_path / name, "grad_norm") == pytest.approx(norms, rel=1e-4)
    draws = [found["draw"] for found in results]
    assert draws[::2] == draws[1::2] and len(set(draws)) == ranks // 2
