"""Real Slurm, MPI and torchrun agents, on loopback. run.sh starts the daemons."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import checkpoint_kit as kit
from tests.support import harness

pytestmark = pytest.mark.cluster

RECIPE = harness.ROOT / "recipes" / "pretrain.py"
OPEN_MPI = ("mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo")
TWO_HOSTS = ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1:2,localhost:2")


def recipe(out, *flags):
    return [RECIPE, *kit.command(out, *kit.DROPOUT, *flags)[1:]]


def agent(port, *flags, hosts=2):
    meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1")
    return [*harness.TORCHRUN, "--nnodes", hosts, *meeting, *flags]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def spawned(tmp_path_factory):
    out = tmp_path_factory.mktemp("spawned") / "run"
    kit.train(out, *kit.DROPOUT, "--spawn", 4, "--tp", 2)
    return out


def assert_same_run(command, out, spawned, launcher):
    result = harness.run_command(command, cwd=out.parent)
    assert result.returncode == 0 and result.stdout.count("step 8/8") == 1, result.output
    assert kit.run_json(out)["backend"]["launcher"] == launcher
    kit.assert_identical(out, spawned)


@pytest.mark.parametrize(
    ("launcher", "command"),
    [
        ("slurm", ("srun", "--nodes", 2, "--ntasks", 4, "--distribution", "block")),
        ("slurm", ("srun", "--nodes", 2, "--ntasks", 4, "--distribution", "cyclic", "--mpi", "pmi2")),
        ("hydra", ("mpiexec.mpich", *TWO_HOSTS, "-n", 4)),
        ("openmpi", (*OPEN_MPI, "-n", 4)),
    ],
    ids=["srun", "srun with pmi", "mpich", "open mpi"],
)
def test_each_launcher_gives_the_spawned_run_bit_for_bit(tmp_path, spawned, launcher, command):
    assert_same_run(
        [*command, sys.executable, *recipe(tmp_path / "run", "--tp", 2)], tmp_path / "run", spawned, launcher
    )


def type_into(shell, lines, folder):
    """Run an interactive shell on a terminal of its own. Returns what the terminal showed."""
    typed = "".join(shlex.join(map(str, line)) + "\n" for line in (*lines, ["exit"]))
    window, terminal = os.openpty()
    command = ["setsid", "--ctty", "--wait", "timeout", "--foreground", harness.TIMEOUT, *shell]
    with subprocess.Popen(list(map(str, command)), stdin=terminal, stdout=terminal, stderr=terminal, cwd=folder):
        os.close(terminal)
        shown = os.read(window, 4096)
        while not re.search(rb"[#$] $", shown):  # Slurm discards what is typed before the prompt.
            shown += os.read(window, 4096)
        os.write(window, typed.encode())
        with suppress(OSError):  # EIO, once the shell has gone
            while more := os.read(window, 4096):
                shown += more
    os.close(window)
    return shown.decode(errors="replace")


def test_srun_from_a_salloc_shell_is_one_job(tmp_path, spawned):
    command = ["srun", sys.executable, *recipe(tmp_path / "run", "--tp", 2)]
    (tmp_path / "step.sh").write_text(f'test -n "$SLURM_PTY_PORT" && {shlex.join(map(str, command))} </dev/null\n')
    shown = type_into(["salloc", "--nodes", 2, "--ntasks", 4], [["sh", "step.sh"]], tmp_path)
    assert shown.count("step 8/8") == 1 and kit.run_json(tmp_path / "run")["backend"]["launcher"] == "slurm", shown
    kit.assert_identical(tmp_path / "run", spawned)


@pytest.mark.parametrize(
    "shell",
    [("salloc", "--ntasks", 2), ("srun", "--ntasks", 2, "--pty", "bash", "--norc")],
    ids=["salloc", "srun --pty"],
)
def test_a_command_in_slurms_shell_is_one_process(tmp_path, shell):
    script = "from devkit.launchers.placement import find_placement as f; print('placed', f().launcher, f().world_size)"
    assert "placed single 1" in type_into(shell, [[sys.executable, "-c", script]], tmp_path)


@pytest.mark.parametrize("outer", [("srun", "--nodes", 2), ("mpiexec.mpich", "-n", 2)], ids=["srun", "mpich"])
def test_torchrun_inside_another_launcher(tmp_path, spawned, port, outer):
    command = [*outer, *agent(port, "--nproc-per-node", 2), *recipe(tmp_path / "run", "--tp", 2)]
    assert_same_run(command, tmp_path / "run", spawned, "torchrun")


@pytest.mark.parametrize(
    ("launcher", "command"),
    [
        ("slurm", ("srun", "--nodes", 2, "--ntasks", 2, sys.executable)),
        ("hydra", ("mpiexec.mpich", "-launcher", "fork", "-iface", "lo", "-n", 2, sys.executable)),
        ("openmpi", (*OPEN_MPI, "-n", 2, sys.executable)),
        ("torchrun", (*harness.TORCHRUN, "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)),
    ],
    ids=["srun", "mpich", "open mpi", "torchrun"],
)
def test_the_doctor_checks_each_launchers_ranks_and_reports_once(launcher, command):
    result = harness.run_command([*command, "-m", "devkit", "doctor", "--json"])
    assert result.returncode == 0, result.output
    report = json.loads(result.stdout)
    assert (report["launcher"]["launcher"], report["launcher"]["world_size"]) == (launcher, 2)
    passed = {check["name"] for check in report["checks"] if check["status"] == "passed"}
    assert {"send and receive", "training, fsdp", "training, pp 2"} <= passed


def test_a_refusal_under_srun_is_one_message(tmp_path):
    result = harness.run_command(["srun", "--nodes", 2, sys.executable, *recipe(tmp_path / "run", "--stepz", 1)])
    assert result.returncode == 2 and result.output.count("Did you mean --steps") == 1, result.output


def test_two_torchrun_agents_recover_from_a_killed_worker(tmp_path, port):
    out, flags = tmp_path / "run", ("--steps", 600, "--save-every", 50, "--eval-every", 0, "--keep", 1)
    kit.train(tmp_path / "whole", *kit.DROPOUT, *flags, "--spawn", 2)
    command = [*agent(port, "--nproc-per-node", 1, "--max-restarts", 3), *recipe(out, *flags)]
    agents = [harness.start_command(command) for _ in range(2)]
    agents[0].wait_until(lambda: list(out.glob("checkpoints/step-*")))
    (worker,) = psutil.Process(agents[1].pid).children()
    worker.send_signal(signal.SIGKILL)
    results = [job.wait() for job in agents]
    output = "".join(result.output for result in results)
    assert [result.returncode for result in results] == [0, 0] and "Resuming from" in output, output
    kit.assert_identical(out, tmp_path / "whole", step=600)


def test_an_elastic_job_that_loses_a_host_goes_on_in_its_default_folder(tmp_path, port):
    flags = ("--steps", 24, "--save-every", 1, "--eval-every", 0, "--keep", 1)
    kit.train(tmp_path / "whole", *flags)
    words = kit.command(tmp_path / "whole", *flags)[1:]
    del words[(index := words.index("--out")) : index + 2]
    (tmp_path / "slow.py").write_text(_SLOW_RECIPE)

    def start(is_host):
        patience = f"is_host={is_host},last_call_timeout=8,keep_alive_interval=1"
        options = ("--nproc-per-node", 1, "--max-restarts", 3, "--rdzv-conf", patience)
        return harness.start_command([*agent(port, *options, hosts="1:2"), "slow.py", *words], cwd=tmp_path)

    stays, leaves = start(1), start(0)
    stays.wait_until(lambda: list(tmp_path.glob("runs/*/checkpoints/step-*")))
    (out,) = (tmp_path / "runs").iterdir()
    assert kit.run_json(out)["world_size"] == 2
    leaves.kill()
    result = stays.wait()
    assert result.returncode == 0 and "Resuming from" in result.stdout, result.output
    assert list((tmp_path / "runs").iterdir()) == [out] and kit.run_json(out)["world_size"] == 1
    for ours, theirs in zip(kit.numbers(out), kit.numbers(tmp_path / "whole"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def slurm(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=60).stdout.strip()


def run_batch_job(folder, command, *options):
    """Returns its log once it has left the queue."""
    (folder / "job.sh").write_text(f"#!/bin/sh\n{shlex.join(map(str, command))}\n")
    output = ("--output", folder / "log", "--open-mode", "append", "--chdir", folder)
    job, deadline = slurm("sbatch", "--parsable", *output, *options, folder / "job.sh"), time.monotonic() + 900
    while state := slurm("squeue", "-h", "-j", job, "-o", "%r"):
        assert time.monotonic() < deadline, (folder / "log").read_text()
        if state == "BeginTime":  # Slurm holds a requeued job back for two minutes.
            slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
        time.sleep(1)
    return (folder / "log").read_text()


def test_sbatch_without_srun_is_one_process(tmp_path):
    log = run_batch_job(tmp_path, [sys.executable, *recipe(tmp_path / "run")], "--ntasks", 4)
    assert kit.run_json(tmp_path / "run")["world_size"] == 1, log


_SLOW_RECIPE = """
import time, devkit
from devkit.recipes.pretrain import main
report = devkit.Run.report
devkit.Run.report = lambda *args, **values: (time.sleep(1), report(*args, **values))
main()
"""


def test_a_job_that_meets_its_time_limit_requeues_and_ends_with_the_same_weights(tmp_path):
    flags = ("--steps", 70, "--save-every", 0, "--eval-every", 0)
    kit.train(tmp_path / "whole", *kit.DROPOUT, *flags, "--spawn", 2)
    command = ["srun", sys.executable, "-c", _SLOW_RECIPE, *recipe(tmp_path / "run", *flags, "--requeue")[1:]]
    log = run_batch_job(tmp_path, command, "--nodes", 2, "--time", 1, "--requeue")
    assert "Stopped by the time limit" in log and "Resuming from" in log, log
    kit.assert_identical(tmp_path / "run", tmp_path / "whole", step=70)


_DYING_RECIPE = """
import os, signal, devkit
from devkit.recipes.pretrain import main
report = devkit.Run.report
def dying(run, **values):
    if run._batch.step == 5 and os.environ["SLURM_PROCID"] == "1" and "SLURM_RESTART_COUNT" not in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    report(run, **values)
devkit.Run.report = dying
main()
"""


def test_a_job_whose_rank_is_killed_requeues_and_ends_with_the_same_weights(tmp_path):
    kit.train(tmp_path / "whole", *kit.DROPOUT, "--spawn", 2)
    command = ["srun", sys.executable, "-c", _DYING_RECIPE, *recipe(tmp_path / "run", "--restarts", 1)[1:]]
    log = run_batch_job(tmp_path, command, "--nodes", 2, "--requeue")
    assert "restart 1 of 1" in log and "Resuming from" in log, log
    kit.assert_identical(tmp_path / "run", tmp_path / "whole")
    assert not list(tmp_path.glob(".devkit-restarts*"))


def test_the_example_job_script_runs_once_its_gpus_are_taken_out(tmp_path):
    lines = (harness.ROOT / "examples" / "slurm_nvidia.sbatch").read_text().splitlines(keepends=True)
    (tmp_path / "job.sh").write_text("".join(line for line in lines if "--gpus-per-node" not in line))
    options = ("--wait", "--ntasks-per-node", 1, "--cpus-per-task", 1, "--output", tmp_path / "log")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    command = ["sbatch", *options, tmp_path / "job.sh", *recipe(tmp_path / "run")[1:]]
    assert harness.run_command(command, env=env, cwd=harness.ROOT).returncode == 0, (tmp_path / "log").read_text()
    assert kit.run_json(tmp_path / "run")["world_size"] == 2
