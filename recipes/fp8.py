"""Train with FP8 matrix multiplies, compiled, and find out whether they pay on this hardware.

torchrun --nproc-per-node 8 recipes/fp8.py --model llama3.2-1b --data corpus/ --seq-len 2048
python recipes/fp8.py --fp8 rowwise --steps 300 --against bf16
"""

from __future__ import annotations

from collections.abc import Sequence

import devkit

# FP8 casts and scales around each multiply. Only compiling fuses that work, and makes FP8 faster than bf16.
DEFAULTS = {"fp8": "tensorwise", "compile": True}


def train(rt: devkit.Runtime, settings: devkit.Settings) -> None:
    """With --against it runs twice: as given, then with FP8 off."""
    with devkit.Run(rt, settings, trains_all=True) as run:
        if run.finished:
            return
        # The linear layers become FP8 ones here. Their weights stay fp32, so the optimizer is the usual one.
        model = devkit.prepare_model(rt, run.spec, run.settings)
        optimizer = devkit.build_optimizer(model, run.settings)

        for batch in run.batches(model, optimizer):
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
            run.report(loss=loss, grad_norm=grad_norm, lr=lr)


def main(argv: Sequence[str] | None = None) -> None:
    devkit.launch_recipe(train, argv, prog="devkit fp8", description="Train in FP8.", defaults=DEFAULTS)


if __name__ == "__main__":
    main()
