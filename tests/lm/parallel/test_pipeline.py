"""Pipeline schedules: their orders, their stages' balance, and their numbers against the plain loop."""

import itertools
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

import devkit
from devkit.lm.amp import linear
from devkit.lm.parallel.pipeline_schedule import PipelineSchedule, fastest_schedule, timeline
from devkit.models.config.spec import ModelSpec
from devkit.run.batch_shape import choose_shape
from tests.lm import test_moe
from tests.support import harness, layouts

INTERLEAVED, ZERO_BUBBLE = "--pp-schedule interleaved", "--pp-schedule zero-bubble"
CASES = {
    2: [f"deep --pp 2 {INTERLEAVED}", f"deep+frozen --pp 2 {ZERO_BUBBLE}"],
}
MORE_CASES = {
    2: [
        *(f"deep-mixtral --pp 2 {name} --activation-checkpointing" for name in (INTERLEAVED, ZERO_BUBBLE)),
        f"deep-gemma2 --pp 2 {INTERLEAVED} --deferred-init --pretrained --no-packing",
        f"gpt2 --pp 2 {ZERO_BUBBLE}",
    ],
    3: [f"deep --pp 3 {INTERLEAVED}", f"deep --pp 3 {ZERO_BUBBLE}"],
    4: [
        *(f"deep --pp 2 --dp-mode {mode} {name}" for mode in ("ddp", "fsdp") for name in (INTERLEAVED, ZERO_BUBBLE)),
        f"deep --pp 2 --tp 2 --sequence-parallel {INTERLEAVED}",
        f"deep+smoothed --pp 2 --tp 2 {ZERO_BUBBLE}",
        f"deep --pp 2 --cp 2 --dp-mode fsdp {INTERLEAVED}",
        f"deep-mixtral --pp 2 --ep 2 --dp-mode fsdp {INTERLEAVED}",
    ],
}
outcome = layouts.matrix(CASES, slow=MORE_CASES)
# By Inductor itself, which reuses the buffers that a postponed product reads.
compiled = layouts.matrix({}, slow={2: [f"deep --pp 2 --compile {ZERO_BUBBLE}"]})


def assert_matches_plain(outcome):
    (test_moe if outcome.family in layouts.MOE_FAMILIES else layouts).assert_matches_plain(outcome)


def test_each_schedule_matches_the_plain_loop(outcome):
    assert_matches_plain(outcome)


def test_compiled_blocks_match_the_plain_loop(compiled):
    assert_matches_plain(compiled)


@pytest.mark.slow
def test_a_run_moves_between_schedules(tmp_path):
    first = f"deep --pp 2 {INTERLEAVED} --save-every 1 --keep 0"
    checkpoint = tmp_path / "run-2-0" / "checkpoints" / "step-00000001"
    others = [f"deep --pp 2 --pp-schedule {name} --resume {checkpoint}" for name in ("1f1b", "zero-bubble")]
    whole, *resumed = layouts.train_cases(tmp_path, 2, [first, *others]).values()
    for each in resumed:
        assert len(each.gradients) == layouts.STEPS - 1
        torch.testing.assert_close(each.last, whole.last, rtol=0, atol=layouts.TOLERANCE)


def _count_products(rt):
    model = layouts.prepared(rt, "deep", pp=2, pp_schedule="zero-bubble")
    postponed, backward = [], linear.linear_backward

    def watch(*tensors):
        before = len(linear._postponed)
        result = backward(*tensors)
        postponed.append(len(linear._postponed) - before)
        return result

    linear.linear_backward = watch
    model.forward_backward(layouts.small_batch(rt, dp=1))
    return postponed


@pytest.mark.slow
def test_zero_bubble_postpones_the_gradient_of_every_matrix_in_a_block():
    for postponed in harness.run_ranks(_count_products, 2):
        assert set(postponed) == {1}


def _ends_of_backward(rt):
    def freeze(model):
        for module in (model.model.embed_tokens, *model.model.layers[:2]):
            module.requires_grad_(False)

    model = layouts.prepared(rt, "deep", transform=freeze, pp=2, dp_mode="fsdp", pp_schedule="interleaved")
    first = model._runner.network.stages[rt.rank // 2].blocks
    with mock.patch.object(FSDPParamGroup, "finalize_backward", autospec=True) as finalize:
        model.forward_backward(layouts.small_batch(rt, dp=2))
    return any(weight.requires_grad for block in first for weight in block.parameters()), finalize.called


@pytest.mark.slow
def test_fsdp_waits_for_its_sums_where_a_first_stage_is_frozen():
    results = harness.run_ranks(_ends_of_backward, 4)
    assert results[0] == (False, True) and all(has_waited for _, has_waited in results)


def test_a_transform_may_remove_blocks():
    schedule = fastest_schedule("interleaved", 2, 8, 0.1, 8)
    assert schedule.with_blocks(3).stages == [range(2), range(2, 3)]
    with pytest.raises(devkit.Refusal, match="needs a layer for each stage"):
        schedule.with_blocks(1)


@pytest.mark.parametrize(("name", "stages"), [("1f1b", 1), ("interleaved", 2), ("interleaved", 3), ("zero-bubble", 2)])
def test_every_pass_runs_once_and_after_its_source(name, stages):
    for ranks, count, trains in itertools.product((2, 3, 4), range(1, 14), (True, False)):
        sizes = {"ranks": ranks, "stages_a_rank": stages, "blocks": 13, "head_cost": 1.5, "micro_batches": count}
        schedule = PipelineSchedule(name=name, trains=trains, **sizes)
        places = {action: place for place, action in enumerate(timeline(schedule))}
        kinds = 1 + trains + (trains and name == "zero-bubble")
        assert sum(len(schedule.order(rank)) for rank in range(ranks)) == len(places) == kinds * ranks * stages * count
        for action, place in places.items():
            before = {"backward": "forward", "weights": "backward"}.get(action.kind)
            for needed in filter(None, (schedule.source(action), before and action._replace(kind=before))):
                assert places[needed] < place
        assert [block for stage in schedule.stages for block in stage] == list(range(13))


def test_the_head_counts_in_a_ranks_share():
    schedule = fastest_schedule("1f1b", ranks=4, blocks=16, head_cost=4.3, micro_batches=8)
    assert list(map(len, schedule.stages)) == [5, 5, 5, 1]
    assert [schedule.blocks_in_flight(rank) for rank in range(4)] == [20, 15, 10, 1]


def test_auto_interleaves_where_that_idles_less():
    assert fastest_schedule("auto", 4, 16, 0.1, 8).name == "interleaved"
    assert fastest_schedule("auto", 4, 7, 0.1, 8).name == "1f1b"
    # Two stages would put two blocks beside a head that is a rank's whole share.
    assert fastest_schedule("auto", 4, 16, 4.3, 8).name == "1f1b"


def _chosen(earlier=(), family="deep", ranks=2, **fields):
    spec = ModelSpec(layouts.config_of(family), None, None, False, 257, None)
    settings = devkit.Settings(**{"pp": 2, "batch_size": 32, "seq_len": 512} | fields)
    return choose_shape(settings, spec, ranks, dict(earlier))


def test_the_automatic_micro_batch_counts_the_idle_time():
    assert _chosen().micro_batch_size < _chosen(seq_len=8).micro_batch_size
    assert _chosen(pp=4, ranks=4).micro_batch_size < _chosen(pp=1).micro_batch_size


def test_a_run_of_release_0_2_keeps_its_stages_and_its_micro_batch():
    chosen = _chosen({"pp": 2, "micro_batch_size": 8})
    assert (chosen.pp_schedule, chosen.micro_batch_size) == ("1f1b-even", 8)
    assert list(map(len, fastest_schedule("1f1b-even", 4, 18, 4.3, 8).stages)) == [5, 5, 4, 4]
    assert _chosen(micro_batch_size=8).pp_schedule == "interleaved"


def test_interleaving_too_few_layers_is_refused():
    with pytest.raises(devkit.Refusal, match=r"needs two layers for each rank.*--pp-schedule auto"):
        _chosen(family="llama", pp_schedule="interleaved")
