"""Runs a function on oneCCL's ranks under each launcher. As a program, this file is one of those ranks."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import torch

import devkit
from tests.support import harness

LAUNCHERS = ("spawn", "torchrun", "intel-hydra", "mpich-hydra")
_spawn_ranks = harness.run_ranks


def command(launcher, ranks):
    """The start of a command line that runs `python -m` on each rank of this host, over loopback."""
    if launcher == "torchrun":
        address = ("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1")
        return [*harness.TORCHRUN, "--nproc-per-node", ranks, *address, "-m"]
    mpiexec = Path(os.environ["DEVKIT_ONECCL"], launcher.removesuffix("-hydra"), "bin", "mpiexec.hydra")
    address = ("-launcher", "fork", "-iface", "lo", "-hosts", "127.0.0.1")
    return [mpiexec, *address, "-n", ranks, sys.executable, "-m"]


def run_ranks(launcher, function, ranks, *args, timeout=harness.TIMEOUT, **options):
    """`harness.run_ranks` under a launcher."""
    if launcher == "spawn":
        return _spawn_ranks(function, ranks, *args, timeout=timeout, **options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args, options)))
        # The ranks of an MPI meet through a file in the home folder and the working one.
        line, env = [*command(launcher, ranks), __name__, folder], {"HOME": folder}
        result = harness.run_command(line, timeout=timeout, env=env, cwd=folder)
        if result.returncode:
            raise harness.RanksFailed(result)
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


def _keep_result(rt, folder, function, args):
    torch.save(function(rt, *args), folder / str(rt.rank))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    function, args, options = pickle.loads((folder / "call").read_bytes())
    devkit.launch(_keep_result, folder, function, args, **options)
