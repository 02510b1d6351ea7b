"""Throughput, in the finest unit that the loop counts."""

from collections.abc import Mapping


class Speed:
    def __init__(
        self,
        devices: int,
        flops_per_token: float | None,
        peak_tflops: float | None,
        step: int,
        counts: Mapping[str, int],
    ) -> None:
        """`step` and `counts` are where this launch begins."""
        self._devices, self._flops_per_token, self._peak = devices, flops_per_token, peak_tflops
        self._at_start = self._at_last_line = {**counts, "steps": step}
        self._seconds_at_last_line = 0.0

    def since_last_line(self, seconds: float, step: int, counts: Mapping[str, int]) -> dict[str, float | None]:
        """The rates since the last call. `seconds` is the training time of this launch."""
        now, unit = {**counts, "steps": step}, _finest(counts)
        rate = (now[unit] - self._at_last_line.get(unit, 0)) / (seconds - self._seconds_at_last_line)
        self._at_last_line, self._seconds_at_last_line = now, seconds
        if unit != "tokens" or self._flops_per_token is None:
            return {f"{unit}_per_s": rate}
        tflops = rate * self._flops_per_token / self._devices / 1e12
        return {"tokens_per_s": rate, "tflops_per_device": tflops, "mfu": tflops / self._peak if self._peak else None}

    def summary(self, seconds: float, step: int, counts: Mapping[str, int]) -> list[str]:
        now, unit = {**counts, "steps": step}, _finest(counts)
        facts = [f"{now[unit]:,} {unit}"] if unit != "steps" else []
        if trained := now[unit] - self._at_start.get(unit, 0):
            facts.append(f"{trained / seconds:,.{2 if unit == 'steps' else 0}f} {unit}/s")
        return facts


def _finest(counts: Mapping[str, int]) -> str:
    return next((unit for unit in ("tokens", "samples") if unit in counts), "steps")
