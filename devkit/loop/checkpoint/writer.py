"""Saves checkpoints in the background. Training waits only while its state is copied to the host."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

import torch

from devkit.core import durable
from devkit.core.errors import DeviceFailure, Failure, option
from devkit.launchers.cpu_collectives import first_problem
from devkit.launchers.store import StoreLost
from devkit.loop.checkpoint.folder import UNSENT, checkpoint_path, list_checkpoints, prune
from devkit.loop.checkpoint.lock import FolderLost
from devkit.loop.checkpoint.manifest import METADATA, describe_file, is_shared, write_manifest
from devkit.loop.checkpoint.replicas import find_divergence
from devkit.loop.checkpoint.staging import Staging
from devkit.loop.checkpoint.state import Snapshot, TrainingState, Values
from devkit.loop.checkpoint.storage import Piece, Written, write_index, write_pieces, write_shared
from devkit.runtime.runtime import Runtime

_Key = tuple[str, torch.Size]  # a piece's name and offsets


class Outbox(Protocol):
    """What takes checkpoints on to a bucket, from disks that the ranks need not share."""

    leads_disk: bool  # whether this is the lowest rank that sees its disk

    def send(self, step: int, files: list[str], keep: int, best_step: int | None, since: float) -> None:
        """Start to send this rank's files. `since` is when the save began."""


class Writer:
    """The background saver of one rank. All ranks make the same calls, and one save at most is under way."""

    def __init__(
        self,
        rt: Runtime,
        state: TrainingState,
        folder: Path,
        keep: int,
        model_files: dict[str, bytes],
        on_saved: Callable[[int, float, float], None],
        bucket: Outbox | None,
    ) -> None:
        """`on_saved` is given the step of each published checkpoint, its seconds, and those that training stalled."""
        self._rt, self._state, self._folder, self._keep = rt, state, folder, keep
        self._model_files, self._on_saved, self._bucket = model_files, on_saved, bucket
        self._collectives = rt.job.cpu_collectives.another()  # for the thread
        self._staging = Staging(rt.backend.pin_memory)
        self._thread: threading.Thread | None = None
        self._outcome: tuple[int, float] | BaseException
        self._stall = 0.0
        self._held: list[str] = []
        self._own: set[str] = set()
        self._digest = state.begin()  # of the state as the newest checkpoint holds it
        self._frozen: tuple[dict[str, int], list[Written]] = {}, []  # this rank's checksums, and where they lie

    def save(self, manifest: dict[str, Any], replaces: bool) -> None:
        """Copy the state as it is now, and start to write it. `replaces` says that its step was saved before."""
        asked = time.monotonic()
        self.wait(is_stall=False)
        started, step = time.monotonic(), manifest["step"]
        snapshot = self._state.collect()
        if divergence := find_divergence(self._rt.job.cpu_collectives, snapshot.copies):
            raise DeviceFailure(
                f"After step {step}, {divergence[0]}, so no checkpoint was written. {self._what_is_left()} Either a "
                "device is faulty, or the program changes weights differently on different ranks.",
                rank=divergence[1],
            )
        own = self._share_of(snapshot.pieces)
        frozen = {name: snapshot.frozen[name] for name in own if name in snapshot.frozen}
        to_copy = [name for name in own if name not in frozen or frozen != self._frozen[0]]
        copies = self._staging.copy({name: snapshot.pieces[name] for name in to_copy})
        self._rt.backend.synchronize()
        # No two saves stage in one folder, and in a bucket none overwrites another's shards.
        self._digest, self._mark = snapshot.digest, self._rt.broadcast(secrets.token_hex(4))
        arguments = (replace(snapshot, pieces=copies, frozen=frozen), manifest, started, replaces)
        self._thread = threading.Thread(target=self._work, args=arguments, name="checkpoint", daemon=True)
        self._stall = time.monotonic() - asked
        self._thread.start()

    def is_current(self) -> bool:
        """Whether the state is, on every rank, what was last saved or loaded."""
        return not self._rt.job.cpu_collectives.any(self._state.digest() != self._digest)

    def poll(self) -> None:
        """Report a save that has ended, or raise its error. Does not wait."""
        if self._thread is None or self._thread.is_alive():
            return
        self._thread = None
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        self._on_saved(*self._outcome, self._stall)

    def wait(self, is_stall: bool = True) -> None:
        """Return once the last save is published. `is_stall` charges the wait to that save."""
        with self._rt.job.cpu_collectives.watchdog.suspended():  # The thread's own collectives time out.
            since = time.monotonic()
            if self._thread is not None:
                self._thread.join()
            self._stall += (time.monotonic() - since) * is_stall
            self.poll()

    def salvage(self, seconds: float) -> None:
        """Give the save under way time to be published, after an error that may be this rank's alone."""
        if self._thread is not None:
            self._thread.join(seconds)

    def _share_of(self, pieces: Mapping[str, Piece]) -> list[str]:
        """The names of the pieces that this rank writes. Of the ranks that hold the same piece, only one does."""
        held = [name for name, piece in pieces.items() if piece.data.numel() or not piece.whole.numel()]
        collectives = self._rt.job.cpu_collectives
        if collectives.any(held != self._held):
            sizes = {(name, pieces[name].offsets): pieces[name].data.nbytes for name in held}
            offers = collectives.gather_to_main(sizes)
            share = collectives.scatter(share_out(offers) if offers else None)
            self._held, self._own = held, {name for name, _ in share}
        return [name for name in held if name in self._own]

    # From here on: the background thread

    def _work(self, snapshot: Snapshot, manifest: dict[str, Any], since: float, replaces: bool) -> None:
        path = checkpoint_path(self._folder, manifest["step"])
        staged = path.with_name(f"{durable.PARTIAL}{path.name}-{self._mark}")
        best_step = manifest.get("best", {}).get("step")
        if self._bucket and replaces:  # The manifest alone then switches from the old files to the new.
            manifest = manifest | {"index": f"{METADATA}-{self._mark}"}
        try:
            self._require_finite(snapshot, manifest["step"])
            written = self._write(snapshot, staged)
            by_rank = self._collectives.gather_to_main((written, snapshot.values))
            error = self._publish(staged, path, manifest, by_rank) if by_rank else None
            if error := self._collectives.broadcast(error):
                durable.check_held(path)
                raise Failure(
                    f"The checkpoint of step {manifest['step']} could not be written to {path.parent}: {error}. "
                    f"{self._what_is_left()} Make room there, or lower {option('keep')}, and run the command again."
                )
            if self._bucket:
                if self._bucket.leads_disk and not self._rt.is_main:
                    durable.publish(staged, path, replaces_folder=True)
                self._collectives.barrier()
                files = [name for each in written if isinstance(each, Written) for name in each.files]
                self._bucket.send(manifest["step"], files, self._keep, best_step, since)
            elif self._rt.is_main:
                with suppress(OSError):  # The checkpoint is safe, and the next save prunes again.
                    prune(self._folder, self._keep, best_step)
            self._outcome = (manifest["step"], time.monotonic() - since)
        except BaseException as error:
            self._outcome = error
        # Rank 0 alone: another rank that has lost contact cannot know that the folder is not being published.
        if isinstance(self._outcome, BaseException) and self._rt.is_main:
            durable.erase(staged)
        if isinstance(self._outcome, Failure):
            with suppress(RuntimeError, StoreLost):
                self._collectives.barrier()  # No rank ends the job before the room is given back.

    def _require_finite(self, snapshot: Snapshot, step: int) -> None:
        checked = (name for name in snapshot.pieces if name in snapshot.trained)
        own = next((name for name in checked if not _is_finite(snapshot.pieces[name].data)), None)
        if found := first_problem(self._collectives, own):
            raise Failure(
                f"After step {step}, {found[1]} is not finite, so no checkpoint was written. {self._what_is_left()} "
                "Lower the learning rate, and run the command again."
            )

    def _write(self, snapshot: Snapshot, staged: Path) -> list[Written] | str:
        """What was written, or else what went wrong, which rank 0 must learn too."""
        pieces, frozen, rank = snapshot.pieces, snapshot.frozen, self._rt.rank
        try:
            durable.check_held(staged)
            if frozen != self._frozen[0]:
                self._frozen = frozen, [write_shared(pieces, frozen, staged)] if frozen else []
            label = f"{rank}_{self._mark}" if self._bucket else str(rank)
            names = [name for name in pieces if name not in frozen]
            return [write_pieces(pieces, names, staged, label), *self._frozen[1]]
        except (OSError, FolderLost) as error:
            return f"{durable.explain(error)}, on rank {rank}"

    def _publish(
        self, staged: Path, path: Path, manifest: dict[str, Any], by_rank: list[tuple[list[Written] | str, Values]]
    ) -> str | None:
        """Publish the checkpoint, on rank 0, once all ranks have written. Returns what went wrong, if anything did."""
        if errors := [outcome for outcome, _ in by_rank if isinstance(outcome, str)]:
            return errors[0]
        values = {name: value for _, held in by_rank for name, value in held.items()}
        saved_at = datetime.now(UTC).isoformat(timespec="seconds")
        try:
            durable.check_held(staged)
            files = write_index(
                [each for outcome, _ in by_rank for each in outcome if isinstance(each, Written)], staged
            )
            if index := manifest.get("index"):
                files[(staged / METADATA).rename(staged / index).name] = files.pop(METADATA)
            if self._bucket:
                (staged / UNSENT).touch()
            else:
                for name in filter(is_shared, files):
                    (staged / name).stat()  # Older checkpoints are about to go.
            for name, content in self._model_files.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
                files[name] = describe_file(staged / name)
            write_manifest(staged, manifest | {"saved_at": saved_at, "values": values, "files": files})
            durable.publish(staged, path, replaces_folder=True)
            durable.sync(self._folder)
        except (OSError, FolderLost) as error:
            return durable.explain(error)
        return None

    def _what_is_left(self) -> str:
        whole = list_checkpoints(self._folder)
        return f"{whole[-1]} is whole." if whole else "The run has no checkpoint yet."


def share_out(offers: list[dict[_Key, int]]) -> list[set[_Key]]:
    """The pieces that each rank takes, for even loads, given the size of each piece that each rank holds."""
    ranks_with: dict[_Key, list[int]] = {}
    for rank, sizes in enumerate(offers):
        for key in sizes:
            ranks_with.setdefault(key, []).append(rank)
    shares: list[set[_Key]] = [set() for _ in offers]
    loads = [0] * len(offers)
    for key in sorted(ranks_with, key=lambda key: (len(ranks_with[key]), -offers[ranks_with[key][0]][key])):
        rank = min(ranks_with[key], key=loads.__getitem__)
        shares[rank].add(key)
        loads[rank] += offers[rank][key]
    return shares


def _is_finite(tensor: torch.Tensor) -> bool:
    # The extremes carry any NaN, and need no temporary as large as the tensor.
    return not (tensor.is_floating_point() and tensor.numel()) or all(end.isfinite() for end in tensor.aminmax())
