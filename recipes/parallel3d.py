"""Train over a data x tensor x context mesh, with pipeline stages as a fourth axis.

TP_SIZE=2 DP_SIZE=2 CP_SIZE=2 torchrun --nproc-per-node 8 recipes/parallel3d.py
python recipes/parallel3d.py --backend cpu --spawn 8 --tp 2 --pp 2
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import devkit

# For models that fit no single device: sharded, and never built whole.
DEFAULTS = {"dp_mode": "fsdp", "deferred_init": True}
AXIS_VARIABLES = {"dp": "DP_SIZE", "tp": "TP_SIZE", "cp": "CP_SIZE", "pp": "PP_SIZE"}


def train(rt: devkit.Runtime, settings: devkit.Settings) -> None:
    """The loop of a single process: the layout lives in the model and in the batches."""
    with devkit.Run(rt, settings, trains_all=True) as run:
        if run.finished:
            return
        model = devkit.prepare_model(rt, run.spec, run.settings)  # this rank's stage, heads and shards
        optimizer = devkit.build_optimizer(model, run.settings)

        for batch in run.batches(model, optimizer):  # this rank's rows and positions
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)  # under --pp, the 1F1B schedule
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)  # the whole model's
            run.report(loss=loss, grad_norm=grad_norm, lr=lr)


def main(argv: Sequence[str] | None = None) -> None:
    axes = {axis: size for axis, variable in AXIS_VARIABLES.items() if (size := os.environ.get(variable))}
    description = f"Train over a mesh of ranks. {', '.join(AXIS_VARIABLES.values())} stand in for the layout flags."
    devkit.launch_recipe(train, argv, prog="devkit parallel3d", description=description, defaults=DEFAULTS | axes)


if __name__ == "__main__":
    main()
