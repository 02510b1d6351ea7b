"""Random streams named by what they are for, so that none depends on what was drawn before it."""

import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from backends.base import Backend

_MOST_TWISTS = 2000  # over a million draws


def derive_seed(*key: int | str) -> int:
    """A seed that depends on the key alone, on every machine and in every release."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def random_state_kept(backend: Backend) -> Iterator[None]:
    """A block whose draws leave no trace on the host's generator or the device's."""
    host_state, device_state = torch.get_rng_state(), backend.rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(host_state)
        backend.set_rng_state(device_state)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    """A block whose draws leave no trace on the generators of Python, NumPy and torch's host."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def seed_host_generators(seed: int) -> None:
    seed_python_and_numpy(seed)
    torch.default_generator.manual_seed(seed)


def digest_host_generators() -> int:
    """A number that changes whenever Python, NumPy or torch's host draws."""
    numpy_state = pickle.dumps(np.random.get_state(legacy=False))
    return hash((random.getstate(), numpy_state, torch.get_rng_state().numpy().tobytes()))


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


def branch_python_and_numpy(seed: int, branch: int) -> None:
    """Give each a stream of its own if it still follows from `seed`. One that the program has seeded stays shared."""
    python, numpy = random.Random(seed), np.random.RandomState(seed % 2**32)
    for _ in range(_MOST_TWISTS):  # A Mersenne Twister's words change only once for every 624 that it hands out.
        if python.getstate()[1][:-1] == random.getstate()[1][:-1]:
            random.seed(derive_seed(random.getrandbits(63), branch))
        if np.array_equal(*(each.get_state(legacy=False)["state"].get("key") for each in (numpy, np.random))):
            np.random.seed(derive_seed(int(np.random.randint(2**31)), branch) % 2**32)
        python.getrandbits(624 * 32)
        numpy.bytes(624 * 4)


def branch_random_state(backend: Backend, branch: int) -> int:
    """Give ranks that have drawn alike so far a stream each. Returns a seed that makes them agree again."""
    # Drawn from the host's generator, which activation checkpointing restores, so a recomputation branches alike.
    common_seed = int(torch.randint(2**62, ()))
    backend.seed(derive_seed(common_seed, branch))
    return common_seed
