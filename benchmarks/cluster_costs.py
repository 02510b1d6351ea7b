"""Counts what devkit's own coordination costs each rank: store operations, sockets and bytes. Linux only.

Real CPU ranks train a minute model on loopback, started as a cluster's launcher starts them, so that rank 0 holds the
store. The training collective's traffic is left out: it is the vendor's, and grows with the model. Asking the store
the same question again while waiting counts once, so the figures do not depend on how busy the machine is.
"""

import gc
import json
import multiprocessing
import os
import resource
import socket
import struct
import sys
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import devkit
from devkit.config.flags import Parser
from devkit.launchers.gloo_tree import Tree
from devkit.launchers.store import LOOPBACK, Channel

FILE_LIMIT = 256
MODEL = ("hidden_size=16", "intermediate_size=32", "num_hidden_layers=2", "vocab_size=67")
PLAIN_STEP, SAVED_STEP, STALLED_STEP = 3, 4, 5
_PRELOAD = ("devkit.run.run", "devkit.lm.build.prepare", "torch._dynamo", "transformers.models.llama.modeling_llama")
_TCP_BYTES = struct.Struct("120xQQ")  # bytes_acked and bytes_received of Linux's tcp_info


class Meter:
    """One rank's counts. The watchdog's are kept apart, beat by beat, since it works by the clock."""

    def __init__(self) -> None:
        self.phases: dict[str, Counter[str]] = {}
        self._store: Counter[str] = Counter()
        self._asked: set[tuple[str, str]] = set()
        self._beats: list[Counter[str]] = [Counter()]
        self._watchdog_thread: int | None = None
        self._tree_sockets: set[int] = set()
        self._tree_bytes = 0

    def install(self) -> None:
        meter, connect, plant = self, Channel.__init__, Tree.__init__

        def counted_channel(channel: Channel, *args: Any) -> None:
            connect(channel, *args)
            vars(channel)["_store"] = _CountedStore(channel._store, meter)

        def counted_tree(tree: Tree, *args: Any) -> None:
            before = _sockets(of_store=False)
            plant(tree, *args)
            meter._tree_sockets |= _sockets(of_store=False) - before

        Channel.__init__, Tree.__init__ = counted_channel, counted_tree  # type: ignore[assignment,method-assign]

    def count(self, operation: str, key: str, size: int) -> None:
        if operation == "set" and key.startswith("heartbeat/"):
            self._watchdog_thread = threading.get_ident()
            self._beats.append(Counter())
        if threading.get_ident() == self._watchdog_thread:
            self._beats[-1].update(operations=1, bytes=size)
        elif (operation, key) not in self._asked:
            self._asked.add((operation, key))
            self._store.update(operations=1, bytes=size)

    def end_phase(self, name: str) -> None:
        total = sum(map(_bytes_through, self._tree_sockets))
        self.phases[name] = self._store + Counter(bytes=total - self._tree_bytes, sockets=self._socket_count())
        self._store, self._tree_bytes = Counter(), total

    def end_beats(self, name: str) -> None:
        """The costliest beat since the last call."""
        beats, self._beats = self._beats, [Counter()]
        sockets = Counter(sockets=self._socket_count())
        self.phases[name] = max(beats, key=lambda beat: beat["bytes"]) + sockets

    def _socket_count(self) -> int:
        return len(self._tree_sockets | _sockets(of_store=True))


class _CountedStore:
    def __init__(self, store: Any, meter: Meter) -> None:
        self._store, self._meter = store, meter

    def __getattr__(self, operation: str) -> Any:
        def call(key: Any, *args: Any) -> Any:
            result = getattr(self._store, operation)(key, *args)
            self._meter.count(operation, str(key), _size([key, *args, result]))
            return result

        return call


def _size(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    if isinstance(value, str | bytes):
        return len(value)
    return 0 if value is None else 8


def _sockets(of_store: bool) -> set[int]:
    port = int(os.environ["MASTER_PORT"])
    links = psutil.Process().net_connections("tcp")
    return {link.fd for link in links if (port in (link.laddr.port, link.raddr and link.raddr.port)) == of_store}


def _bytes_through(descriptor: int) -> int:
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        return sum(_TCP_BYTES.unpack(link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_BYTES.size)))
    return 0


def train(meter: Meter, folder: Path, rt: devkit.Runtime, settings: devkit.Settings) -> None:
    def leave_counts(reason: Any) -> None:
        meter.end_beats("the beat that ends a stall")
        (folder / f"{rt.rank}.json").write_text(json.dumps({"cause": reason.cause, "phases": meter.phases}))

    rt.job.cpu_collectives.on_abort(leave_counts)
    with devkit.Run(rt, settings) as run:
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = devkit.build_optimizer(model, run.settings)
        for batch in run.batches(model, optimizer):
            if batch.step == 1:
                meter.end_phase("start-up")
            elif batch.step == PLAIN_STEP:
                meter.end_phase("")
            elif batch.step == SAVED_STEP:
                meter.end_phase("a step with a log line")
            elif batch.step == STALLED_STEP:
                for thread in threading.enumerate():
                    if thread.name == "checkpoint":
                        thread.join()
                meter.end_phase("the same, with the first save")
                meter.end_beats("a watchdog beat")
                if rt.rank == rt.world_size - 1:
                    threading.Event().wait()
            loss = model.forward_backward(batch)
            run.report(loss=loss, grad_norm=rt.step(optimizer), lr=0.0)


def run_rank(rank: int, ranks: int, port: int, folder: Path, timeout: float) -> None:
    numbers = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({name: str(number) for name, number in numbers.items()}, MASTER_ADDR=LOOPBACK)
    with (folder / "log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    (meter := Meter()).install()
    flags = [
        *("--backend", "cpu", "--threads", 1, "--precision", "fp32", "--model-set", *MODEL, "--timeout", timeout),
        *("--data", folder / "tokens.bin", "--token-dtype", "uint16", "--seq-len", 8, "--batch-size", ranks),
        *("--steps", 100, "--log-every", 1, "--save-every", SAVED_STEP, "--out", folder / "run"),
    ]
    devkit.launch_recipe(partial(train, meter, folder), [str(flag) for flag in flags])


def count(ranks: int, timeout: float) -> list[dict[str, dict[str, int]]]:
    """Each rank's counts, by phase."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        np.random.default_rng(0).integers(0, 67, 10**5).astype("uint16").tofile(folder / "tokens.bin")
        processes = [fork.Process(target=run_rank, args=(rank, ranks, port, folder, timeout)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(10 * timeout)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
        results = [json.loads(path.read_text()) for rank in range(ranks) if (path := folder / f"{rank}.json").exists()]
        expected = f"rank {ranks - 1} kept the others waiting in step {STALLED_STEP}"
        if len(results) < ranks or not results[0]["cause"].startswith(expected):
            sys.exit(f"The job of {ranks} ranks did not end at its planted stall:\n{(folder / 'log').read_text()}")
    return [result["phases"] for result in results]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--timeout", type=float, default=60, help="which is also how long each stall lasts")
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (FILE_LIMIT, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    for module in _PRELOAD:  # Once, and shared by all the ranks.
        import_module(module)
    gc.freeze()
    print(
        "Store operations / sockets / bytes\n\n| Ranks | For | Rank 0 | The most on another rank |\n" + "|---" * 4 + "|"
    )
    for ranks in flags.ranks:
        first, *others = count(ranks, flags.timeout)
        for phase in filter(None, first):
            cells = [
                " / ".join(
                    f"{max(own[phase].get(kind, 0) for own in group):,}" for kind in ("operations", "sockets", "bytes")
                )
                for group in ([first], others)
            ]
            print(f"| {ranks} | {phase} | {cells[0]} | {cells[1]} |", flush=True)


if __name__ == "__main__":
    main()
