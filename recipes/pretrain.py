"""Train a causal language model, from scratch or from its pretrained weights.

python recipes/pretrain.py --data book.txt --spawn 2
torchrun --nproc-per-node 8 recipes/pretrain.py --model gpt2-124m --data tokens/ --seq-len 1024
"""

from __future__ import annotations

from collections.abc import Sequence

import devkit


def train(rt: devkit.Runtime, settings: devkit.Settings) -> None:
    """Runs on every rank, whatever the backend, the launcher and the layout."""
    with devkit.Run(rt, settings, trains_all=True) as run:
        if run.finished:
            return
        settings = run.settings  # with every automatic choice filled in
        model = devkit.prepare_model(rt, run.spec, settings)
        optimizer = devkit.build_optimizer(model, settings)

        # Starts after the newest checkpoint, and ends early on a signal or a time limit.
        for batch in run.batches(model, optimizer):
            lr = devkit.set_learning_rate(optimizer, batch.step, settings)
            loss = model.forward_backward(batch)
            # The report checks for NaN at each log line, so that the host need not wait for the device here.
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
            run.report(loss=loss, grad_norm=grad_norm, lr=lr)  # also saves and validates when they are due


def main(argv: Sequence[str] | None = None) -> None:
    devkit.launch_recipe(train, argv, prog="devkit pretrain", description="Train a causal language model.")


if __name__ == "__main__":
    main()
