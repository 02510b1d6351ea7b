"""The cuda backend's own answers, from the real torch on each GPU."""

import null_gpu
import pytest
import torch

from backends.attention import flash_attention
from devkit.lm.amp import grad_buckets
from devkit.lm.attention.sdpa import plain_attention
from devkit.lm.moe.grouped_mm import Stack, kernel_problem
from tests.backends.test_hardware import GROUPED_TOLERANCES, grouped_gaps
from tests.lm.test_attention import SHAPES, assert_dropout_follows_the_seed, by_the_formula, results
from tests.stacks.cuda.kit import NO_PTXAS, in_a_rank, on_gpu
from tests.support import layouts, plain

MIB = 2**20
WIDTHS = (8, 20, 64, 192, 208, 256, 512)
ALL, NARROW = [8, 64, 192, 208, 256], [8, 64, 192]


def _heads(rt, width, dtype=torch.bfloat16):
    return [torch.ones(1, 2, 128, width, dtype=dtype, device=rt.device, requires_grad=True) for _ in range(3)]


def _attends(rt, width, **options):
    """Whether the backend's kernel takes the call. If it does, torch must take both passes."""
    kernel = rt.backend.attention_kernel(torch.bfloat16, width)
    output = kernel and kernel(*_heads(rt, width), **{"window": 32, "dropout": 0.0, "scale": None} | options)
    if output is not None:
        output.sum().backward()
    return output is not None


def _answers(rt):
    backend = rt.backend
    assert backend.attention_kernel(torch.float32, 64) is None and not backend.shares_host_memory()
    assert backend.device_name() in backend.diagnose().devices[0] and backend.fuses_optimizer()
    assert backend.attends_grouped_heads(rt.dtype) == (rt.precision == "bf16")
    doubled = pytest.approx(2 * backend.peak_tflops(rt.precision), rel=0.01)
    assert backend.peak_tflops("fp8") == (doubled if backend.fp8_support().level == "native" else None)
    return (
        round(backend.total_memory() / 2**30),
        rt.precision,
        backend.fp8_support().level,
        backend.peak_tflops(rt.precision),
        [width for width in WIDTHS if _attends(rt, width)],
        [width for width in WIDTHS if _attends(rt, width, dropout=0.1)],
    )


@pytest.mark.parametrize(
    ("gpu", "expected"),
    {
        "T4": (15, "fp16", "unavailable", 65, [], []),
        "A100": (79, "bf16", "unavailable", 312, ALL, ALL),
        "RTX4090": (24, "bf16", "native", 165, [*NARROW, 256], NARROW),
        "H100": (79, "bf16", "native", 989, ALL, ALL),
        "B200": (178, "bf16", "native", 2250, ALL, ALL),
    }.items(),
)
def test_what_each_gpu_gets(gpu, expected):
    assert on_gpu(_answers, env={"NULL_GPU": gpu}) == expected


@in_a_rank
def test_flash_attention_follows_the_formula_and_the_seed(rt):
    traced = torch.compile(flash_attention, backend="aot_eager", fullgraph=True, dynamic=False)
    for attend, shape in [*((flash_attention, shape) for shape in SHAPES), (traced, (20, 60, 9))]:
        found = results(attend, *shape, torch.float16, rt.device)
        torch.testing.assert_close(found, results(by_the_formula, *shape, torch.float64), rtol=2e-3, atol=5e-3)
    assert_dropout_follows_the_seed(flash_attention, dtype=torch.float16, device=rt.device)


def _launches_cudnn(work, *args, **options):
    before = null_gpu.counts(detailed=True)
    work(*args, **options)
    return any("cuDNN" in name for name in null_gpu.counts(detailed=True) - before)


@in_a_rank
def test_no_mask_reaches_cudnn_at_the_lengths_where_its_gradients_are_nan(rt):
    heads, mask = _heads(rt, 64), torch.ones(128, 128, dtype=torch.bool, device=rt.device).tril()
    assert _launches_cudnn(torch.nn.functional.scaled_dot_product_attention, *heads, mask)
    assert not _launches_cudnn(plain_attention, *heads, window=32, dropout=0.0, scale=None)
    # Under a transform this family has no plan, and transformers makes a mask for its window.
    layouts.FAMILIES["windowed"] = ("starcoder2", layouts.FAMILIES["mistral"][1])
    fields = {"compile": False, "graphs": False, "transform": lambda model: None}
    for length, launches in ((128, True), (192, False)):
        assert _launches_cudnn(layouts.prepared, rt, "windowed", seq_len=length, **fields) == launches


def _attends_to_documents(rt, width):
    return _attends(rt, width, window=None, documents=(torch.arange(128, device=rt.device) % 50)[None].int())


@pytest.mark.parametrize(("gpu", "width"), [("H100", 8), ("RTX5090", 192)])
def test_documents_go_to_sdpa_where_flex_attention_would_not_compile(gpu, width):
    assert not on_gpu(_attends_to_documents, width, env={"NULL_GPU": gpu})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "width"),
    [("A100", 256), ("RTX4090", 192), ("RTX4090", 256), ("RTX5090", 128), ("H100", 256), ("B200", 256)],
)
def test_flex_attention_fits_each_gpus_shared_memory_at_its_widest(gpu, width):
    assert on_gpu(_attends_to_documents, width, env={"NULL_GPU": gpu}, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["A100", "RTX4090", "RTX5090", "B200"])
def test_the_grouped_kernel_compiles_for_each_gpu_and_matches_autograd(gpu):
    gaps = on_gpu(grouped_gaps, list(GROUPED_TOLERANCES), env={"NULL_GPU": gpu})
    assert all(gaps[dtype] < most for dtype, most in GROUPED_TOLERANCES.items()), gaps


@pytest.mark.slow
@in_a_rank(env={"NULL_GPU": "A100"})
def test_the_grouped_kernel_takes_a_bias_an_adapter_and_a_lone_expert(rt):
    for sizes in (((3, 0, 130), 48, 1), ((3, 0, 130), 8, 48), ((20,), 144, 160)):
        assert grouped_gaps(rt, [torch.bfloat16], *sizes)[torch.bfloat16] < GROUPED_TOLERANCES[torch.bfloat16], sizes
    assert kernel_problem(rt.backend, torch.bfloat16, [Stack(3, 5760, 2880, is_transposed=True)]) is None


@in_a_rank(env={"NULL_GPU_NO_NUMBERS": "1", **NO_PTXAS})
def test_memory_counts_a_graphs_pool_once(rt):
    def allocate(mib):
        return torch.ones(mib * MIB, dtype=torch.uint8, device=rt.device)

    backend = rt.backend
    free = backend.free_memory()
    replay = backend.capture(lambda: allocate(400)[:4].clone())
    state = allocate(300)  # as an optimizer's comes after the capture
    replay()
    assert backend.peak_memory() == pytest.approx(700 * MIB, rel=0.02)
    assert free - backend.free_memory() == pytest.approx(400 * MIB + len(state), rel=0.02)


@in_a_rank(ranks=2, precision="fp32", env=NO_PTXAS)
def test_replicas_start_their_sums_in_the_middle_of_a_graph(rt):
    grad_buckets._BUCKET_VALUES = 1000
    model = layouts.prepared(rt, "mistral", compile=False, graphs=True)
    streams, start_sum = [], rt.backend.start_sum
    rt.backend.start_sum = lambda *args, **last: streams.append(torch.cuda.current_stream()) or start_sum(*args, **last)
    model.forward_backward(layouts.small_batch(rt))
    assert len(streams) > 10 and torch.cuda.current_stream() not in streams
    expected = plain.load(layouts.config_of("mistral"), layouts.first_weights("mistral"))
    plain.mean_loss(expected, layouts.TOKENS.tolist()).backward()
    for weight, wanted in zip(model.module.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(weight.grad.cpu(), wanted.grad, rtol=0, atol=1e-5)

    # A sum that started at too early a mark would race with the rest of the graph.
    model._runner.train(model._micro_batches(batch := layouts.small_batch(rt), batch.targets))
    model._runner.finish_gradients()
    buckets = model._runner._buckets
    with buckets._marks[0](), pytest.raises(RuntimeError, match="race"):
        buckets._buckets[-1].values.sum()
    buckets._has_sound_marks = False
    streams.clear()
    model.forward_backward(batch)
    assert set(streams) == {torch.cuda.current_stream()}


@in_a_rank(ranks=2)
def test_each_rank_uses_its_own_gpu(rt):
    backend = rt.backend
    assert backend.device == torch.device("cuda", rt.rank) and len(set(rt.gather(backend.device_id()))) == 2
    backend.seed(7)
    state, drawn = backend.rng_state(), torch.rand(4, device=rt.device)
    assert not torch.equal(drawn, torch.rand(4, device=rt.device))
    backend.set_rng_state(state)
    assert torch.equal(drawn, torch.rand(4, device=rt.device))
    torch.empty(64 * MIB, dtype=torch.uint8, device=rt.device)
    assert backend.peak_memory() >= 64 * MIB
    backend.reset_peak_memory()
    assert backend.peak_memory() < 64 * MIB
    with backend.trace_range("step {1}"):
        read_seconds = backend.start_timer()()
    backend.synchronize()
    assert read_seconds() == 0.05  # what the null GPU says of any two events
    assert [activity.name for activity in backend.profiler_activities()] == ["CPU", "CUDA"]
