"""How long fresh weights take to be ready, as ranks and threads are added. The first shape is the baseline.

python benchmarks/startup.py --model llama3.2-1b --shapes 1x1 1x2 2x1
"""

import multiprocessing
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import devkit
from devkit.config.flags import Parser
from devkit.lm.prepare import prepare_model
from devkit.models.spec import resolve_model


def _time_preparing(rt: devkit.Runtime, settings: devkit.Settings, result: Path) -> None:
    spec = resolve_model(settings, raw_tokens=True)
    rt.barrier()
    start = time.perf_counter()
    prepare_model(rt, spec, replace(settings, batch_size=rt.world_size))
    rt.backend.synchronize()
    rt.barrier()
    if rt.is_main:
        result.write_text(str(time.perf_counter() - start))


def _seconds(settings: devkit.Settings, shape: str) -> float:
    ranks, threads = map(int, shape.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        options = {"backend": settings.backend, "spawn": ranks, "threads": threads}
        result = Path(folder, "seconds")
        # A process launches only once.
        job = multiprocessing.Process(target=devkit.launch, args=(_time_preparing, settings, result), kwargs=options)
        job.start()
        job.join()
        if job.exitcode:
            raise SystemExit(job.exitcode)
        return float(result.read_text())


def main() -> None:
    parser = Parser("benchmarks/startup.py", description=__doc__)
    parser.add_argument("--model", default="llama3.2-1b", help="default: llama3.2-1b")
    parser.add_argument("--shapes", nargs="+", default=["1x1", "1x2", "2x1"], metavar="RANKSxTHREADS")
    parser.add_argument("--backend", default="auto", help="as in the recipes (default: auto)")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    flags = parser.parse_args()
    shape = {"seq_len": 16, "micro_batch_size": 1, "compile": False, "graphs": False}
    for deferred in (False, True):
        settings = devkit.Settings(
            model=flags.model, backend=flags.backend, dp_mode="fsdp", deferred_init=deferred, **shape
        )
        rounds = [[_seconds(settings, each) for each in flags.shapes] for _ in range(flags.rounds)]
        print(f"prepare_model, {flags.model}, --dp-mode fsdp{' --deferred-init' if deferred else ''}:")
        for index, each in enumerate(flags.shapes):
            seconds = statistics.median(times[index] for times in rounds)
            ratio = statistics.median(times[0] / times[index] for times in rounds)
            print(f"  {each} ranks x threads: {seconds:.1f} s, {ratio:.2f}x as fast as {flags.shapes[0]}", flush=True)


if __name__ == "__main__":
    main()
