"""Each FP8 scaling against compiled bf16, through the real recipe, in interleaved rounds.

The defaults suit GPUs of 80 GiB. Other flags go to the recipe, as in this run at a size for a CPU:
python benchmarks/fp8.py --rounds 1 --model tiny --seq-len 64 --steps 20 --no-compile
"""

import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from measure import spread

from backends.registry import select_backend
from devkit.tools.comparison import Recording

SCALINGS = ("off", "tensorwise", "rowwise", "rowwise_with_gw_hp")
WORKLOAD = "--model llama3.2-1b --seq-len 2048 --micro-batch-size 4 --steps 50 --log-every 10 --precision bf16"


def train(folder: Path, scaling: str, flags: list[str]) -> Recording:
    out = folder / "run"
    data = ["--data", str(folder / "tokens.bin"), "--token-dtype", "uint16", "--val-fraction", "0"]
    command = [sys.executable, "-m", "devkit", "fp8", *data, *flags, "--fp8", scaling, "--out", str(out)]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(status)
    recording = Recording.read(out)
    shutil.rmtree(out)
    return recording


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    own, others = parser.parse_known_args()
    ranks = select_backend(own.backend).device_count() or 1
    flags = f"{WORKLOAD} --backend {own.backend} --spawn {ranks} --batch-size {4 * ranks}".split() + others
    with tempfile.TemporaryDirectory(prefix="devkit-bench-") as folder:
        (np.random.default_rng(0).zipf(1.2, 2**24) % 256).astype(np.uint16).tofile(Path(folder, "tokens.bin"))
        rounds = [{scaling: train(Path(folder), scaling, flags) for scaling in SCALINGS} for _ in range(own.rounds)]
    run = rounds[0]["tensorwise"].run
    print(f"{ranks} x {run['backend']['device']}, torch {run['versions']['torch']}, FP8 {run['fp8']['level']}\n")
    print("| Scaling | tokens/s | Against bf16 | Peak GiB | Last loss |\n" + "|---" * 5 + "|")
    for scaling in SCALINGS:
        rates = spread([each[scaling].tokens_per_s for each in rounds], ",.0f")
        ratios = spread([each[scaling].tokens_per_s / each["off"].tokens_per_s for each in rounds], ".2f")
        *_, last = rounds[0][scaling].lines.values()
        print(f"| {scaling} | {rates} | {ratios} | {last['peak_memory_gib']:.2f} | {last['loss']:.4f} |")


if __name__ == "__main__":
    main()
