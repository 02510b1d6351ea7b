"""A third-party backend. Its device is the CPU, so that it runs anywhere.

A real one names its own device type and collective. If torch has a module for that device, as it has for GPUs,
the defaults of `devkit.Backend` do what the second half of this class spells out.
"""

import resource

import torch

import devkit


class AcmeBackend(devkit.Backend):
    name = "acme"
    device_type = "cpu"
    collectives = ("gloo",)

    def environment(self, placement: devkit.Placement, collective: str) -> dict[str, str]:
        return {"ACME_LOCAL_RANK": str(placement.local_rank)}

    def fp8_support(self) -> devkit.Support:
        return devkit.Support("unavailable", "the Acme One has no FP8")

    # `compiles_by_default = True` would put runs on the tuned path. docs/reference/kernels.md has its other hooks.

    # What torch.cpu lacks

    def device_count(self) -> None:
        return None

    def activate(self, placement: devkit.Placement) -> None:
        self.device = torch.device("cpu")

    def device_name(self) -> str:
        return "Acme One"

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def rng_state(self) -> torch.Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor) -> None:
        torch.set_rng_state(state)

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def reset_peak_memory(self) -> None:
        pass
