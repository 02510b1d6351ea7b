"""Train a student on a teacher's probabilities for each next token (arXiv 1503.02531), on text or conversations.

python recipes/distill.py --model distilbert/distilgpt2 --teacher openai-community/gpt2 --data book.txt
"""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

import devkit

DEFAULTS = {"pretrained": True, "epochs": 1, "weight_decay": 0.0}


@dataclass(frozen=True, kw_only=True)
class Distill(devkit.Settings):
    teacher: str = devkit.setting(MISSING, "the model to learn from, with the same tokens", metavar="HUB_ID|FOLDER")
    temperature: float = devkit.setting(1.0, "divides both models' logits", least=0.01, most=100)
    least_warmup_steps = 10


def train(rt: "devkit.Runtime", settings: Distill) -> None:
    from torch import Tensor  # here, so that --help needs no torch

    def divergence(logits: Tensor, targets: Tensor, teacher_logits: Tensor) -> Tensor:  # of a chunk of rows
        student, teacher = ((each / settings.temperature).log_softmax(1) for each in (logits, teacher_logits))
        return (teacher.exp() * (teacher - student)).sum(1)

    with devkit.Run(rt, settings, trains_all=True, teacher=settings.teacher) as run:
        if run.finished:
            return
        model = devkit.prepare_model(rt, run.spec, run.settings, loss=divergence, teacher=run.prepare_teacher())
        optimizer = devkit.build_optimizer(model, run.settings)

        for batch in run.batches(model, optimizer):
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)  # runs the teacher too, frozen and under the same layout
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
            run.report(loss=loss, grad_norm=grad_norm, lr=lr)


def main(argv: Sequence[str] | None = None) -> None:
    devkit.launch_recipe(
        train, argv, prog="devkit distill", description="Distil a model.", defaults=DEFAULTS, settings_class=Distill
    )


if __name__ == "__main__":
    main()
