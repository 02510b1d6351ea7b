"""Align a model on preference pairs, by direct preference optimisation (arXiv 2305.18290).

python recipes/dpo.py --model runs/tuned/model --data pairs.jsonl --lora-rank 16
"""

from collections.abc import Sequence
from dataclasses import dataclass

import devkit

DEFAULTS = {"pretrained": True, "epochs": 1, "weight_decay": 0.0, "graphs": False}


@dataclass(frozen=True, kw_only=True)
class Dpo(devkit.Settings):
    beta: float = devkit.setting(0.1, "the larger, the nearer the model stays to its start", least=1e-6)
    usual_batch_size, least_warmup_steps, usual_lr_factor = 8, 10, 0.1  # At finetune's rate both answers would sink.


def train(rt: "devkit.Runtime", settings: Dpo) -> None:
    from torch import Tensor, nn  # here, so that --help needs no torch

    def dpo(log_probs: Tensor, reference: Tensor) -> dict[str, Tensor]:  # each [pair, chosen or rejected]
        chosen, rejected = (settings.beta * (log_probs - reference)).unbind(1)
        margin = chosen - rejected
        return {"loss": -nn.functional.logsigmoid(margin), "reward_margin": margin, "reward_accuracy": margin > 0}

    with devkit.Run(rt, settings, trains_all=True, pairs=True) as run:
        if run.finished:
            return
        model = devkit.prepare_model(rt, run.spec, run.settings)
        preferences = run.preferences(model, dpo)  # The starting model scores the pairs, so no copy of it is kept.
        optimizer = devkit.build_optimizer(model, run.settings)

        for batch in run.batches(model, optimizer):  # whole pairs, packed into rows
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            numbers = preferences.forward_backward(batch)  # the means over all ranks' pairs
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
            run.report(grad_norm=grad_norm, lr=lr, **numbers)


def main(argv: Sequence[str] | None = None) -> None:
    devkit.launch_recipe(
        train, argv, prog="devkit dpo", description="Align a model on pairs.", defaults=DEFAULTS, settings_class=Dpo
    )


if __name__ == "__main__":
    main()
