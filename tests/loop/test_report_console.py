import io
import os
import pty
import sys
import termios
from contextlib import redirect_stdout, suppress

import pytest

from devkit.core.messages import say
from devkit.loop.report.console import format_duration
from devkit.loop.report.metrics import read_metrics
from tests.support.reporting import log, log_steps, make_reporter, record


@pytest.mark.parametrize("size", [(24, 100), (0, 0)])
def test_a_terminal_gets_a_bar_with_messages_above_it(tmp_path, size):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, size)
    with open(writer, "w") as terminal, redirect_stdout(terminal), make_reporter(tmp_path, steps=3) as reporter:
        for step in (1, 2, 3):
            record(reporter, step)
            log(reporter, 1.5 if step == 2 else None)
        reporter.summarise("finished")
    content = b""
    with suppress(OSError), open(reader, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            content += chunk
    visible = [line.rstrip("\r").rpartition("\r")[2] for line in content.decode().split("\n")]
    assert [line.split()[0] for line in visible if line] == ["step", "step", "100%|██████████|", "Finished", "Wall"]
    assert "val_loss 1.5000" in visible[0]
    assert "3/3" in visible[2] and "loss 13.0000" in visible[2]


def test_a_log_gets_plain_lines(tmp_path, capsys):
    log_steps(tmp_path, 1, 3)
    output = capsys.readouterr()
    assert [line.split()[:2] for line in output.out.split("\n")[:-1]] == [["step", f"{n}/10"] for n in (1, 2, 3)]
    assert "\r" not in output.out and not output.err


def test_a_closed_pipe_does_not_end_the_run(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        log_steps(tmp_path, 1, 3)
    assert len(read_metrics(tmp_path)) == 3


def test_a_character_that_the_locale_lacks_is_replaced():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")):
        say("naïve")
        assert sys.stdout.buffer.getvalue() == b"na?ve\n"


def test_durations():
    assert [format_duration(s) for s in (0.04, 119, 179.6, 7260)] == ["0.0 s", "119.0 s", "3 min 0 s", "2 h 1 min"]
