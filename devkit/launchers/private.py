"""The private names of torch that the launchers need. A test names each."""

from contextlib import suppress
from typing import Any

import torch.distributed as dist


def collectives_started() -> dict[str, int]:
    """How many collectives this rank has started, by process group."""
    counts = {}
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    for group, name in list(names.items()):
        with suppress(Exception):  # Not every collective library keeps count.
            counts[name] = group._get_sequence_number_for_group()
    return counts
