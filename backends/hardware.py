"""What Linux knows of the GPUs, which tells a missing device from a missing driver where torch cannot."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path("/")
_GPU_CLASSES = ("0x03", "0x12")  # PCI's display controllers and processing accelerators
_INTEGRATED_SLOT = "0000:00:02.0"  # Intel's built-in graphics, which nearly every desktop has


@dataclass(frozen=True, kw_only=True)
class Vendor:
    name: str
    pci_id: str
    device_files: str  # a pattern for what the kernel driver creates
    masks: Sequence[str]  # environment variables that hide devices
    driver: str  # what to install

    def has_gpu(self) -> bool:
        for slot in (ROOT / "sys/bus/pci/devices").glob("*"):
            with suppress(OSError):
                vendor, kind = ((slot / file).read_text().strip() for file in ("vendor", "class"))
                integrated = (self.name, slot.name) == ("Intel", _INTEGRATED_SLOT)
                if vendor == self.pci_id and kind.startswith(_GPU_CLASSES) and not integrated:
                    return True
        return False

    def masks_in_force(self) -> str:
        return " ".join(f"{name}={os.environ[name]!r}" for name in self.masks if name in os.environ)

    def why_no_device(self, complaint: str = "") -> str:
        """Why a torch that was built for this vendor finds no GPU. `complaint` is torch's own warning."""
        files = sorted(ROOT.glob(self.device_files))
        under_wsl = (ROOT / "dev/dxg").exists()  # where the GPU is not on the PCI bus
        if not self.has_gpu() and not under_wsl:
            return (
                f"The device is missing: this machine shows no {self.name} GPU card. On a cluster, ask the scheduler "
                f"for a GPU node; for built-in graphics, install {self.driver}; otherwise use --backend cpu."
            )
        if not files and not under_wsl:
            return (
                f"The driver is missing: the machine has an {self.name} GPU but no /{self.device_files}. "
                f"Install {self.driver}. In a container, pass the GPU in."
            )
        if files and not any(os.access(file, os.R_OK | os.W_OK) for file in files):
            return f"You may not open {files[0]}. Join the group that owns it (often render), then log in again."
        if not complaint and (masks := self.masks_in_force()):
            return f"The device is hidden: torch finds no {self.name} GPU under {masks}. Unset or correct that."
        said = f" (torch says: {complaint})" if complaint else ""
        return f"The driver is too old for this torch, or incomplete{said}. Install or update {self.driver}."


def missing_build(build: str, has_gpu: bool, gpu: str) -> str:
    also = "" if has_gpu else f" The machine shows no {gpu} GPU card either; without one, use --backend cpu."
    return f"The build is missing: torch {torch.__version__} was built without {build}. {reinstall_hint(build)}{also}"


def reinstall_hint(build: str) -> str:
    return (
        "Run `pip install --force-reinstall torch --index-url TORCH_INDEX`, with the index that "
        f"https://pytorch.org/get-started/ gives for {build}."
    )


def warn_of_variables(suspects: Sequence[tuple[str, str, str]]) -> list[str]:
    """Each suspect is a variable, the value that deserves a warning, and what that value does."""
    return [
        f"{name}={value} {effect}. Unset it unless you need that."
        for name, value, effect in suspects
        if os.environ.get(name) == value
    ]
