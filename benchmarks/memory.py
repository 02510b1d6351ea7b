"""Real CPU runs' memory: against `devkit plan`, as FSDP's ranks grow, and at start-up with --deferred-init.

Memory is the heap in use (glibc's mallinfo2), polled while the run goes, less what the process held before.
"""

import ctypes
import gc
import json
import multiprocessing
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import devkit
from devkit.config.layout import Layout
from devkit.core.quiet import silence_libraries
from devkit.data.batches import Feed
from devkit.data.sampling.rows import Windows
from devkit.models.config.spec import ModelSpec, resolve_config
from devkit.run.batch_shape import choose_shape
from devkit.run.memory.estimate import estimate_memory
from devkit.run.memory.model_profile import ModelProfile
from devkit.run.schedule import choose_schedule

MODEL = "hidden_size=512 intermediate_size=1792 num_hidden_layers=8 num_attention_heads=8 head_dim=64 vocab_size=16384"
COMMON = f"--model-set {MODEL} --precision fp32 --seq-len 256 --batch-size 8 --steps 2 --deferred-init"
UNTIED = "--model-set tie_word_embeddings=false"
GPU_LOSS = ", with the loss chunked as on a GPU"
CASES = {
    1: [
        "--micro-batch-size 4",
        f"--micro-batch-size 4 --precision bf16{GPU_LOSS}",
        f"--micro-batch-size 4 --precision bf16 --activation-checkpointing{GPU_LOSS}",
    ],
    2: [
        "",
        "--dp-mode fsdp",
        f"--dp-mode fsdp --micro-batch-size 2 --activation-checkpointing {UNTIED}",
        "--dp-mode fsdp --precision bf16",
        "--tp 2 --micro-batch-size 4",
        "--tp 2 --micro-batch-size 4 --sequence-parallel --precision bf16",
        f"--cp 2 --micro-batch-size 4 {UNTIED}",
        "--pp 2",
    ],
    4: ["--dp-mode fsdp", "--dp-mode hsdp --dp-shard 2", "--tp 2 --dp-mode fsdp", "--tp 2", "--pp 2 --dp-mode fsdp"],
    8: ["--dp-mode fsdp"],
}
PLAN_MARGIN, SHARD_MARGIN = 0.10, 0.15


class _Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


class Heap:
    def __init__(self) -> None:
        self._mallinfo = ctypes.CDLL(None).mallinfo2
        self._mallinfo.restype = _Mallinfo
        self._base = self._peak = 0
        threading.Thread(target=self._poll, daemon=True).start()

    def now(self) -> int:
        info = self._mallinfo()
        return info.mapped + info.in_use - self._base

    def zero(self) -> None:
        gc.collect()
        self._base += self.now()
        self.take_peak()

    def take_peak(self) -> int:
        peak, self._peak = self._peak, 0
        return peak

    def _poll(self) -> None:
        while True:
            self._peak = max(self.now(), self._peak)
            time.sleep(0.002)


def measure(rt: devkit.Runtime, heap: Heap, flags: str) -> dict[str, float]:
    like = devkit.Backend if GPU_LOSS in flags else type(rt.backend)
    vars(rt.backend).update(chunk_logits=like.chunk_logits, tile_tokens=like.tile_tokens)
    settings = devkit.parse_settings(f"{COMMON} {flags.removesuffix(GPU_LOSS)}".split())
    rt, config = devkit.Runtime(rt.job, precision=settings.precision), resolve_config(settings)
    spec, rows = ModelSpec(config, None, None, False, config.vocab_size, None), Windows(np.arange(9000), 256)
    settings = choose_schedule(choose_shape(settings, spec, rt.world_size, {}), spec, len(rows), {})
    heap.zero()
    model = devkit.prepare_model(rt, spec, settings)
    optimizer, start_up = devkit.build_optimizer(model, settings), heap.take_peak()
    for batch in Feed(rt, settings).training(rows, 1):
        model.forward_backward(batch)
        for _ in range(4):  # Each of gloo's threads holds on to its last message.
            rt.sum(0)
        state = heap.now()  # weights, gradients, and from the second step AdamW's moments
        rt.step(optimizer)
    found = rt.gather({"start_up": start_up, "state": state, "peak": heap.take_peak()})
    profile = ModelProfile(spec, settings, rt.backend, rt.dtype, 256)
    planned = estimate_memory(profile, settings, Layout.of(settings, rt.world_size)).peak
    return {name: max(each[name] for each in found) for name in found[0]} | {"planned": planned}


def measure_all(rt: devkit.Runtime, cases: list[str], out: Path) -> None:
    silence_libraries()
    heap = Heap()
    measure(rt, heap, f"{cases[0]} --model-set num_hidden_layers=2 vocab_size=9000 --steps 1")  # for lazy imports
    results = [measure(rt, heap, flags) for flags in cases]
    if rt.is_main:
        out.write_text(json.dumps(results))


def main() -> int:
    print("| Ranks | Flags | Start-up MiB | State MiB | Peak MiB | Planned peak | Error |\n" + "|---" * 7 + "|")
    problems, whole_state = [], 0.0
    for ranks, cases in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            out, options = Path(folder, "results"), {"backend": "cpu", "spawn": ranks, "threads": 1}
            job = multiprocessing.Process(target=devkit.launch, args=(measure_all, cases, out), kwargs=options)
            job.start()
            job.join()
            results = json.loads(out.read_text())
        for flags, found in zip(cases, results, strict=True):
            error, whole_state = found["planned"] / found["peak"] - 1, whole_state or found["state"]
            sizes = " | ".join(f"{found[name] / 2**20:.0f}" for name in ("start_up", "state", "peak", "planned"))
            print(f"| {ranks} | {flags} | {sizes} | {error:+.0%} |", flush=True)
            checks = {
                "the plan is off": abs(error) > PLAN_MARGIN,
                "start-up peaks above training": found["start_up"] > found["peak"],
                "the state is not 1/N": flags == "--dp-mode fsdp"
                and found["state"] * ranks / whole_state > 1 + SHARD_MARGIN,
            }
            problems += [f"{ranks} ranks, {flags}: {problem}" for problem, failed in checks.items() if failed]
    print("\n" + ("\n".join(problems) or "The plan, FSDP's state and start-up are all within their margins."))
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
