"""How long saves stall training, in a folder and in a bucket whose every upload is slow.

    python benchmarks/bucket.py [--megabytes 32] [--delay 2]

The bucket is moto, on loopback. The stall is the time that the loop spends between two of its steps.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import devkit

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.support import s3

STEPS = 5


def stall(rt: devkit.Runtime, folder: str, megabytes: int) -> float:
    model = torch.nn.Linear(1024, megabytes * 256)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    stalls = []
    with devkit.Loop(rt, folder, state=state, steps=STEPS, save_every=1, keep=1) as loop:
        for _ in loop.batches():
            time.sleep(1)  # in place of a device's work
            loop.report(loss=0.0)
            began = time.perf_counter()
            loop.end_step()
            stalls.append(time.perf_counter() - began)
    return sorted(stalls)[STEPS // 2]


def main(rt: devkit.Runtime, flags: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch, s3.serving() as server:
        patch.setenv("DEVKIT_CACHE", scratch)
        url = s3.new_url()
        server.fault = lambda method, path: time.sleep(flags.delay * (method == "PUT" and path.endswith(".distcp")))
        seconds = [stall(rt, folder, flags.megabytes) for folder in (f"{scratch}/run", url)]
    print(f"Median stall of a save: {seconds[0]:.3f} s in a folder, {seconds[1]:.3f} s in the bucket.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=32, help="the size of the state")
    parser.add_argument("--delay", type=float, default=2, help="seconds that the server adds to each shard's upload")
    devkit.launch(main, parser.parse_args(), backend="cpu")
