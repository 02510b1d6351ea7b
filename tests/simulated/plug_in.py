"""The simulated backends, and the package metadata through which devkit finds them."""

import pytest

import devkit
from backends.cpu import CpuBackend
from simulated import collective, device
from simulated.memory import NAME

_COLLECTIVES = {group.NAME: group for group in (collective.Strict, collective.Wrong, collective.Hanging)}
needs_device = pytest.mark.skipif(not device.IS_SUPPORTED, reason="this torch cannot register a device from Python")


class StrictBackend(CpuBackend):
    """The CPU with the strict collective, which every supported torch can run."""

    name = "strict"
    collectives = tuple(_COLLECTIVES)

    def init_process_group(self, collective, *rest):
        _COLLECTIVES[collective].register(self.device_type)
        super().init_process_group(collective, *rest)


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
    write_package(
        folder, "simulated", "1", {NAME: f"{__name__}:SimulatedBackend", "strict": f"{__name__}:StrictBackend"}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
