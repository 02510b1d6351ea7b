"""A seed gives the weights that it gave in release 0.1, however many ranks and threads share the drawing."""

import hashlib
import weakref
from collections import deque

import pytest
import torch
from transformers import LlamaPreTrainedModel

from devkit.config.settings import Settings
from devkit.core.seeds import derive_seed
from devkit.lm.build.meta_init import fill_weights
from devkit.models.config.spec import ModelSpec
from devkit.models.weights import init
from devkit.models.weights.build import empty_model, whole_model
from devkit.models.weights.lazy_init import PostponedWrites
from tests.support import harness, layouts

# `digest` of what release 0.1 built from seed 7.
RELEASED = {
    "llama": "e239372e36dc41a2",
    "qwen2": "5a70e8be8791b9cd",
    "gpt2": "6bb37e43b281dbc9",
    "phi": "ddb98fbee76346ed",
    "bert": "51bb859a90e14d3c",
    "mixtral": "b21460196905cb91",
    "zamba2": "9ce84cc56fdfc546",
    "xglm": "92cafc33964a062a",
}


def digest(tensors):
    content = b"".join(name.encode() + tensor.numpy().tobytes() for name, tensor in sorted(tensors.items()))
    return hashlib.sha256(content).hexdigest()[:16]


def spec_of(family):
    return ModelSpec(layouts.config_of(family), None, None, False, 257, None)


def built(family, rt=None):
    model = whole_model(spec_of(family), pretrained=False, seed=7, rt=rt)
    return digest({**model.state_dict(), **dict(model.named_buffers())})


@pytest.mark.parametrize("family", RELEASED)
def test_a_seed_gives_the_released_weights(family):
    if (
        digest({"": torch.empty(4096).normal_(0, 0.02, generator=torch.Generator().manual_seed(0))})
        != "843b6e5626bbdc90"
    ):
        pytest.skip("torch rounds its normal numbers in another way here")
    assert built(family) == RELEASED[family]


def _initialise(first, second, third):
    first.normal_()
    first[1].zero_()
    second.uniform_()
    second.mul_(torch.rand(()))
    third[:2].normal_()
    torch.nn.init.trunc_normal_(first[2])
    third[2:].copy_(first[2:])
    second[0].normal_()


def test_postponed_draws_give_what_immediate_ones_do():
    expected, found = ([torch.empty(5, 40) for _ in range(4)] for _ in range(2))
    torch.manual_seed(0)
    _initialise(*expected[:3])
    expected[3].fill_(-1)
    torch.manual_seed(0)
    with PostponedWrites(found, lambda tensor: tensor.fill_(-1)) as writes:
        _initialise(*found[:3])
    finish = writes.remainder(found)
    torch.manual_seed(1)
    assert not torch.equal(found[1], expected[1])
    finish()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _share_the_drawing(rt):
    init.SHARED_FROM, start, drawn = 0, init._start, []
    torch.set_num_threads(2)
    init._start = lambda template, unit, pool: drawn.append(unit.seed) or start(template, unit, pool)
    found = {"llama": built("llama", rt), "drawn": drawn.copy()}
    found |= {family: built(family, rt) for family in ("gpt2", "zamba2")}
    shapes = empty_model(layouts.config_of("llama")).model.layers[rt.rank].state_dict(prefix=f"model.layers.{rt.rank}.")
    found["stage"] = {name: torch.empty(tensor.shape) for name, tensor in shapes.items()}
    fill_weights(found["stage"], spec_of("llama"), Settings(seed=0), rt)
    found["incomplete"] = None
    LlamaPreTrainedModel._init_weights = lambda model, module: None
    try:
        list(init.fresh_weights(empty_model(layouts.config_of("llama")), 0, rt=rt))
    except init.IncompleteInitialisation as unset:
        found["incomplete"] = str(unset)
    return found


def test_ranks_share_the_drawing_and_get_the_same_weights():
    by_rank = harness.run_ranks(_share_the_drawing, 3)
    units = ["", *(f"model.layers.{index}" for index in range(3))]
    assert sorted(seed for found in by_rank for seed in found["drawn"]) == sorted(
        derive_seed(7, "weights", unit) for unit in units
    )
    for family in ("llama", "gpt2", "zamba2"):
        assert {found[family] for found in by_rank} == {built(family)}
    for found in by_rank:
        assert found["drawn"] and found["incomplete"] and found["incomplete"] == by_rank[0]["incomplete"]
        assert all(torch.equal(tensor, layouts.first_weights("llama")[name]) for name, tensor in found["stage"].items())


def _replace_tensors(rt):
    init.SHARED_FROM, initialise = 0, LlamaPreTrainedModel._init_weights

    def initialise_and_replace(model, module):
        initialise(model, module)
        if hasattr(module, "inv_freq"):
            module.inv_freq = torch.arange(len(module.inv_freq), dtype=torch.float64) / 3
        if hasattr(module, "variance_epsilon"):
            module.weight = torch.nn.Parameter(torch.arange(5.0))

    LlamaPreTrainedModel._init_weights = initialise_and_replace
    return [dict(init.fresh_weights(empty_model(layouts.config_of("llama")), 0, rt=each)) for each in (rt, None)]


def test_a_tensor_that_the_initialiser_replaces_reaches_every_rank():
    for shared, alone in harness.run_ranks(_replace_tensors, 2):
        assert alone["model.rotary_emb.inv_freq"].dtype == torch.float64 and len(alone["model.norm.weight"]) == 5
        torch.testing.assert_close(shared, alone, rtol=0, atol=0)


def _most_blocks_held(rt, threads, room, keeps_all):
    init.SHARED_FROM, start, memory, held = 0, init._start, [], []
    init._MOST_AHEAD = room or init._MOST_AHEAD
    torch.set_num_threads(threads)

    def start_and_watch(template, unit, pool):
        finish = start(template, unit, pool)
        memory.append([weakref.ref(tensor.untyped_storage()) for tensor in finish().values() if tensor.dim() == 2])
        held.append(sum(any(storage() is not None for storage in unit) for unit in memory))
        return finish

    init._start, config = start_and_watch, layouts.config_of("llama")
    config.num_hidden_layers = 11
    deque(init.fresh_weights(empty_model(config), 0, rt=rt, keeps_all=keeps_all), maxlen=0)
    return len(held), max(held)


@pytest.mark.parametrize(
    ("ranks", "threads", "room", "keeps_all", "most"),
    [(1, 3, None, False, 4), (2, 1, None, False, 2), (1, 3, 1, False, 2), (1, 1, None, True, 12)],
)
def test_each_thread_draws_one_block_ahead_if_there_is_room(ranks, threads, room, keeps_all, most):
    drawn, held = zip(*harness.run_ranks(_most_blocks_held, ranks, threads, room, keeps_all), strict=True)
    assert sum(drawn) == 12 and set(held) == {most}
