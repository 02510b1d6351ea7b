"""Slurm's list formats and its commands."""

import os
import re
import socket
import subprocess
from contextlib import suppress
from datetime import datetime

from devkit.core.errors import Failure, Refusal

_COMMAND_SECONDS = 30
_INTERACTIVE_STEP = str(0xFFFFFFFA)  # the id of the step that holds the shell of salloc


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def is_typed_into_shell() -> bool:
    """Whether this process has its step's variables only from the shell that `salloc` or `srun --pty` opened.

    SLURM_PTY_PORT alone does not tell: the tasks of a step that is started from that shell inherit it.
    """
    if not os.environ.get("SLURM_PTY_PORT") or os.environ.get("SLURM_PROCID") != "0":  # Only task 0 gets a terminal.
        return False
    if os.environ.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return os.getpgrp() != os.getsid(0)  # A task leads its session. An interactive shell gives each command a group.


def first_node(nodelist: str) -> str:
    """`n[007-009,012],m1` gives `n007`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def tasks_on_node(counts: str, node: int) -> int:
    """`2(x3),1` means 2, 2, 2 and 1 tasks on nodes 0 to 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    by_node = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    if not 0 <= node < len(by_node):
        raise Refusal(f"SLURM_STEP_TASKS_PER_NODE is {counts!r}, which has no node {node}. Leave it as srun sets it.")
    return by_node[node]


def _run(*command: str) -> str:
    try:
        environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COMMAND_SECONDS, env=environment)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"`{' '.join(command)}` did not run: {error}") from error
    if done.returncode:
        raise Failure(f"`{' '.join(command)}` failed: {done.stderr.strip() or f'exit status {done.returncode}'}")
    return done.stdout.strip()


def _job_field(field: str) -> str:
    """The first line only: the id of an array's last task also matches the tasks that still run."""
    return _run("squeue", "-h", "-j", _exact_job_id(), "-o", field).partition("\n")[0]


def _exact_job_id() -> str:
    """An id that names this job alone. In an array, one task's id is also the whole array's."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]


def node_address(node: str) -> str:
    """Slurm's name for a node need not be one that DNS knows."""
    with suppress(OSError):
        socket.getaddrinfo(node, None)
        return node
    with suppress(Failure):
        if found := re.search(r"NodeAddr=(\S+)", _run("scontrol", "show", "node", node)):
            return found[1]
    return node


def end_time() -> float | None:
    """When Slurm will kill this job, or None if it has no limit."""
    text = os.environ.get("SLURM_JOB_END_TIME") or _job_field("%e")  # The variable came with Slurm 23.02.
    with suppress(ValueError):
        return float(text) if text.isdigit() else datetime.fromisoformat(text).timestamp()
    return None


def is_ending() -> bool:
    """Whether Slurm itself is taking the job down, as after `scancel`."""
    with suppress(Failure):
        return _job_field("%T") in ("CANCELLED", "COMPLETING")
    return False


def requeue() -> None:
    _run("scontrol", "requeue", _exact_job_id())
