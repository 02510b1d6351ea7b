"""How long fresh weights take to be ready, as ranks and threads are added. The first shape is the baseline.

python benchmarks/startup.py --model llama3.2-1b --shapes 1x1 1x2 2x1
"""

import mmap
import multiprocessing
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import devkit
from devkit.config.flags import Parser
from devkit.lm.build.prepare import prepare_model
from devkit.models.config.size import count_parameters
from devkit.models.config.spec import ModelSpec, resolve_model
from devkit.models.weights.build import template_of, whole_model
from devkit.models.weights.init import fresh_weights


def _draw(rt: devkit.Runtime, spec: ModelSpec, settings: devkit.Settings) -> None:
    """Every weight reaches every rank, which lets go of it, as under --deferred-init."""
    for _ in fresh_weights(template_of(spec), settings.seed, rt=rt):
        pass


def _build(rt: devkit.Runtime, spec: ModelSpec, settings: devkit.Settings) -> None:
    """Every rank keeps the whole model."""
    whole_model(spec, pretrained=False, seed=settings.seed, rt=rt)


def _prepare(rt: devkit.Runtime, spec: ModelSpec, settings: devkit.Settings) -> None:
    """All of prepare_model under --dp-mode fsdp --deferred-init, with the two forward passes that probe the head."""
    prepare_model(rt, spec, replace(settings, batch_size=rt.world_size))


STAGES = {"draw": _draw, "build": _build, "prepare": _prepare}


def _touch_memory(size: int) -> None:
    """A virtual machine gives idle pages to its host. Getting them back can take longer than all that is timed here."""
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        for offset in range(0, size, mmap.PAGESIZE):
            memory[offset] = 1


def _time_stage(rt: devkit.Runtime, stage: str, settings: devkit.Settings, result: Path) -> None:
    spec = resolve_model(settings, raw_tokens=True)
    models = {"draw": 1, "build": rt.world_size + 0.5, "prepare": 2.5}[stage]  # about what all ranks will hold
    _touch_memory(int(4 * count_parameters(template_of(spec)) * models / rt.world_size))
    rt.barrier()
    start = time.perf_counter()
    STAGES[stage](rt, spec, settings)
    rt.backend.synchronize()
    rt.barrier()
    if rt.is_main:
        result.write_text(str(time.perf_counter() - start))


def _seconds(stage: str, settings: devkit.Settings, shape: str) -> float:
    ranks, threads = map(int, shape.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        options = {"backend": settings.backend, "spawn": ranks, "threads": threads}
        result = Path(folder, "seconds")
        # A process launches only once.
        job = multiprocessing.Process(target=devkit.launch, args=(_time_stage, stage, settings, result), kwargs=options)
        job.start()
        job.join()
        if job.exitcode:
            raise SystemExit(job.exitcode)
        return float(result.read_text())


def main() -> None:
    parser = Parser("benchmarks/startup.py", description=__doc__)
    parser.add_argument("--model", default="llama3.2-1b", help="default: llama3.2-1b")
    parser.add_argument("--shapes", nargs="+", default=["1x1", "1x2", "2x1"], metavar="RANKSxTHREADS")
    parser.add_argument("--stages", nargs="+", default=list(STAGES), choices=list(STAGES), help="default: all")
    parser.add_argument("--backend", default="auto", help="as in the recipes (default: auto)")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    flags = parser.parse_args()
    shape = {"seq_len": 16, "micro_batch_size": 1, "compile": False, "graphs": False}
    settings = devkit.Settings(model=flags.model, backend=flags.backend, dp_mode="fsdp", deferred_init=True, **shape)
    for stage in flags.stages:
        rounds = [[_seconds(stage, settings, each) for each in flags.shapes] for _ in range(flags.rounds)]
        print(f"{stage}, {flags.model}. {STAGES[stage].__doc__}")
        for index, each in enumerate(flags.shapes):
            seconds = statistics.median(times[index] for times in rounds)
            ratio = statistics.median(times[0] / times[index] for times in rounds)
            print(f"  {each} ranks x threads: {seconds:.1f} s, {ratio:.2f}x as fast as {flags.shapes[0]}", flush=True)


if __name__ == "__main__":
    main()
