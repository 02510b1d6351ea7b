"""Reads from the ranks' pulses why a job has stalled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from devkit.launchers.exit_reason import IF_KILLED, Verdict
from devkit.launchers.heartbeat import Pulse
from devkit.launchers.store import Channel, name_ranks, poll


def blame_silent(pulses: Mapping[int, Pulse]) -> Verdict:
    hosts = ", ".join(sorted({pulse.process[0] for pulse in pulses.values()})[:8])
    cause = f"{name_ranks(sorted(pulses))} (on {hosts}) stopped answering: dead, frozen or cut off. {IF_KILLED}"
    return Verdict(1, cause, silent_ranks=sorted(pulses))


def blame_stall(pulses: Mapping[int, Pulse], waiting: Iterable[int], world_size: int) -> Verdict | None:
    """None where the ranks are merely slow together."""
    if ranks := find_stragglers(pulses, waiting):
        where = pulses[ranks[0]].whereabouts
        return Verdict(1, f"{name_ranks(ranks)} kept the others waiting {where}. If it is only slow, raise --timeout.")
    if len(pulses) == world_size and all(pulse.is_stuck for pulse in pulses.values()):
        earliest = min(pulses.values(), key=lambda pulse: pulse.step or 0)
        return Verdict(
            1,
            f"the job hangs {earliest.whereabouts}: all {world_size} ranks wait for a collective or a device that does "
            "not answer. Check them with `devkit doctor`. If it is only slow, raise --timeout.",
        )
    return None


def roll_call(channel: Channel, seconds: float, timed_out: bool) -> Verdict | None:
    """After a collective has failed on this rank: which rank is at fault, if one is."""
    silent = Pulse.read_all(channel)

    def all_answered() -> bool:
        for rank, pulse in Pulse.read_all(channel).items():
            if silent.get(rank, pulse) != pulse:
                del silent[rank]
        return not silent

    # A rank that was alive a moment ago may have a pulse on its way, so the wait counts from here.
    poll(lambda: Verdict.read(channel) or all_answered(), seconds, channel.longest_pause)
    if silent:
        return blame_silent(silent)
    return blame_stall(Pulse.read_all(channel), [channel.rank], channel.world_size) if timed_out else None


def find_stragglers(pulses: Mapping[int, Pulse], waiting: Iterable[int]) -> list[int]:
    """The ranks that those waiting wait for, directly or through others, and that themselves wait for nobody."""
    unreached: dict[str, list[tuple[int, int]]] = defaultdict(list)  # by group, the rank furthest behind last
    for rank, pulse in pulses.items():
        for group, count in pulse.collectives.items():
            unreached[group].append((count, rank))
    for members in unreached.values():
        members.sort(reverse=True)
    fewest = {group: members[-1][0] for group, members in unreached.items()}

    awaited: set[int] = set()
    queue = [rank for rank in waiting if rank in pulses]
    for rank in queue:
        for group, count in pulses[rank].collectives.items():
            while unreached[group] and unreached[group][-1][0] < count:
                _, behind = unreached[group].pop()
                if behind not in awaited:
                    awaited.add(behind)
                    queue.append(behind)
    return sorted(
        rank for rank in awaited if all(count == fewest[group] for group, count in pulses[rank].collectives.items())
    )
