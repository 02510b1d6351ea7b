"""Dense peak TFLOP/s by device name. A device that is not listed has no peak, and so no MFU."""

import re

# 16-bit, then FP8. The first name that matches wins.
_PEAKS: dict[str, tuple[float, float | None]] = {
    "T4": (65, None),
    "A100": (312, None),
    "H100 PCIe": (756, 1513),
    "H100 NVL": (835, 1670),
    "H200 NVL": (835, 1670),
    "H100 80GB HBM3": (989, 1979),
    "H200": (989, 1979),
    "GH200": (989, 1979),
    "GB200": (2500, 5000),
    "B200": (2250, 4500),
    "L40S": (362, 733),
    "RTX 4090": (165, 330),
    "MI250X": (191.5, None),  # a card shows as two devices
    "MI300X": (1307, 2610),
}
# A slice of a GPU, or a slower part that shares a name.
_PARTIAL = ("MIG", "GRID", "Laptop", "4090 D")

# Operations per clock in one compute unit, and GHz. Counting units tells a Max 1550's tile from the card.
_INTEL_UNITS = {"Max 1550": (512, 1.3), "Max 1100": (512, 1.55), "B580": (256, 2.85), "A770": (128, 2.1)}


def _has_words(name: str, words: str) -> bool:
    # Whole words: an RTX A1000 is no A100.
    return re.search(rf"\b{re.escape(words)}\b", name, re.IGNORECASE) is not None


def cuda_peak(name: str, number_format: str) -> float | None:
    if any(_has_words(name, words) for words in _PARTIAL):
        return None
    half, fp8 = next((peaks for words, peaks in _PEAKS.items() if _has_words(name, words)), (None, None))
    return {"bf16": half, "fp16": half, "fp8": fp8}.get(number_format)


def intel_peak(name: str, compute_units: int) -> float | None:
    """The peak in bf16 and fp16."""
    for words, (operations, gigahertz) in _INTEL_UNITS.items():
        if _has_words(name, words):
            return compute_units * operations * gigahertz / 1000
    return None
