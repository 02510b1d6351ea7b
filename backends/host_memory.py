"""The host's memory, as far as this process's control groups (a container's, or a Slurm job's) let it be used."""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
# The limit, what is used, and the part of that which is file cache and gives way on demand.
_CGROUP_V2 = (("memory.max", "memory.current"), ("active_file", "inactive_file"))
_CGROUP_V1 = (("memory.limit_in_bytes", "memory.usage_in_bytes"), ("total_active_file", "total_inactive_file"))


def total_bytes() -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(limit for limit, _ in _limits())])


def free_bytes() -> int | None:
    """The bytes that this process could still take, or None on a system without Linux's count of them."""
    try:
        available = _table(ROOT / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return None
    return max(0, min([available, *(limit - used for limit, used in _limits())]))


def control_groups(controller: str) -> Iterator[Path]:
    """The folder of each group, of cgroup v1 or v2, from this process's own up to the root."""
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (ROOT / "sys/fs/cgroup" / controllers / name for name in (group, *group.parents))


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each group that has a limit."""
    for folder, (files, cache_keys) in itertools.product(control_groups("memory"), (_CGROUP_V2, _CGROUP_V1)):
        with suppress(OSError, ValueError):  # A group without a limit has no such file, or says "max".
            limit, used = (int((folder / file).read_text()) for file in files)
            with suppress(OSError):
                used -= sum(_table(folder / "memory.stat").get(key, 0) for key in cache_keys)
            yield limit, used


def _table(file: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, file.read_text().splitlines())}
