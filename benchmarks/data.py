"""Tokenising against datasets.map as the data grows, and starting on a sparse 100 GB file of tokens.

Each run is a fresh process with an empty cache. Imports and loading the tokenizer are not timed.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from measure import spread

from devkit.config.flags import Parser
from devkit.config.settings import Settings
from devkit.core.messages import collected
from devkit.core.quiet import silence_libraries
from devkit.data.sources.locate import locate
from devkit.launchers.cores import allowed_cpus
from devkit.models.config.spec import resolve_model

DOCUMENT_CHARACTERS = 2000


def write_text(folder: Path, megabytes: int) -> None:
    """Python's standard library, over and over: as one text file, and as JSON Lines."""
    text = "".join(file.path.read_text("utf-8") for file in locate(None).files)
    with (folder / "one.txt").open("w", encoding="utf-8") as one, (folder / "many.jsonl").open("w") as many:
        for position in range(0, megabytes * 10**6, DOCUMENT_CHARACTERS):
            start = position % (len(text) - DOCUMENT_CHARACTERS)
            one.write(document := text[start : start + DOCUMENT_CHARACTERS])
            many.write(json.dumps({"text": document}) + "\n")


def with_devkit(path: Path, tokenizer: str, cache: str) -> Callable[[], object]:
    from devkit.data.corpus import load_corpus

    os.environ["DEVKIT_CACHE"] = cache
    settings = Settings(data=str(path), tokenizer=tokenizer, seq_len=64)
    spec = resolve_model(settings)
    return collected()(lambda: load_corpus(settings, spec))


def with_datasets(path: Path, tokenizer: str, cache: str) -> Callable[[], object]:
    """A process for each core. It reads a text file by lines, which is its default."""
    import datasets

    datasets.disable_progress_bars()
    encode = resolve_model(Settings(tokenizer=tokenizer)).tokenizer
    rows = datasets.load_dataset("text" if path.suffix == ".txt" else "json", data_files=str(path), cache_dir=cache)
    options = {"batched": True, "num_proc": len(allowed_cpus()), "remove_columns": "text"}
    return lambda: rows["train"].map(lambda batch: encode(batch["text"], return_attention_mask=False), **options)


def _timed(contender: Callable[..., Callable[[], object]], path: Path, tokenizer: str, result: Path) -> None:
    silence_libraries()
    with tempfile.TemporaryDirectory() as cache:
        work = contender(path, tokenizer, cache)
        start = time.perf_counter()
        work()
        result.write_text(str(time.perf_counter() - start))


def peak_gib(pid: int, is_running: Callable[[], bool]) -> float:
    """The largest resident size of a process, without its children."""
    process, peak = psutil.Process(pid), 0
    while is_running():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    return peak / 2**30


def tokenise(contender: Callable[..., Callable[[], object]], path: Path, tokenizer: str) -> tuple[float, float]:
    result = path.with_name("seconds")
    result.unlink(missing_ok=True)
    process = multiprocessing.get_context("spawn").Process(target=_timed, args=(contender, path, tokenizer, result))
    process.start()
    peak = peak_gib(process.pid, process.is_alive)
    return float(result.read_text()), peak


def compare_tokenising(folder: Path, sizes: list[int], rounds: int, tokenizer: str) -> None:
    print("| Data | MB | Seconds | MB/s | Peak GiB | Rate against datasets.map |\n" + "|---" * 6 + "|")
    for megabytes in sizes:
        write_text(folder, megabytes)
        for name in ("one.txt", "many.jsonl"):
            runs = [
                [tokenise(who, folder / name, tokenizer) for who in (with_devkit, with_datasets)] for _ in range(rounds)
            ]
            seconds, peaks = zip(*(ours for ours, _ in runs), strict=True)
            rates, ratios = [megabytes / taken for taken in seconds], [theirs[0] / ours[0] for ours, theirs in runs]
            figures = [spread(seconds, ".1f"), spread(rates, ".1f"), spread(peaks, ".2f"), spread(ratios, ".2f")]
            print(f"| {name} | {megabytes} | {' | '.join(figures)} |", flush=True)


def compare_starting(folder: Path) -> None:
    print("\n| Sparse .bin | Run | Seconds, the whole command | Peak GiB |\n" + "|---" * 4 + "|")
    for name, size in (("1 MB", 10**6), ("100 GB", 10**11)):
        (path := folder / f"{size}.bin").touch()
        os.truncate(path, size)
        for label, steps in (("start", 5), ("resume", 10)):
            flags = f"--backend cpu --data {path} --out {path}.run --steps {steps} --eval-batches 2".split()
            start = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-m", "devkit", "pretrain", *flags], stdout=subprocess.DEVNULL
            ) as run:
                peak = peak_gib(run.pid, lambda run=run: run.poll() is None)
            assert run.returncode == 0
            print(f"| {name} | {label} | {time.perf_counter() - start:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    parser = Parser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, nargs="*", default=[50, 500])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="devkit-bench-") as scratch:
        compare_tokenising(Path(scratch), given.megabytes, given.rounds, given.tokenizer)
        compare_starting(Path(scratch))
