"""Tune a pretrained model on conversations, in full or with LoRA.

python recipes/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora-rank 16
torchrun --nproc-per-node 8 recipes/finetune.py --model Qwen/Qwen3-8B --data chats/ --dp-mode fsdp --deferred-init
"""

from __future__ import annotations

from collections.abc import Sequence

import devkit

# Weight decay would pull the weights towards zero, and so away from what they have learned.
DEFAULTS = {"pretrained": True, "epochs": 3, "weight_decay": 0.0}


class Finetuning(devkit.Settings):
    usual_batch_size = 4  # rows, each of several conversations. Little data needs many small steps.
    least_warmup_steps = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.model == "tiny" and self.pretrained) or not (self.data or self.mix):
            raise devkit.Refusal("Fine-tuning needs a model and data. Give --model HUB_ID|FOLDER and --data FILE.")


def train(rt: devkit.Runtime, settings: devkit.Settings) -> None:
    """The loop of pretraining: the answers are marked in the batches, and the adapters live in the model."""
    with devkit.Run(rt, settings, trains_all=True) as run:
        if run.finished:
            return
        model = devkit.prepare_model(rt, run.spec, run.settings)  # with --lora-rank, frozen and adapted
        optimizer = devkit.build_optimizer(model, run.settings)

        for batch in run.batches(model, optimizer):  # whole conversations, packed into rows
            lr = devkit.set_learning_rate(optimizer, batch.step, run.settings)
            loss = model.forward_backward(batch)  # the mean over all ranks' answer tokens
            grad_norm = rt.step(optimizer, clip_norm=settings.clip_norm, check_finite=False)
            run.report(loss=loss, grad_norm=grad_norm, lr=lr)


def main(argv: Sequence[str] | None = None) -> None:
    devkit.launch_recipe(
        train, argv, prog="devkit finetune", description="Tune a model.", defaults=DEFAULTS, settings_class=Finetuning
    )


if __name__ == "__main__":
    main()
