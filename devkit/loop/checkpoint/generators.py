"""The random generators of torch, Python and NumPy: stored, and restored on any number of ranks."""

import json
import random
from typing import Any

import numpy as np
import torch

from backends.base import Backend
from devkit.core.seeds import derive_seed, seed_host_generators
from devkit.loop.checkpoint.entries import Stateful
from devkit.loop.checkpoint.storage import TensorReader
from devkit.runtime.runtime import Runtime


def _as_tensor(state: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(state, default=np.ndarray.tolist).encode()), dtype=torch.uint8)


def _set_python(state: torch.Tensor) -> None:
    version, numbers, spare = json.loads(state.numpy().tobytes())
    random.setstate((version, tuple(numbers), spare))


def _generators(backend: Backend) -> dict[str, Stateful]:
    return {
        "host": Stateful(torch.get_rng_state, torch.set_rng_state),
        "device": Stateful(backend.rng_state, backend.set_rng_state),
        "python": Stateful(lambda: _as_tensor(random.getstate()), _set_python),
        "numpy": Stateful(
            lambda: _as_tensor(np.random.get_state(legacy=False)),
            lambda state: np.random.set_state(json.loads(state.numpy().tobytes())),
        ),
    }


def _entry(rank: int, name: str) -> str:
    return f"rng.{rank}.{name}"  # DCP keeps a single copy of a name that several ranks write.


def collect_generators(rt: Runtime) -> dict[str, torch.Tensor]:
    return {_entry(rt.rank, name): generator.state_dict() for name, generator in _generators(rt.backend).items()}


def restore_generators(rt: Runtime, reader: TensorReader, manifest: dict[str, Any]) -> None:
    """Give each rank the streams that it had. A new rank joins those that all ranks share, or gets its own."""
    generators = {name: each for name, each in _generators(rt.backend).items() if _entry(0, name) in reader.entries}
    saved_ranks = manifest["world_size"]
    shared = set()
    # Tensor-parallel ranks must draw alike, and others must not.
    has_other_tp = bool(rt.prepared) and (manifest.get("layout") or {}).get("tp", 1) != rt.data_group.tp
    keeps_own = rt.rank < saved_ranks and not has_other_tp
    if rt.world_size > saved_ranks or has_other_tp:
        for name, generator in generators.items():
            first, last = (reader.read(_entry(rank, name)) for rank in (0, saved_ranks - 1))
            # One rank cannot show whether the program means its ranks to draw alike. The new ones can.
            alike_now = rt.job.cpu_collectives.is_same(generator.state_dict().numpy().tobytes())
            if alike_now and torch.equal(first, last):
                shared.add(name)
    is_same_device = manifest["backend"]["name"] == rt.backend.name
    if not keeps_own or not is_same_device:
        # Otherwise it would draw step 1's numbers again.
        seed = derive_seed(rt.seed, "resumed", manifest["step"], rt.data_group.rank)
        seed_host_generators(seed)
        rt.backend.seed(seed)
    for name, generator in generators.items():
        rank = 0 if name in shared else rt.rank
        if (keeps_own or name in shared) and (is_same_device or name != "device"):
            generator.load_state_dict(reader.read(_entry(rank, name)))
