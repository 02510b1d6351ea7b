"""Keeps a sick device out of the checkpoints: ranks that hold copies of the same weights must hold the same bits."""

from collections import Counter
from collections.abc import Mapping

from devkit.launchers.cpu_collectives import CpuCollectives
from devkit.launchers.store import name_ranks

Copies = Mapping[int, int]  # a rank's checksum of each set of weights, by a digest of which weights those are
Divergence = tuple[str, int | None]  # a clause that names the ranks, and the odd one if the others outvote it


def find_divergence(collectives: CpuCollectives, own: Copies) -> Divergence | None:
    """The ranks whose copies differ, if any do. All ranks call it together."""
    by_rank = collectives.gather_to_main(own)
    return collectives.broadcast(_describe(by_rank) if by_rank else None)


def _describe(by_rank: list[Copies]) -> Divergence | None:
    groups: dict[int, dict[int, int]] = {}
    for rank, copies in enumerate(by_rank):
        for weights, checksum in copies.items():
            groups.setdefault(weights, {})[rank] = checksum
    for checksums in groups.values():
        usual, count = Counter(checksums.values()).most_common(1)[0]
        if 2 * count <= len(checksums):
            return f"the weights of {name_ranks(list(checksums))} differ from each other", None
        if odd := [rank for rank, checksum in checksums.items() if checksum != usual]:
            return f"the weights of {name_ranks(odd)} differ from those of the other {count} replicas", odd[0]
    return None
