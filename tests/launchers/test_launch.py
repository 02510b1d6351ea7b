"""Starting ranks: alone, with spawn, and under each launcher's variables."""

import gc
import ipaddress
import os
import sys
import threading
import weakref

import psutil
import pytest
import torch

import devkit
from backends.cpu import CpuBackend
from devkit.launchers import cores, slurm
from devkit.launchers.placement import find_placement
from devkit.launchers.watch import heartbeat
from tests.support import harness


def describe(rt):
    place = rt.job.placement
    return place.launcher, rt.rank, rt.world_size, place.local_rank, place.local_size, rt.sum(rt.rank + 1).item()


@pytest.mark.parametrize(("ranks", "launcher"), [(1, "single"), (3, "spawn")])
def test_ranks_form_one_job(ranks, launcher):
    total = ranks * (ranks + 1) // 2
    assert harness.run_ranks(describe, ranks) == [(launcher, rank, ranks, rank, ranks, total) for rank in range(ranks)]


def _wait_for_the_other_job(rt, own, other):
    import time

    own.touch()
    while not other.exists():
        time.sleep(0.02)
    for process in (psutil.Process(), psutil.Process().parent()):
        addresses = [ipaddress.ip_address(link.laddr.ip) for link in process.net_connections("tcp")]
        assert addresses and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in addresses)
    assert rt.sum(1) == 2


def test_two_spawned_jobs_share_a_host_and_stay_on_loopback(tmp_path):
    flags = tmp_path / "a", tmp_path / "b"
    jobs = [
        harness.start_ranks(_wait_for_the_other_job, 2, *pair, env={"MASTER_PORT": 29500})
        for pair in (flags, flags[::-1])
    ]
    assert [job.wait().output for job in jobs] == ["", ""]


def _threads(rt):
    return torch.get_num_threads()


def test_threads_are_the_ranks_share_unless_given():
    share = max(1, int(min(len(cores.physical_cores(cores.allowed_cpus())), cores.cpu_quota()) // 2))
    assert harness.run_ranks(_threads, 2, env={"OMP_NUM_THREADS": None}) == [share, share]
    assert harness.run_ranks(_threads, 1, threads=3) == [3]


def test_cores_are_shared_out():
    hyperthreaded = [[core, core + 8] for core in range(8)]
    assert cores.share_cores(hyperthreaded, ["all"] * 4, 1, 64) == ([2, 3, 10, 11], 2)
    assert cores.share_cores(hyperthreaded, ["all"] * 2, 0, 2)[1] == 1  # docker run --cpus 2
    assert cores.share_cores(hyperthreaded[:2], ["bound", "elsewhere"], 0, 64) == ([0, 1, 8, 9], 2)
    assert cores.share_cores(hyperthreaded, ["all"] * 16, 9, 64) == ([], 1)


TORCHRUN = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}
SBATCH = {"SLURM_JOB_ID": 1, "SLURM_PROCID": 0, "SLURM_NTASKS": 7, "SLURM_LOCALID": 0}
SRUN = SBATCH | {
    "SLURM_PROCID": 6,
    "SLURM_STEP_NUM_TASKS": 7,
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_NODEID": 3,
}
SHELL = SRUN | {"SLURM_PTY_PORT": 1, "SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": n for name, n in (("RANK", 5), ("SIZE", 6), ("LOCAL_RANK", 2), ("LOCAL_SIZE", 3))
}
HYDRA = {"PMI_RANK": 2, "PMI_SIZE": 4, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 2}
PALS = {"PALS_RANKID": 13, "PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 12, "PBS_NODEFILE": "nodes"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("single", 0, 1, 0, 1)),
        (SBATCH, ("single", 0, 1, 0, 1)),
        (SRUN, ("slurm", 6, 7, 0, 1)),
        (SRUN | {"PMI_RANK": 6, "PMI_SIZE": 7}, ("slurm", 6, 7, 0, 1)),
        (SRUN | {"SLURM_PTY_PORT": 1}, ("slurm", 6, 7, 0, 1)),
        (SHELL, ("single", 0, 1, 0, 1)),
        (SHELL | {"PALS_RANKID": 0, "PMI_RANK": 0, "PMI_SIZE": 7}, ("single", 0, 1, 0, 1)),
        (SHELL | PALS, ("pals", 13, 24, 1, 12)),
        (SHELL | HYDRA, ("hydra", 2, 4, 0, 2)),
        (SRUN | {"PALS_RANKID": 6, "PALS_LOCAL_RANKID": 0, "PMI_RANK": 6, "PMI_SIZE": 7}, ("slurm", 6, 7, 0, 1)),
        (SBATCH | PALS, ("pals", 13, 24, 1, 12)),
        (SRUN | TORCHRUN, ("torchrun", 3, 4, 1, 2)),
        (HYDRA | TORCHRUN, ("torchrun", 3, 4, 1, 2)),
        (SRUN | OPEN_MPI, ("openmpi", 5, 6, 2, 3)),
        (SRUN | HYDRA, ("hydra", 2, 4, 0, 2)),
        (PALS, ("pals", 13, 24, 1, 12)),
    ],
)
def test_the_innermost_launcher_places_a_rank(monkeypatch, tmp_path, variables, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nodes").write_text("x1\nx1\nx2\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    place = find_placement()
    assert (place.launcher, place.rank, place.world_size, place.local_rank, place.local_size) == expected


def _placed_in_a_session(terminal, typed):
    """The harness has made this process lead a session, as slurmstepd does with a task."""
    if terminal:
        _, tty = os.openpty()
        os.close(os.open(os.ttyname(tty), os.O_RDWR))  # The first that a leader opens becomes the session's.
    if typed:
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        os.setpgid(0, 0)
    print(find_placement().launcher, flush=True)
    os._exit(0)


@pytest.mark.parametrize(
    ("terminal", "typed", "launcher"),
    [(False, False, "slurm"), (True, False, "slurm"), (True, True, "single")],
    ids=["srun from a salloc shell", "srun --pty python", "python in srun --pty bash"],
)
def test_task_0_is_told_from_a_command_in_slurms_shell(terminal, typed, launcher):
    env = SRUN | {"SLURM_PROCID": 0, "SLURM_NODEID": 0, "SLURM_PTY_PORT": 1}
    assert harness.start_call(_placed_in_a_session, terminal, typed, env=env).wait().stdout == f"{launcher}\n"


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"spawn": 1025}, "--spawn"),
        ({"timeout": 1e10}, "--timeout"),
        ({"timeout": float("nan")}, "--timeout"),
        ({"timeout": "a minute"}, "--timeout"),
        ({"timeout": 0.5}, "--timeout"),
        ({"seed": -1}, "--seed"),
        ({"seed": 2**64}, "--seed"),
        ({"threads": 10**6}, "--threads"),
    ],
)
def test_a_number_beyond_its_limit_is_refused(capsys, options, flag):
    with pytest.raises(SystemExit) as stop:
        devkit.launch(describe, **options)
    assert stop.value.code == 2 and capsys.readouterr().err.startswith(f"error: {flag} is ")


def test_the_largest_timeout_and_seed_work():
    assert harness.run_ranks(describe, 2, launch_timeout=1e9, seed=2**64 - 1)[1][-1] == 3


def _launch_on_one_device(allows_sharing, **options):
    CpuBackend.device_count = lambda self: 1
    if allows_sharing:
        CpuBackend.sharing_obstacle = lambda self, collective: None
    devkit.launch(_print_sharing, backend="cpu", spawn=2, **options)


def _print_sharing(rt):
    rt.print(rt.gather(rt.job.placement.shares_device))


@pytest.mark.parametrize(
    ("allows_sharing", "share_device", "status", "said"),
    [
        (True, True, 0, "[True, True]"),
        (True, False, 2, "rehearse the layout with share_device=True"),
        (False, True, 2, "share_device=True cannot run here"),
    ],
)
def test_ranks_share_a_device_only_when_asked_and_able(allows_sharing, share_device, status, said):
    result = harness.start_call(_launch_on_one_device, allows_sharing, share_device=share_device).wait()
    assert result.returncode == status and said in result.output, result.output


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,n[001-003,007]", "a"), ("n[007-009,012],m1", "n007"), ("r[1-2]n[03,05]", "r1n03")]
)
def test_the_first_node_of_a_compressed_list(nodes, first):
    assert slurm.first_node(nodes) == first


def _print_description(rt):
    print(*describe(rt))


def _start_as_pals(tmp_path, rank, **options):
    (tmp_path / "nodes").write_text("127.0.0.1\nlocalhost\n")
    env = {"PALS_RANKID": rank, "PALS_LOCAL_RANKID": 0, "PALS_LOCAL_SIZE": 1, "PALS_APID": tmp_path, "HOME": tmp_path}
    env["PBS_NODEFILE"] = tmp_path / "nodes"
    return harness.start_call(devkit.launch, _print_description, backend="cpu", env=env, cwd=tmp_path, **options)


def test_ranks_that_pals_starts_find_each_other_without_an_address(tmp_path):
    jobs = [_start_as_pals(tmp_path, rank) for rank in (1, 0)]
    assert [job.wait().output for job in jobs] == ["pals 1 2 0 1 3\n", "pals 0 2 0 1 3\n"]
    assert os.listdir(tmp_path) == ["nodes"]


def test_spawn_inside_a_launcher_is_refused_once(tmp_path):
    results = [job.wait() for job in [_start_as_pals(tmp_path, rank, spawn=2) for rank in (0, 1)]]
    assert [result.returncode for result in results] == [2, 2]
    assert "".join(result.output for result in results).count("Drop spawn=") == 1


@pytest.mark.slow
def test_a_loop_of_your_own_learns_alike_on_any_number_of_ranks_without_transformers():
    def losses(*flags):
        command = [sys.executable, "-X", "importtime", harness.ROOT / "examples" / "own_loop.py", "--backend", "cpu"]
        result = harness.run_command([*command, "--precision", "fp32", *flags])
        assert " transformers" not in result.stderr and " datasets" not in result.stderr
        return [float(line.split()[-1]) for line in result.stdout.splitlines()]

    one = losses()
    assert one[-1] < 0.3 and losses("--spawn", 3) == pytest.approx(one, abs=1e-3)


def test_the_watchdog_reads_the_threads_frames_with_the_collector_off(monkeypatch):
    """A collection inside that call deadlocks some releases of Python 3.11, and no watchdog is left to say so."""
    frames, seen = sys._current_frames, []
    monkeypatch.setattr(sys, "_current_frames", lambda: seen.append(gc.isenabled()) or frames())
    assert "test_launch.py" in heartbeat.place_of(threading.get_ident())
    assert seen == [False] and gc.isenabled()


@pytest.mark.parametrize("look", [heartbeat.place_of, heartbeat.instructions_of, heartbeat.is_in_collective])
def test_a_look_at_the_main_thread_keeps_none_of_its_tensors_alive(look):
    def work():
        tensor = torch.zeros(1)
        watchdog = threading.Thread(target=look, args=(threading.get_ident(),))
        watchdog.start()
        watchdog.join()
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert work()() is None
    finally:
        gc.enable()
