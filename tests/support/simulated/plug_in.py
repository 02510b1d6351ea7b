"""The simulated backends, and the package metadata through which devkit finds them."""

import pytest
import torch

import devkit
from backends.cpu import CpuBackend
from devkit.lm.attention.sdpa import plain_attention
from tests.support.simulated import collective, device, graphs
from tests.support.simulated.memory import NAME

_COLLECTIVES = {group.NAME: group for group in (collective.Strict, collective.Wrong, collective.Hanging)}
needs_device = pytest.mark.skipif(not device.IS_SUPPORTED, reason="this torch cannot register a device from Python")


class StrictBackend(CpuBackend):
    """The CPU with the strict collective, which every supported torch can run."""

    name = "strict"
    collectives = tuple(_COLLECTIVES)

    def init_process_group(self, collective, *rest):
        _COLLECTIVES[collective].register(self.device_type)
        super().init_process_group(collective, *rest)


class TunedBackend(CpuBackend):
    """The CPU with an accelerator's defaults and hooks, so that the tuned path runs for real."""

    name = "tuned"
    compiles_by_default = True
    overlaps_collectives = True
    chunk_logits = devkit.Backend.chunk_logits
    tile_tokens = None

    def matmul(self, left, right):
        # What a GPU's matrix units do. Most CPUs are also ten times faster at it than at multiplying in 16 bits.
        return (left.float() @ right.float()).to(left.dtype)

    def add_product(self, total, left, right):
        total.addmm_(left.to(total.dtype), right.to(total.dtype))

    def multiplies_groups(self, dtype):
        return torch.__version__ >= "2.11"  # Before that, the CPU's kernel wants aligned storage.

    def attention_kernel(self, dtype, head_width):
        return plain_attention

    def tune_layers(self, model):
        pass

    def graph_obstacle(self):
        return None

    def capture(self, work):
        return graphs.capture(work)

    def seed(self, seed):
        graphs.refuse_while_recording("seed")
        super().seed(seed)


class SimulatedBackend(devkit.Backend):
    """Keeps the defaults of `Backend` wherever it can, so that they run too."""

    name = device_type = NAME
    collectives = ("ccl",)
    start_method = "forkserver"

    def unavailable_reason(self):
        return None

    def device_count(self):
        return None

    def activate(self, placement):
        device.install()
        super().activate(devkit.Placement())

    def init_process_group(self, collective, *rest):
        _COLLECTIVES[collective].register(self.device_type)
        super().init_process_group(collective, *rest)

    def fp8_support(self):
        return devkit.Support("emulated", "the simulated device rounds to FP8")


def write_package(folder, name, version, backends=None):
    """The metadata of an installed package, which counts once `folder` is on sys.path."""
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = [f"{backend} = {target}\n" for backend, target in (backends or {}).items()]
    (info / "entry_points.txt").write_text("".join(["[devkit.backends]\n", *lines]))


@pytest.fixture(scope="module")
def simulated_backends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    backends = (SimulatedBackend, StrictBackend, TunedBackend)
    write_package(folder, "simulated", "1", {kind.name: f"{__name__}:{kind.__name__}" for kind in backends})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
