"""Reads from the ranks' heartbeats why a job has stalled."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from devkit.core.errors import option
from devkit.launchers.exit_reason import ExitReason, if_killed
from devkit.launchers.store import Channel, name_ranks, poll
from devkit.launchers.watch.heartbeat import Heartbeat


def diagnose_silence(heartbeats: Mapping[int, Heartbeat]) -> ExitReason:
    hosts = ", ".join(sorted({heartbeat.process[0] for heartbeat in heartbeats.values()})[:8])
    cause = f"{name_ranks(sorted(heartbeats))} (on {hosts}) stopped answering: dead, frozen or cut off. {if_killed()}"
    return ExitReason(1, cause, silent_ranks=sorted(heartbeats), rank=min(heartbeats), is_hardware=True)


def waits_in_batch_norm(own: Heartbeat, other: Heartbeat) -> bool:
    """Whether another rank has passed this one's batch norm by, and waits for it elsewhere. No timeout will help."""
    return own.batch_norms > other.batch_norms and own.collectives["cpu"] < other.collectives["cpu"]


def diagnose_stall(heartbeats: Mapping[int, Heartbeat], waiting: Iterable[int], world_size: int) -> ExitReason | None:
    """None where the ranks are merely slow together."""
    if_slow = f"If it is only slow, raise {option('timeout')}."
    waiting, most = list(waiting), max((heartbeat.batch_norms for heartbeat in heartbeats.values()), default=0)
    ahead = sorted(rank for rank, heartbeat in heartbeats.items() if heartbeat.batch_norms == most)
    alone = ""
    if len(ahead) < len(heartbeats) and set(ahead) & set(waiting):
        alone = (
            f"Only {name_ranks(ahead)} ran a batch norm in training mode, which needs every rank: call model.eval() "
            "before fewer run the model. "
        )
    if ranks := find_stragglers(heartbeats, waiting):
        where = heartbeats[ranks[0]].whereabouts
        cause = f"{name_ranks(ranks)} kept the others waiting {where}. {alone}{if_slow}"
        return ExitReason(1, cause, rank=ranks[0], is_hardware=True)
    if alone:  # The others wait too, in another collective.
        return ExitReason(1, f"the ranks wait for each other. {alone.strip()}")
    if len(heartbeats) == world_size and all(heartbeat.is_stuck for heartbeat in heartbeats.values()):
        earliest = min(heartbeats.values(), key=lambda heartbeat: heartbeat.step or 0)
        return ExitReason(
            1,
            f"the job hangs {earliest.whereabouts}: all {world_size} ranks wait for a collective or a device that does "
            f"not answer. Check them with `devkit doctor`. {if_slow}",
            is_hardware=True,
        )
    return None


def roll_call(channel: Channel, seconds: float, timed_out: bool) -> ExitReason | None:
    """After a collective has failed on this rank: which rank is at fault, if one is."""
    silent = Heartbeat.read_all(channel)

    def all_answered() -> bool:
        for rank, heartbeat in Heartbeat.read_all(channel).items():
            if silent.get(rank, heartbeat) != heartbeat:
                del silent[rank]
        return not silent

    # A rank that was alive a moment ago may have a heartbeat on its way, so the wait counts from here.
    poll(lambda: ExitReason.read(channel) or all_answered(), seconds, channel.longest_pause)
    if silent:
        return diagnose_silence(silent)
    return diagnose_stall(Heartbeat.read_all(channel), [channel.rank], channel.world_size) if timed_out else None


def find_stragglers(heartbeats: Mapping[int, Heartbeat], waiting: Iterable[int]) -> list[int]:
    """The ranks that those waiting wait for, directly or through others, and that themselves wait for nobody."""
    unreached: dict[str, list[tuple[int, int]]] = defaultdict(list)  # by group, the rank furthest behind last
    for rank, heartbeat in heartbeats.items():
        for group, count in heartbeat.collectives.items():
            unreached[group].append((count, rank))
    for members in unreached.values():
        members.sort(reverse=True)
    fewest = {group: members[-1][0] for group, members in unreached.items()}

    awaited: set[int] = set()
    queue = [rank for rank in waiting if rank in heartbeats]
    for rank in queue:
        for group, count in heartbeats[rank].collectives.items():
            while unreached[group] and unreached[group][-1][0] < count:
                _, behind = unreached[group].pop()
                if behind not in awaited:
                    awaited.add(behind)
                    queue.append(behind)
    return sorted(
        rank for rank in awaited if all(count == fewest[group] for group, count in heartbeats[rank].collectives.items())
    )
