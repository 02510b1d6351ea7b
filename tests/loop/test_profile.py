import json
from contextlib import contextmanager

import pytest
import torch

from backends.cpu import CpuBackend
from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.loop.report.reporter import check_settings
from tests.support import harness
from tests.support.reporting import log_steps, make_reporter, one_rank, record


def train(rt, folder):
    """Step n multiplies matrices of size n."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with make_reporter(folder, rt=rt, profile_steps="3:4") as reporter:
        for step in range(1, 7):
            torch.mm(torch.ones(step, step), torch.ones(step, step))
            optimizer.step()
            record(reporter, step)
            if step == 3:
                with reporter.timed("validation"):
                    pass


def test_each_rank_traces_exactly_the_steps_asked_for(tmp_path):
    harness.run_ranks(train, 2, tmp_path)
    for rank in (0, 1):
        events = json.loads((tmp_path / f"profile/steps-3-4.rank-{rank}.pt.trace.json").read_text())["traceEvents"]
        assert sorted(e["args"]["Input Dims"][0][0] for e in events if e["name"] == "aten::mm") == [3, 4]
        assert {e["name"] for e in events if e["name"].startswith("step ")} == {"step 3", "step 4"}


class MarkingBackend(CpuBackend):
    def __init__(self):
        self.marks = []

    @contextmanager
    def trace_range(self, name):
        self.marks.append(f"<{name}>")
        yield
        self.marks.append("</>")


def test_the_vendors_ranges_nest(tmp_path):
    train(rt := one_rank(backend=MarkingBackend()), tmp_path)
    assert "".join(rt.backend.marks) == "<step 3><optimizer></></><step 4><validation></><optimizer></></>"


@pytest.mark.parametrize(
    ("steps", "first", "last", "traced"),
    [("1:1", 1, 3, ["steps-1-1"]), ("9:99", 1, 10, ["steps-9-10"]), ("2:8", 4, 5, ["steps-4-5"]), ("6:8", 1, 5, [])],
)
def test_a_trace_holds_the_steps_that_this_launch_ran(tmp_path, steps, first, last, traced):
    log_steps(tmp_path, first, last, profile_steps=steps)
    assert [path.name.partition(".")[0] for path in tmp_path.glob("profile/*")] == traced
    assert not torch.autograd._profiler_enabled()


def test_a_resume_past_the_steps_says_so(tmp_path, capsys):
    log_steps(tmp_path, 5, 6, profile_steps="2:4")
    assert "no trace is made" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "3", "0:2", "4:3", "a:b", "-1:2", "1:2:3", "11:12"])
def test_bad_steps_are_refused(text):
    with pytest.raises(Refusal, match="--profile-steps"):
        check_settings(Settings(steps=10, profile_steps=text))
