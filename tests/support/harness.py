"""Real processes for tests, forked from one server that has the slow imports behind it.

Functions and arguments travel by pickle, so define them at the top of a module (`functools.partial` works). `env` adds
variables, and removes those set to None; a forked process has already read the ones that libraries read on import.
"""

import faulthandler
import functools
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import psutil

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 300
YOUNG_OBJECTS = 20_000  # between two garbage collections. Python waits for 700.
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
_started = []


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class RanksFailed(AssertionError):
    """`run_ranks` did not succeed. The message holds the job's output."""

    def __init__(self, result):
        super().__init__(f"exit status {result.returncode}\n{result.output}")
        self.result = result


class Running:
    """A job in the background, in a process group of its own (`os.killpg(job.pid, ...)` acts as a terminal does)."""

    def __init__(self, folder, pid, exit_code, timeout):
        self.folder, self.pid, self.poll, self.timeout = folder, pid, exit_code, timeout
        self._seen = set()
        with suppress(psutil.Error):
            self._seen.add(psutil.Process(pid))
        _started.append(self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def stdout(self):
        # torch 2.8 prints a line for each gloo group, and nothing turns that off.
        return re.sub(r"(?m)^.*(\[Gloo\]|peer ranks).*\n+", "", (self.folder / "stdout").read_text(errors="replace"))

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def rank_pids(self):
        """By rank, once all have reached `main`. Not for `start_command`."""
        self.wait_until(lambda: (files := list(self.folder.glob("pid-*"))) and len(files) == _world_size(files[0]))
        return [int(path.read_text()) for path in sorted(self.folder.glob("pid-*"))]

    def wait_until(self, condition, timeout=None):
        deadline = time.monotonic() + (timeout or self.timeout)
        while True:
            ended = self.poll() is not None
            if value := condition():
                return value
            if ended or time.monotonic() > deadline:
                self.kill()
                what = f"ended with status {self.poll()}" if ended else "timed out"
                raise AssertionError(f"The job {what} while a test waited for it.\n{self.stdout}{self.stderr}")
            time.sleep(0.02)

    def wait_for_output(self, text, timeout=None):
        self.wait_until(lambda: text in self.stdout or text in self.stderr, timeout)
        self.survivors()

    def wait(self, timeout=None):
        self.wait_until(lambda: self.poll() is not None, timeout)
        return Result(self.poll(), self.stdout, self.stderr)

    def survivors(self):
        """The job's processes that still run: its session's, and any descendant that an earlier call saw."""
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid:
                    self._seen.update([process := psutil.Process(pid), *process.children(recursive=True)])
        return [process for process in self._seen if _is_alive(process)]

    def kill(self):
        for process in self.survivors():
            with suppress(psutil.Error):
                process.kill()


def _is_alive(process):
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _world_size(pid_file):
    return int(pid_file.name.rpartition("-")[2])


def clean_up():
    """Kill what is left of the jobs that the harness has started."""
    while _started:
        job = _started.pop()
        job.kill()
        shutil.rmtree(job.folder, ignore_errors=True)


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="devkit-test-"))
    (folder / "stdout").touch()
    (folder / "stderr").touch()
    return folder


def _environment(env):
    return {name: str(value) for name, value in (os.environ | (env or {})).items() if value is not None}


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@functools.cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.harness_preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=_python_path(), OMP_NUM_THREADS="1"):
        forkserver.ensure_running()
    return context


def _forked_main(folder, environment, cwd, before):
    os.setsid()
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        os.dup2(os.open(folder / stream.name.strip("<>"), os.O_WRONLY | os.O_APPEND), number)
        stream.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    faulthandler.enable()
    from devkit.runtime import launch

    request = launch.Request
    launch.Request = lambda main, **rest: request(main=functools.partial(_rank_main, folder, before, main), **rest)
    fn, args, options = pickle.loads((folder / "call").read_bytes())
    sys.exit(fn(*args, **options))


def _rank_main(folder, before, main, *args):
    import torch.distributed as dist

    rank = dist.get_rank()
    (draft := folder / f"draft-{rank}").write_text(str(os.getpid()))
    draft.rename(folder / f"pid-{rank:04}-of-{dist.get_world_size()}")
    if before:
        before(rank)
    return main(*args)


def start_call(fn, *args, timeout=TIMEOUT, env=None, cwd=None, before=None, **options):
    """`sys.exit(fn(*args, **options))` in a forked process. `before(rank)` runs in each rank that it launches."""
    folder = _new_folder()
    (folder / "call").write_bytes(pickle.dumps((fn, args, options)))
    process = _server().Process(target=_forked_main, args=(folder, _environment(env), cwd or os.getcwd(), before))
    process.start()
    return Running(folder, process.pid, lambda: process.exitcode, timeout)


def _launch(fn, *args, launch_timeout=600.0, flags=True, **options):
    from devkit.core.errors import using_flags
    from devkit.runtime.launch import launch

    with using_flags(flags):
        launch(fn, *args, timeout=launch_timeout, **options)


def start_ranks(fn, ranks, *args, backend="cpu", **options):
    """`launch(fn, *args, spawn=ranks)` in the background. `timeout` is the test's, `launch_timeout` is launch's.

    Messages name flags, or with `flags=False` arguments, as in a user's own script.
    """
    return start_call(_launch, fn, *args, spawn=ranks, backend=backend, **options)


def _keep_result(rt, folder, fn, *args):
    import torch

    torch.save(fn(rt, *args), folder / str(torch.distributed.get_rank()))


def run_ranks(fn, ranks, *args, **options):
    """Each rank's result of `fn(rt, *args)`. Raises `RanksFailed` unless the job succeeds."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        result = start_ranks(_keep_result, ranks, Path(folder), fn, *args, **options).wait()
        if result.returncode:
            raise RanksFailed(result)
        print(result.output, end="")
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


def _cli(argv):
    from devkit.commands import main

    sys.argv = ["devkit", *argv]
    return main(argv)


def start_cli(argv, *, timeout=TIMEOUT, env=None, cwd=None, before=None):
    """`devkit ARGV` in the background. `before(rank)` runs in each rank, just before the recipe's `main`."""
    return start_call(_cli, [str(word) for word in argv], timeout=timeout, env=env, cwd=cwd, before=before)


def run_cli(argv, **options):
    return start_cli(argv, **options).wait()


def start_command(command, *, timeout=TIMEOUT, env=None, cwd=None):
    """A true command line, such as `[*TORCHRUN, script]`, which pays for its own imports."""
    folder = _new_folder()
    with open(folder / "stdout", "ab") as stdout, open(folder / "stderr", "ab") as stderr:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=_environment(env),
            cwd=cwd,
            start_new_session=True,
        )
    return Running(folder, process.pid, process.poll, timeout)


def run_command(command, **options):
    return start_command(command, **options).wait()
