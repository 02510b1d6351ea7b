"""The plan's estimate and the automatic micro-batch, against torch's real CUDA allocator."""

import pytest
import torch

import devkit
from devkit.run.batch_shape import choose_shape
from tests.stacks.cuda.kit import in_a_rank
from tests.stacks.memory import table

QUICK = ("llama", "eager", "muon-moe")


@pytest.mark.parametrize(
    "row", [row if row in QUICK else pytest.param(row, marks=pytest.mark.slow) for row in table.ROWS]
)
def test_the_plan_is_close_to_the_allocators_peak(row):
    peaks = table.measure(*table.ROWS[row])
    assert -table.MOST_UNDER <= peaks.error <= table.MOST_OVER, peaks


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("gpu", "layers", "flags"),
    [
        ("H100", 4, "--model gemma2 --seq-len 4096 --no-compile"),
        _slow("H100", 8, "--model gemma2 --seq-len 4096"),
        _slow("H100", 2, "--model gpt_oss --seq-len 2048 --no-compile"),
        _slow("RTX4090", 8, "--model llama3.2-1b --seq-len 2048"),
        _slow("RTX4090", 16, "--model llama3-8b --seq-len 1024 --pretrained --lora-rank 16"),
        _slow("T4", 16, "--model llama-mini --seq-len 2048"),
    ],
)
def test_the_automatic_micro_batch_fits_and_uses_the_device(gpu, layers, flags):
    """The null GPU has the card's memory, so a micro-batch that is too large raises."""
    peaks = table.measure(1, f"{flags} --model-set num_hidden_layers={layers} --batch-size 32", NULL_GPU=gpu)
    assert 1 < peaks.micro_batch_size < 32 and -table.MOST_UNDER <= peaks.error <= table.MOST_OVER, peaks


@pytest.mark.slow
def test_the_automatic_micro_batch_fits_where_fsdp_and_fp8_leave_the_most_gaps():
    """The plan puts 4 rows just inside its share of this much memory."""
    flags = "--model llama3-8b --model-set num_hidden_layers=8 --seq-len 4096 --fp8 tensorwise --dp-mode fsdp"
    peaks = table.measure(2, f"{flags} --batch-size 32", NULL_GPU_MEMORY_MIB=52 * 1024)
    assert peaks.micro_batch_size == 4 and -table.MOST_UNDER <= peaks.error <= table.MOST_OVER, peaks


@in_a_rank(env=table.ENVIRONMENT)
def test_the_automatic_micro_batch_shrinks_only_on_a_gpu_that_something_else_fills(rt):
    def chosen_beside(gibibytes):
        held = torch.empty(gibibytes * table.GIB, dtype=torch.uint8, device=rt.device)
        return choose_shape(settings, table._spec(settings), 1, {}, rt=rt).micro_batch_size, held

    settings = devkit.Settings(model="llama3.2-1b", seq_len=2048, batch_size=32)
    alone, beside_the_driver, beside_a_job = (chosen_beside(gibibytes)[0] for gibibytes in (0, 2, 50))
    assert alone == beside_the_driver > beside_a_job
