"""Random streams named by what they are for, so that none depends on what was drawn before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from backends.base import Backend


def derive_seed(*key: int | str) -> int:
    """A seed that depends on the key alone, on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def random_state_kept(backend: Backend) -> Iterator[None]:
    """Whatever is drawn inside leaves no trace on the host's generator or the device's."""
    host_state, device_state = torch.get_rng_state(), backend.rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(host_state)
        backend.set_rng_state(device_state)


def branch_random_state(backend: Backend, branch: int) -> int:
    """Part ranks that have drawn the same numbers so far. Returns a seed that makes them agree again."""
    # Drawn from the host's generator, which activation checkpointing restores, so a recomputation branches alike.
    common_seed = int(torch.randint(2**62, ()))
    backend.seed(derive_seed(common_seed, branch))
    return common_seed
