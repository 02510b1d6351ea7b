"""Each route to causal attention, against the formula in float64."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.utils.checkpoint import checkpoint

from backends.cpu import CpuBackend
from backends.flex import FlexAttention, causal_block_mask
from devkit.lm.attention import interface as attention
from devkit.lm.attention import sdpa
from devkit.lm.attention.sdpa import plain_attention
from tests.support import harness

flex_attention = FlexAttention(compiled=False)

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
def _short_chunks(monkeypatch):
    monkeypatch.setattr(sdpa, "_MASKED_QUERIES", 16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_follows_the_formula(shape):
    expected = results(by_the_formula, *shape, torch.float64)
    torch.testing.assert_close(results(plain_attention, *shape), expected, rtol=0, atol=1e-5)


def test_the_compiler_traces_attention_whole_with_its_backward_pass():
    compiled = torch.compile(plain_attention, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(results(compiled, 20, 60, 9), results(plain_attention, 20, 60, 9))


def assert_dropout_follows_the_seed(attend, **like):
    def probabilities(seed):
        torch.manual_seed(seed)
        return attend(query, query, identity, window=8, dropout=0.5, scale=None)

    query, identity = torch.zeros(1, 1, 32, 32, **like), torch.eye(32, **like).view(1, 1, 32, 32).requires_grad_()
    dropped = probabilities(1)
    assert torch.equal(dropped, probabilities(1)) and not torch.equal(dropped, probabilities(2))
    assert dropped[0, 0, 7:].unique().tolist() == [0, 0.25]
    torch.testing.assert_close(torch.autograd.grad(dropped, identity, identity.detach())[0], dropped.mT)


def test_dropout_follows_the_seed_and_the_backward_pass_drops_the_same():
    assert_dropout_follows_the_seed(plain_attention)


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


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="FlexAttention is used from torch 2.10")
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_follows_the_formula_and_leaves_other_calls_to_sdpa(monkeypatch):
    """Through torch's own unfused FlexAttention, because the CPU has no fused backward pass."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    context = attention.AttentionContext(backend=CpuBackend(), groups_heads=False, kernel=flex_attention)
    module, served = SimpleNamespace(devkit_attention=context), []
    monkeypatch.setattr(flex, "flex_attention", mock.Mock(wraps=flex.flex_attention))

    def attend(query, key, value, *, window, dropout, scale):
        return attention._attention(module, query, key, value, None, dropout, scale, window)[0].transpose(1, 2)

    for shape in [(20, 60, 9), (40, 40, None), (40, 40, 40)]:
        expected = results(by_the_formula, *shape, torch.float64)
        torch.testing.assert_close(results(attend, *shape), expected, rtol=0, atol=1e-5)
        served.append(flex.flex_attention.call_count)
    assert served == [1, 1, 1]
    assert flex_attention(*[torch.zeros(1, 1, 8, 8)] * 3, window=2, dropout=0.1, scale=None) is None


@pytest.mark.slow
def test_compiled_flex_attention_skips_no_block_that_it_needs():
    query, key, value = (torch.randn(1, heads, length, 16) for heads, length in ((4, 256), (2, 640), (2, 640)))
    options = {"window": 300, "dropout": 0.0, "scale": 0.2}
    found = torch.compile(flex_attention, fullgraph=True, dynamic=False)(query, key, value, **options)
    torch.testing.assert_close(found, by_the_formula(query, key, value, **options))


def _check_the_kernel(rt):
    kernel, served = rt.backend.attention_kernel(torch.bfloat16, 64), 0
    for shape in [(512, 512, None), (512, 512, 100), (256, 768, None), (256, 768, 300)] if kernel else []:
        probe = [torch.zeros(1, 1, size, 64, dtype=torch.bfloat16, device=rt.device) for size in (*shape[:2], shape[1])]
        if kernel(*probe, window=shape[2], dropout=0.0, scale=None) is None:
            continue
        expected = results(by_the_formula, *shape, torch.float64, width=64)
        for attend in (kernel, torch.compile(kernel, fullgraph=True, dynamic=False)):
            torch.compiler.reset()
            for found, wanted in zip(results(attend, *shape, torch.bfloat16, rt.device, 64), expected, strict=True):
                assert (found - wanted).norm() < 0.02 * wanted.norm(), shape
        served += 1
    return served


@pytest.mark.parametrize("name", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "xpu")])
def test_the_devices_own_kernel_follows_the_formula(name):
    if harness.run_ranks(_check_the_kernel, 1, backend=name) == [0]:
        pytest.skip(f"{name} has no attention kernel of its own on this device")


@pytest.mark.parametrize("has_documents", [False, True])
@pytest.mark.parametrize("shape", [(512, 512, None), (300, 300, 7), (300, 900, 400), (384, 640, 256), (16, 16, None)])
def test_the_block_mask_is_the_one_that_torch_finds_by_testing_every_pair(shape, has_documents):
    queries, keys, _ = shape
    documents = torch.arange(keys) % torch.tensor([[290], [3], [1000]]) if has_documents else None
    ours = causal_block_mask(*shape, documents, torch.device("cpu"))
    theirs = flex.create_block_mask(ours.mask_mod, 3 if has_documents else None, None, queries, keys, device="cpu")
    assert (ours.to_dense() >= theirs.to_dense()).all() and ours.to_dense().sum() <= theirs.to_dense().sum() + 3
    for name in ("full_kv_num_blocks", "full_kv_indices", "full_q_num_blocks", "full_q_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name)), name
    again = flex.BlockMask.from_kv_blocks(ours.kv_num_blocks, ours.kv_indices)
    assert torch.equal(ours.q_num_blocks, again.q_num_blocks) and torch.equal(ours.q_indices, again.q_indices)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("cap", "has_sinks"), [(1.5, False), (None, True)])
@pytest.mark.parametrize(("queries", "keys", "window"), SHAPES)
def test_capped_scores_and_sinks_follow_the_formula(monkeypatch, queries, keys, window, cap, has_sinks):
    monkeypatch.setattr(sdpa, "_MASKED_QUERIES", 28)
    sinks = torch.tensor([-1.0, 0.0, 1.0, 3.0]) if has_sinks else None

    def formula(query, key, value, *, window, dropout, scale):
        key, value = (part.repeat_interleave(2, 1) for part in (key, value))
        behind = torch.arange(keys)[-queries:, None] - torch.arange(keys)
        scores = query @ key.mT * scale
        powers = (scores if cap is None else cap * (scores / cap).tanh()).exp()
        powers = powers * ((behind >= 0) & (behind < (window or keys)))
        return powers / (powers.sum(3, keepdim=True) + (sinks.double().exp().view(4, 1, 1) if has_sinks else 0)) @ value

    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    wanted = results(formula, queries, keys, window, torch.float64)
    with_flex = (queries, keys, window) in ((40, 40, None), (20, 60, 9))  # Each shape takes it a second.
    for attend in (sdpa.attention_by_scores, flex_attention)[: 1 + with_flex]:
        found = results(functools.partial(attend, documents=None, cap=cap, sinks=sinks), queries, keys, window)
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5, check_dtype=False)


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="before torch 2.9 the unfused kernel has no gradient here")
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_uncompiled_flex_attention_keeps_a_caps_gradient_under_activation_checkpointing(monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    capped = {"documents": None, "cap": 1.5, "sinks": None}
    found = results(functools.partial(checkpoint, flex_attention, use_reentrant=False, **capped), 40, 40, None)
    wanted = results(functools.partial(sdpa.attention_by_scores, **capped), 40, 40, None)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5)
