"""The limit on open files, which a large job outgrows on the process that holds its store."""

import resource
from contextlib import suppress

from devkit.core.errors import Refusal

_FEWEST_FOR_EACH_RANK = 3  # its connections to the store
_FEWEST_FOR_EACH_SPAWNED_RANK = 5  # and the two pipes through which its parent watches it
_AMPLE_FOR_EACH_RANK = 16  # On the CPU, each gloo group of the layout takes one more on every rank.


def raise_file_limit(ranks: int) -> None:
    """Not as far as it will go: some programs that a rank may start walk through every possible descriptor."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1024 + _AMPLE_FOR_EACH_RANK * ranks
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS allows less than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def require_files_for_store(ranks: int, *, spawned: bool) -> None:
    raise_file_limit(ranks)
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 64 + ranks * (_FEWEST_FOR_EACH_SPAWNED_RANK if spawned else _FEWEST_FOR_EACH_RANK)
    if limit != resource.RLIM_INFINITY and limit < needed:
        raise Refusal(
            f"{ranks:,} ranks need {needed:,} open files in one process, but the limit is {limit:,} (`ulimit -Hn`). "
            "Have it raised, or start fewer ranks."
        )
