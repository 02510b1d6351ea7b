"""The tuned path does less work, proves itself at start-up, and steps aside when it cannot."""

import contextlib
import copy
import functools
import io
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import devkit
from backends.cpu import CpuBackend
from devkit.config.layout import Layout
from devkit.config.policy import as_stored
from devkit.core.messages import collected
from devkit.lm.amp import grad_buckets, linear
from devkit.lm.attention import interface
from devkit.lm.verify import kernel_parity
from devkit.models.config.spec import ModelSpec, resolve_model
from devkit.run.batch_shape import choose_shape
from devkit.run.memory.estimate import estimate_memory
from devkit.run.memory.model_profile import ModelProfile
from devkit.run.memory.preflight import require_room
from tests.support import harness, layouts, plain
from tests.support.layouts import TOKENS, prepared, small_batch
from tests.support.simulated.plug_in import TunedBackend, simulated_backends  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_backends")
EAGER = {"compile": False, "graphs": False}
DROPOUT = {"attn_pdrop": 0.2, "resid_pdrop": 0.2, "embd_pdrop": 0.2}


def on_tuned(test, ranks=1, precision="fp32"):
    harness.run_ranks(test, ranks, backend="tuned", precision=precision, threads=1, timeout=600)


def gradients(model):
    return {name: weight.grad.clone() for name, weight in model.module.named_parameters()}


class Operators(TorchDispatchMode):
    """Counts calls by the operator's name and its result's type and shape."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.calls[operator.overloadpacket.__name__, result.dtype, tuple(result.shape)] += 1
        return result

    def count(self, name):
        return sum(count for (found, *_), count in self.calls.items() if found == name)


def _count_the_work(rt):
    model, seen = prepared(rt, config={"intermediate_size": 48}, **EAGER), []
    for block in model.module.model.layers:
        block.register_forward_hook(lambda block, args, output: seen.append((args[0].dtype, output.dtype)))
    with mock.patch.object(TunedBackend, "add_product") as add_product, Operators() as operators:
        model.forward_backward(small_batch(rt))
    assert set(seen) == {(torch.bfloat16, torch.bfloat16)}
    # 4 micro-batches and 3 blocks, whose 7 layers are 4 products: qkv, o, gate with up, and down. Then the head.
    assert add_product.call_count == 4 * (3 * 4 + 1)
    assert operators.count("mm") == 2 * add_product.call_count
    matrices = {tuple(weight.shape) for weight in model.parameters() if weight.dim() == 2} - {(16, 32)}  # as one row
    # The double's own multiply widens the head. Nothing else casts, makes or adds a matrix of a weight's size.
    assert {(name, dtype) for name, dtype, shape in operators.calls if shape in matrices} <= {
        ("index_add_", torch.float32),
        ("_to_copy", torch.float32),
    }

    products = {}
    for kind in (False, "selective", True):
        model = prepared(rt, activation_checkpointing=kind, **EAGER)
        with Operators() as operators:
            model.forward_backward(small_batch(rt))
        products[kind] = operators.count("mm"), operators.count("silu")
    assert products[False][0] == products["selective"][0] < products[True][0]
    assert 2 * products[False][1] == products["selective"][1] == products[True][1]


def test_a_step_casts_no_weight_twice_and_selective_checkpointing_repeats_no_product():
    on_tuned(_count_the_work, precision="bf16")


def _overlap(rt):
    grad_buckets._BUCKET_VALUES = 1000
    model, events, start_sum = prepared(rt, "mistral", **EAGER), [], rt.backend.start_sum
    model.module.model.layers[0].register_full_backward_pre_hook(lambda *_: events.append("first block"))
    rt.backend.start_sum = lambda values, last: events.append("sum") or start_sum(values, last=last)
    model.forward_backward(small_batch(rt))
    assert events[:3] == ["first block", "sum", "sum"] and events[-1] == "sum", events
    _assert_right(model, "mistral")
    _share_the_optimizer(rt)


def _assert_right(model, family="llama"):
    expected = plain.load(layouts.config_of(family), layouts.first_weights(family))
    plain.mean_loss(expected, TOKENS.tolist()).backward()
    torch.testing.assert_close(gradients(model), {n: p.grad for n, p in expected.named_parameters()}, rtol=0, atol=1e-5)


def test_replicas_start_their_sums_during_the_last_backward_pass_and_can_share_the_optimizer():
    on_tuned(_overlap, 2)


def _share_the_optimizer(rt):
    settings = devkit.Settings(steps=2, lr=0.01, min_lr=0.01, warmup_steps=0)
    whole, shared = (prepared(rt, **EAGER) for _ in range(2))
    theirs, ours = (
        devkit.build_optimizer(whole, settings),
        devkit.build_optimizer(shared, replace(settings, shard_optimizer=True)),
    )
    for step in (1, 2):
        for model, optimizer in ((whole, theirs), (shared, ours)):
            model.forward_backward(small_batch(rt, step=step))
            rt.step(optimizer, clip_norm=0.1)
        torch.testing.assert_close(shared.tensors(), whole.tensors(), rtol=0, atol=1e-6)
        matrices = [weight for weight in shared.parameters() if weight.dim() == 2]
        assert all(len(ours.state[weight]["exp_avg"].to_local()) <= (len(weight) + 1) // 2 for weight in matrices)
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))  # Whole moments are cut again.


def _replay(rt):
    """The seed, the loss scale, the count of targets, the tokens and the weights all change from step to step."""
    found = []
    for graphs in (None, False):
        rt = devkit.Runtime(rt.job, precision="fp16")
        model = prepared(rt, "gpt2", config=DROPOUT, compile=False, graphs=graphs)
        assert model.details["speed"]["graphs"] == (graphs is None)
        optimizer, steps = torch.optim.AdamW(model.parameters()), []
        for step in (1, 2, 3):
            batch = small_batch(rt, step=step)
            batch.targets[..., :step] = -100
            rt.scaler.load_state_dict({"scale": 2.0 ** (6 + step), "clean_steps": 0})
            with mock.patch.object(model.module.transformer, "forward", wraps=model.module.transformer.forward) as run:
                steps.append((model.forward_backward(batch), gradients(model)))
            assert run.called == (graphs is False)
            rt.step(optimizer)
        # What a replay would pass over ends the graph.
        model.module.transformer.ln_f.register_forward_hook(lambda module, args, output: output * 2)
        found.append([*steps, (model.forward_backward(small_batch(rt)), gradients(model))])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert not prepared(rt, compile=False, loss=layouts.smoothed).details["speed"]["graphs"]
    with pytest.raises(devkit.Refusal, match="--graphs cannot run here: --activation-checkpointing"):
        prepared(rt, graphs=True, activation_checkpointing=True)


def test_a_graph_gives_the_unrecorded_steps_bit_for_bit():
    on_tuned(_replay)


def _adds_too_much(backend, total, left, right):
    total.addmm_(left, right, alpha=1.1)


def _sees_the_future(backend, dtype, head_width):
    sound = _SOUND_ATTENTION(backend, dtype, head_width)
    return lambda query, key, value, *rest, **options: sound(query, key, value.flip(2), *rest, **options)


def _replays_nothing(backend, work):
    result = work()
    return lambda: result


def _compiles_wrongly(function, **options):
    is_block = "Layer" in getattr(function, "__qualname__", "")
    return (lambda *args, **kwargs: function(*args, **kwargs) * 1.1) if is_block else function


def _no_compiler(graph, inputs):
    raise OSError("no C++ compiler")


_SOUND_ATTENTION, _COMPILE = TunedBackend.attention_kernel, torch.compile
_FAULTS = [
    ("mixed_precision", (TunedBackend, "add_product", _adds_too_much), "the gradient of"),
    ("attention_kernel", (TunedBackend, "attention_kernel", _sees_the_future), "is off by"),
    ("graphs", (TunedBackend, "capture", _replays_nothing), "is off by"),
    ("graphs", (TunedBackend, "capture", lambda *args: 1 / 0), "ZeroDivisionError"),
    ("compile", (torch, "compile", _compiles_wrongly), "is off by"),
    ("compile", (torch, "compile", functools.partial(_COMPILE, backend=_no_compiler)), "no C++ compiler"),
]


def _plant_faults(rt):
    torch.compile = lambda function, **options: function
    prepared(rt)  # The loss keeps the kernels that it gets first, and these are sound.
    for key, fault, said in _FAULTS:
        with mock.patch.object(*fault) if rt.rank == 1 else contextlib.nullcontext():
            with contextlib.redirect_stdout(io.StringIO()) as output:
                model = prepared(rt)
            chosen = model.details["speed"]
            at_fault = [key, "fused_loss"] if key == "mixed_precision" else [key]  # Both call add_product.
            left = [name for name, taken in chosen.items() if taken is False and name != "overlap"]  # That needs --tp.
            assert list(chosen["declined"]) == left == at_fault
            assert "on rank 1" in chosen["declined"][key] and said in chosen["declined"][key], chosen
            assert (said in output.getvalue()) == rt.is_main
            model.forward_backward(small_batch(rt))
            _assert_right(model)
            if key in ("compile", "graphs"):
                with pytest.raises(devkit.Refusal, match=f"--{key} does not work here.*Use --no-{key}"):
                    prepared(rt, **{key: True})


def test_a_fast_path_that_fails_on_one_rank_is_left_by_all_or_refused():
    on_tuned(_plant_faults, 2)


def _check_without_a_reference(rt):
    plain_attention = interface.plain_attention
    broken = mock.patch.object(
        interface, "plain_attention", lambda *args, **kw: plain_attention(*args, **kw) * torch.nan
    )
    with broken, collected() as lines:
        chosen = prepared(rt, **EAGER).details["speed"]
    assert "not finite" in chosen["declined"]["attention_kernel"] and not any("checked" in line for line in lines)
    assert not chosen["checked"]

    # An overflow in fp16 is no reason to leave a wrong kernel unchecked.
    rt = devkit.Runtime(rt.job, precision="fp16")
    kernel_parity._LOSS_WEIGHT, TunedBackend.attention_kernel = 2.0**14, _sees_the_future
    declined = prepared(rt, **EAGER).details["speed"]["declined"]
    assert list(declined) == ["attention_kernel"] and "is off by" in declined["attention_kernel"]


def test_a_reference_that_is_not_finite_passes_no_fast_path():
    on_tuned(_check_without_a_reference)


def _watch_the_plain_pass(rt):
    kept, read = [], kernel_parity.TrialPass.read

    def counting(trial, **options):
        kept.append(0)

        def note(tensor):
            kept[-1] += tensor.nbytes if tensor.grad_fn else 0
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return read(trial, **options)

    with mock.patch.object(kernel_parity.TrialPass, "read", counting):
        prepared(rt, **EAGER)
    plain_pass, tuned_pass = kept
    assert plain_pass < tuned_pass / 4


def test_the_checks_plain_pass_keeps_less_than_training_does():
    on_tuned(_watch_the_plain_pass)


def _look_for_waits(rt):
    for family in ("granite", "gemma2", "phi"):
        model = prepared(rt, family, **EAGER)
        with mock.patch.object(torch.Tensor, "__bool__", side_effect=AssertionError("The host waits.")):
            model.forward_backward(small_batch(rt))
        _assert_right(model, family)


def test_a_family_with_a_derived_plan_never_reads_a_tensor_on_the_host():
    on_tuned(_look_for_waits)


def test_the_backward_operator_declares_the_gradient_that_it_adds_to():
    backend = CpuBackend()
    backend.device = torch.device("cpu")
    linear.use_backend(backend)
    grad_output, inputs, weight, total = torch.ones(4, 3), torch.ones(4, 2), torch.ones(3, 2), torch.zeros(3, 2)
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.devkit.linear_backward, (grad_output, inputs, weight, total), test_utils=checks)
    assert [each.name for each in torch.ops.devkit.linear_backward.default._schema.arguments if each.is_write] == [
        "total"
    ]


def _lose_the_compiler_on_one_rank(rt):
    torch.compile = functools.partial(_COMPILE, backend=_no_compiler) if rt.rank else lambda function, **_: function
    declined = prepared(rt, dp_mode="fsdp").details["speed"]["declined"]
    assert list(declined) == ["fused_loss", "compile"] and "on rank 1, the loss cannot be" in declined["fused_loss"]


def test_compile_failure_on_one_rank_falls_back_on_all():
    on_tuned(_lose_the_compiler_on_one_rank, 2)


def _lose_it_beside_collectives(rt):
    """Recomputed in eager code, a block would repeat its exchange on that rank alone."""
    torch.compile = functools.partial(_COMPILE, backend=_no_compiler) if rt.rank else lambda function, **_: function
    assert "compile" in prepared(rt, cp=2, activation_checkpointing="selective").details["speed"]["declined"]


def test_compile_failure_on_one_rank_leaves_the_collectives_in_step():
    on_tuned(_lose_it_beside_collectives, 2)


def _raise_on_one_rank(rt):
    if rt.rank:
        TunedBackend.attention_kernel = lambda *args: lambda *tensors, **options: 1 / 0
    prepared(rt, dp_mode="fsdp", **EAGER)


def test_a_kernel_that_leaves_the_others_in_a_collective_is_named():
    with pytest.raises(harness.RanksFailed, match=r"error: rank 1 failed: .* it raises ZeroDivisionError"):
        harness.run_ranks(_raise_on_one_rank, 2, backend="tuned", precision="fp32", threads=1, launch_timeout=8)


def _examine_a_wrong_kernel(rt):
    TunedBackend.attention_kernel = _sees_the_future
    (check,) = devkit.check_conformance(rt, ["training"])
    assert check.status == "failed" and "attention_kernel" in check.detail, check


def test_the_doctor_does_not_take_the_plain_path_for_the_tuned_one():
    on_tuned(_examine_a_wrong_kernel)


def _break_the_graph(rt):
    torch.compile = functools.partial(_COMPILE, backend="eager")

    def transform(model):
        model.transformer.h[0].ln_1.register_forward_hook(torch.compiler.disable(lambda *args: None))

    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = prepared(rt, "gpt2", config=DROPOUT | {"n_layer": 1}, transform=transform, compile=True)
    assert model.details["speed"]["compile"] and list(model.details["speed"]["graph_breaks"]) == ["GPT2Block"]
    assert output.getvalue().count("note: GPT2Block runs partly or wholly in eager code") == 1


def test_a_block_that_breaks_its_graph_is_reported():
    harness.run_ranks(_break_the_graph, 1, precision="fp32")


def _choose_micro_batches(rt):
    settings = devkit.Settings(model="llama3.2-1b", seq_len=2048, batch_size=64)
    spec = ModelSpec(resolve_model(settings, raw_tokens=True).config, None, None, False, 257, None)

    def chosen(gibibytes, earlier=None, **fields):
        # The two ranks share this host's memory. Rank 0 has more, which must not count.
        rt.backend.total_memory = lambda: gibibytes and 2 * gibibytes * 2**30 * (3 - 2 * rt.rank)
        found = choose_shape(replace(settings, **fields), spec, 2, earlier or {}, rt=rt, trains_all=True)
        assert len(set(rt.gather(found.micro_batch_size))) == 1
        return found

    small, large = chosen(40), chosen(80)
    assert 1 <= small.micro_batch_size < large.micro_batch_size == 4, "More rows would only take memory."
    assert chosen(80, dp_mode="fsdp", activation_checkpointing=True).micro_batch_size == 32
    assert not small.shard_optimizer and chosen(24).shard_optimizer and not chosen(24, optimizer="muon").shard_optimizer
    assert not choose_shape(settings, spec, 2, {}, rt=rt).shard_optimizer, "A recipe may have an optimizer of its own."
    with pytest.raises(devkit.Refusal, match=r"cannot fit.*--dp-mode fsdp"):
        require_room(rt, spec, chosen(4))
    sharded = chosen(80, dp_mode="fsdp")
    assert (sharded.activation_checkpointing, large.activation_checkpointing) == ("selective", False)
    assert [chosen(80, fp8=each).activation_checkpointing for each in ("tensorwise", "rowwise")] == ["selective", False]
    assert not chosen(80, as_stored(large), dp_mode="fsdp").activation_checkpointing
    assert chosen(None).micro_batch_size == 4
    resumed = chosen(80, as_stored(small))
    assert (resumed.micro_batch_size, resumed.compile, resumed.graphs) == (small.micro_batch_size, None, None)
    # The stored size would fill this device, which leaves nothing for what the estimate omits.
    peak = estimate_memory(ModelProfile(spec, large, rt.backend, rt.dtype, 2048), large, Layout.of(large, 2)).peak
    assert chosen(1.05 * peak / 2**30, as_stored(large)).micro_batch_size < large.micro_batch_size
    released = {name: value for name, value in as_stored(small).items() if name != "graphs"} | {"compile": False}
    assert (chosen(80, released).compile, chosen(80, released).graphs) == (False, False)
    assert chosen(80, released, compile=True).compile
    rt.backend = CpuBackend()
    assert chosen(80).micro_batch_size == 4


def test_the_micro_batch_follows_the_least_memory_and_is_kept_at_a_resume():
    on_tuned(_choose_micro_batches, 2, precision="bf16")
