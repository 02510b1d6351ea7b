"""Each route to causal attention, against the formula in float64."""

import functools

import pytest
import torch
from simulated.kernels import install_flash_attention

from backends.attention import flash_attention
from devkit.lm import attention_plain
from devkit.lm.attention_plain import plain_attention

#        queries, keys, window: more keys than queries is a later rank of context parallelism
SHAPES = [
    (40, 40, None),
    (40, 40, 1),
    (40, 40, 7),
    (40, 40, 17),
    (40, 40, 33),
    (20, 60, None),
    (20, 60, 9),
    (32, 64, 50),
]


def by_the_formula(query, key, value, *, window, dropout, scale):
    key, value = (part.repeat_interleave(query.size(1) // key.size(1), 1) for part in (key, value))
    positions = torch.arange(key.size(2), device=key.device)
    behind = positions[-query.size(2) :, None] - positions
    is_seen = (behind >= 0) & (behind < (window or len(positions)))
    return (query @ key.mT * scale).masked_fill(~is_seen, -torch.inf).softmax(3) @ value


def results(attend, queries, keys, window, dtype=torch.float32, device="cpu", width=8):
    """The output and the three gradients, for inputs that every format holds exactly."""
    generator = torch.Generator().manual_seed(0)
    *inputs, errors = (
        (torch.randn(2, length, heads, width, generator=generator) * 32)
        .round()
        .div(32)
        .to(device, dtype)
        .transpose(1, 2)
        for length, heads in ((queries, 4), (keys, 2), (keys, 2), (queries, 4))
    )
    output = attend(*(part.requires_grad_() for part in inputs), window=window, dropout=0.0, scale=0.2)
    return [part.cpu().double() for part in (output, *torch.autograd.grad(output, inputs, errors))]


@pytest.fixture(autouse=True)
def _short_stretches(monkeypatch):
    monkeypatch.setattr(attention_plain, "_MASKED_QUERIES", 16)
    install_flash_attention()


@pytest.mark.parametrize("attend", [plain_attention, flash_attention])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_follows_the_formula(attend, shape):
    expected = results(by_the_formula, *shape, torch.float64)
    torch.testing.assert_close(results(attend, *shape), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("attend", [plain_attention, flash_attention])
def test_the_compiler_traces_it_whole_with_its_backward_pass(attend):
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(results(compiled, 20, 60, 9), results(attend, 20, 60, 9))


@pytest.mark.parametrize("attend", [plain_attention, flash_attention])
def test_dropout_follows_the_seed_and_the_backward_pass_drops_the_same(attend):
    def probabilities(seed):
        torch.manual_seed(seed)
        return attend(query, query, identity, window=8, dropout=0.5, scale=None)

    query, identity = torch.zeros(1, 1, 32, 32), torch.eye(32).view(1, 1, 32, 32).requires_grad_()
    dropped = probabilities(1)
    assert torch.equal(dropped, probabilities(1)) and not torch.equal(dropped, probabilities(2))
    assert dropped[0, 0, 7:].unique().tolist() == [0, 0.25]
    torch.testing.assert_close(torch.autograd.grad(dropped, identity, identity.detach())[0], dropped.mT)


@pytest.mark.parametrize(("share", "window"), [(1, 0.5), (0.5, None)], ids=["a window", "context parallel"])
def test_what_the_plain_path_keeps_for_the_backward_pass_grows_linearly(share, window):
    def kept_bytes(keys):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        attend = functools.partial(plain_attention, window=window and int(keys * window), dropout=0.0, scale=None)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            attend(*(torch.randn(1, 1, size, 8, requires_grad=True) for size in (int(keys * share), keys, keys)))
        return sum(storage.nbytes() for storage in storages.values())

    assert kept_bytes(1024) <= 4 * kept_bytes(256)
