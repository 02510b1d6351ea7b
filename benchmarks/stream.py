"""What --stream costs as the corpus grows: the time to step 1, the memory and the disk.

    python benchmarks/stream.py [--gigabytes 1 10] [--one-file] [--tokenizer FOLDER]

The corpus is JSON Lines of made-up words. Its files are hard links to one of 64 MB, or with --one-file there is one
file of the whole size, which takes that much room. Each run is a fresh process with an empty cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

FILE_BYTES = 64_000_000
STEPS = 20


def write_corpus(folder: Path, gigabytes: float, content: bytes, is_one_file: bool) -> None:
    folder.mkdir()
    copies = round(gigabytes * 1e9 / len(content))
    with (first := folder / "0.jsonl").open("wb") as file:
        for _ in range(copies if is_one_file else 1):
            file.write(content)
    for number in () if is_one_file else range(1, copies):
        os.link(first, folder / f"{number}.jsonl")


def made_up_documents() -> bytes:
    chance = np.random.default_rng(0)
    words = np.array(["".join(map(chr, chance.integers(97, 123, size))) for size in chance.integers(2, 9, 5000)])
    texts = (" ".join(chance.choice(words, 330).tolist()) for _ in range(FILE_BYTES // 2000))
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def measure(corpus: Path, scratch: Path, tokenizer: str) -> tuple[float, float, float]:
    """Seconds from the command to step 1, the peak resident MB, and the peak MB in the cache."""
    flags = ["--data", corpus, "--stream", "--tokenizer", tokenizer, "--steps", STEPS, "--log-every", 1]
    command = [sys.executable, "-m", "devkit", "pretrain", *flags, "--eval-batches", 1, "--out", scratch / "run"]
    env, began = os.environ | {"DEVKIT_CACHE": str(scratch / "cache")}, time.perf_counter()
    peaks = [0, 0]
    with subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.PIPE, text=True) as job:

        def watch() -> None:
            while job.poll() is None:
                with suppress(OSError, psutil.Error):
                    disk = sum(path.stat().st_size for path in (scratch / "cache").rglob("*"))
                    peaks[:] = map(max, peaks, (psutil.Process(job.pid).memory_info().rss, disk))
                time.sleep(0.02)

        threading.Thread(target=watch, daemon=True).start()
        times = [
            time.perf_counter() - began for line in job.stdout or () if f"step 1/{STEPS}" in " ".join(line.split())
        ]
    if job.returncode or not times:
        sys.exit("The run failed.")
    return times[0], peaks[0] / 1e6, peaks[1] / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs=2, default=[1, 10])
    parser.add_argument("--one-file", action="store_true")
    parser.add_argument("--tokenizer", default="bytes")
    parser.add_argument("--rounds", type=int, default=3)
    flags, content = parser.parse_args(), made_up_documents()
    with tempfile.TemporaryDirectory() as scratch:
        corpora = [Path(scratch, name) for name in ("small", "large")]
        for corpus, gigabytes in zip(corpora, flags.gigabytes, strict=True):
            write_corpus(corpus, gigabytes, content, flags.one_file)
        rounds = [
            [measure(corpus, Path(scratch, f"{corpus.name}-{number}"), flags.tokenizer) for corpus in corpora]
            for number in range(flags.rounds)
        ]
    for index, name in enumerate(("Seconds to step 1", "Peak memory, MB", "Peak disk, MB")):
        small, large = (statistics.median(each[size][index] for each in rounds) for size in (0, 1))
        ratios = sorted(each[1][index] / each[0][index] for each in rounds)
        spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {small:.1f} at {flags.gigabytes[0]:g} GB, {large:.1f} at {flags.gigabytes[1]:g} GB: {spread}")


if __name__ == "__main__":
    main()
