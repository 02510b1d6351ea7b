"""Tokenising in this checkout against another one, such as that of the last release.

    python benchmarks/data_release.py PATH

Each checkout has one process, and they take turns. A figure is `devkit prepare` with an empty token cache, less the
same command with a full one, so that imports and loading the tokenizer do not count.
"""

import argparse
import json
import multiprocessing
import os
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib.metadata import distribution
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The exchanges of a conversation, or none for plain documents, and whether it gets Qwen3's template from trl's package.
WORKLOADS = {
    "documents": (0, False),
    "3 exchanges": (3, False),
    "1 exchange, Qwen3's template": (1, True),
    "3 exchanges, Qwen3's template": (3, True),
}
QUESTION, ANSWER = 200, 800  # characters


def write_rows(path: Path, exchanges: int, megabytes: float) -> None:
    """Of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text("utf-8") for file in files)[: int(megabytes * 10**6)]
    size = (exchanges or 2) * (QUESTION + ANSWER)
    with path.open("w") as rows:
        for start in range(0, len(text) - size, size):
            messages = []
            for at in range(start, start + size, QUESTION + ANSWER):
                messages.append({"role": "user", "content": text[at : at + QUESTION]})
                messages.append({"role": "assistant", "content": text[at + QUESTION : at + QUESTION + ANSWER]})
            print(json.dumps({"messages": messages} if exchanges else {"text": text[start : start + size]}), file=rows)


def _use(checkout: str) -> None:
    sys.path.insert(0, checkout)


def _tokenise(path: Path, rewrites_turns: bool) -> tuple[float, int]:
    """The seconds that it takes, and the tokens that it makes."""
    from devkit.commands.prepare import main

    seconds, flags = [], ["--data", str(path), "--tokenizer", TOKENIZER, "--seq-len", "2048"]
    if rewrites_turns:
        flags += ["--chat-template", str(distribution("trl").locate_file("trl/chat_templates/qwen3.jinja"))]
    with tempfile.TemporaryDirectory() as cache, open(os.devnull, "w") as silence, redirect_stdout(silence):
        os.environ["DEVKIT_CACHE"] = cache
        for _ in range(2):
            start = time.perf_counter()
            main(flags)
            seconds.append(time.perf_counter() - start)
        tokens = sum(json.loads(each.read_bytes())["tokens"] for each in Path(cache).glob("tokens-*/*/manifest.json"))
    return seconds[0] - seconds[1], tokens


def compare(other: Path, folder: Path, megabytes: float, rounds: int) -> None:
    from measure import spread

    context, checkouts = multiprocessing.get_context("spawn"), (Path(__file__).parents[1], other)
    workers = [ProcessPoolExecutor(1, context, _use, (str(each.resolve()),)) for each in checkouts]
    write_rows(path := folder / "rows.jsonl", 1, 0.01)
    for warm_up in [worker.submit(_tokenise, path, False) for worker in workers]:
        warm_up.result()
    print("| Rows | Seconds | The other's | Rows a second against it | Tokens a second |\n" + "|---" * 5 + "|")
    for name, (exchanges, rewrites_turns) in WORKLOADS.items():
        write_rows(path, exchanges, megabytes)
        runs = [[worker.submit(_tokenise, path, rewrites_turns).result() for worker in workers] for _ in range(rounds)]
        seconds = [[taken for taken, _ in run] for run in runs]
        rates, ((_, made), (_, others)) = [theirs / ours for ours, theirs in seconds], runs[0]
        figures = [*zip(*seconds, strict=True), rates, [rate * made / others for rate in rates]]
        print(f"| {name} | {' | '.join(spread(each, '.2f') for each in figures)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])  # Importing devkit here would choose it.
    parser.add_argument("other", type=Path)
    parser.add_argument("--megabytes", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="devkit-bench-") as scratch:
        compare(given.other, Path(scratch), given.megabytes, given.rounds)
