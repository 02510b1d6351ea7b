"""benchmarks/roofline.py, on cases small enough to count by hand."""

import json

import pytest
import torch
import torch.nn.functional as F

from backends.attention import flash_attention
from tests.support import harness

ROWS, WIDTH = 512, 256
N = ROWS * WIDTH
needs_inductor = pytest.mark.skipif(torch.__version__ < (2, 13), reason="the count reads torch 2.13's Inductor")


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(harness.ROOT / "benchmarks")


def counted(work):
    from roofline_operators import Counter

    with Counter() as counter:
        work()
    return [(kernel.kind, kernel.flops, kernel.bytes) for kernel in counter.kernels]


def counted_when_compiled(work, *inputs):
    from roofline_compiled import compiled_for_a_gpu
    from roofline_operators import Counter

    with compiled_for_a_gpu(counter := Counter()), counter:
        torch.compile(work, fullgraph=True, dynamic=False)(*inputs)
    return [(kernel.kind, kernel.flops, kernel.bytes) for kernel in counter.kernels]


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


@needs_inductor
def test_an_operator_reads_its_inputs_and_writes_its_result():
    rows, total, indices = half(10, 4), torch.empty(100, 4), torch.zeros(10, dtype=torch.long)
    weight, errors, wide = half(100, 4), half(10, 100), torch.empty(10, 4)
    assert counted(lambda: rows @ weight.T) == [("matmul", 2 * 10 * 4 * 100, 80 + 800 + 2000)]
    assert counted(lambda: torch.addmm(total, errors.T, rows, out_dtype=torch.float32, out=total)) == [
        ("matmul", 8000, 2000 + 80 + 2 * 1600)
    ]
    for work, moved in [
        (lambda: rows.T.float(), 80 + 160),
        (lambda: total.add_(total[0].expand(100, 4)), 16 + 2 * 1600),
        (lambda: weight.copy_(total), 1600 + 800),
        (lambda: torch.zeros_like(total), 1600),
        (lambda: F.embedding(indices, total), 80 + 2 * 160),
        (lambda: total.index_add_(0, indices, wide), 80 + 3 * 160),
    ]:
        assert counted(work) == [("other", 0, moved)]


@needs_inductor
@pytest.mark.parametrize(("window", "scores"), [(None, 1 + 2 + 3 + 4), (2, 1 + 2 + 2 + 2)])
def test_attention_counts_the_scores_that_a_query_sees(window, scores):
    query = half(1, 3, 4, 8).requires_grad_()
    kernels = counted(
        lambda: flash_attention(query, query, query, window=window, dropout=0.0, scale=None).sum().backward()
    )
    product = 2 * scores * 3 * 8
    assert [flops for kind, flops, _ in kernels if kind == "attention"] == [2 * product, 5 * product]


@needs_inductor
def test_a_compiled_region_moves_only_what_its_fused_kernels_do():
    def gated(rows, weight):
        first, second = (rows @ weight).chunk(2, 1)
        return (F.silu(first.float()) * second).bfloat16()

    def normalised(rows):
        return rows * rows.float().square().mean(1, keepdim=True).rsqrt().bfloat16()

    assert counted_when_compiled(gated, half(ROWS, 8), half(8, 2 * WIDTH)) == [
        ("matmul", 2 * 8 * 2 * N, 2 * (8 * ROWS + 16 * WIDTH + 2 * N)),
        ("other", 0, 2 * 3 * N),
    ]
    assert counted_when_compiled(normalised, half(ROWS, WIDTH)) == [("other", 0, 2 * 2 * N)]
    # A row this long has left the cache by the time that its mean is known, and is read again.
    assert counted_when_compiled(normalised, half(ROWS, 2**16)) == [("other", 0, 2 * 3 * ROWS * 2**16)]


def _count_a_step(out):
    import roofline

    sizes = "hidden_size=64 intermediate_size=128 num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2"
    flags = f"--batch-size 16 --micro-batch-size 8 --seq-len 64 --model-set {sizes} head_dim=16 vocab_size=32768"
    step = roofline.count(flags.split(), gpu := roofline.DEVICES["H100"])
    roofline.report(step, gpu, top=3)
    flops = {kind: sum(k.flops for k in step.kernels if k.kind == kind) for kind in ("matmul", "attention")}
    adamw = sum(kernel.bytes for kernel in step.kernels if kernel.name == "_fused_adamw")
    out.write_text(json.dumps([flops, step.head_bytes_a_logit(), adamw]))


@needs_inductor
def test_a_real_steps_counts_are_those_of_its_sizes(tmp_path):
    result = harness.start_call(_count_a_step, tmp_path / "counts").wait()
    assert result.returncode == 0 and "compiled blocks" in result.stdout and "tokens/s" in result.stdout, result.output
    flops, head_bytes, adamw = json.loads((tmp_path / "counts").read_text())
    matrices = 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 128) + 64 * 32768
    assert flops == {"matmul": 6 * matrices * 16 * 64, "attention": 7 * 2 * (64 * 65 // 2) * 64 * 16 * 2}
    # Two readings and a writing of each logit in bf16, and a little for the hidden states' gradient.
    assert 6 < head_bytes < 6.1
    # The weights, their gradients and two moments are each read and written, besides a few scalars.
    assert adamw == pytest.approx(8 * 4 * (matrices + 5 * 64), abs=1000)
