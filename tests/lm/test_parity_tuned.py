"""An accelerator's mixed precision, attention and graphs against the plain loop. test_compile adds the compiler."""

import pytest

from tests.lm import test_parity_data, test_parity_model
from tests.support import layouts
from tests.support.simulated.plug_in import simulated_backends  # noqa: F401

pytestmark = pytest.mark.usefixtures("simulated_backends")


def _uncompiled(*tables):
    ranks = sorted({count for table in tables for count in table})
    cases = {count: [f"{case} --no-compile" for table in tables for case in table.get(count, ())] for count in ranks}
    return layouts.matrix(cases, backend="tuned")


some = _uncompiled(
    {
        2: [
            "qwen2+masked+frozen --graphs --z-loss 0.01",
            "zamba2",
            "gpt2 --tp 2",
            "llama+smoothed --pp 2 --activation-checkpointing selective",
        ]
    }
)
every = _uncompiled(
    *(table for tests in (test_parity_data, test_parity_model) for table in (tests.CASES, tests.MORE_CASES))
)


def test_training_matches_the_plain_loop(some):
    layouts.assert_matches_plain(some)
    model = some.run_json["model"]
    assert model["speed"]["mixed_precision"]
    assert model["speed"]["overlap"] == model["sequence_parallel"] == (some.run_json["settings"]["tp"] > 1)


@pytest.mark.slow
def test_every_layout_matches_the_plain_loop_on_the_tuned_path(every):
    layouts.assert_matches_plain(every)
