"""`devkit eval --tasks`: benchmarks through lm-eval. Each rank takes some of the tasks, with a whole model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from devkit.config.settings import Settings
from devkit.core.errors import Refusal, did_you_mean
from devkit.models.config.hub import weights_folder
from devkit.models.config.tokenizer import load_tokenizer
from devkit.run.inference.sample import load_model
from devkit.runtime.runtime import Runtime


def run_tasks(
    rt: Runtime, settings: Settings, tasks: Sequence[str], task_folder: Path | None, **options: int | None
) -> dict[str, dict[str, float]]:
    """Each task's metrics. `options` are lm-eval's `limit` and `num_fewshot`."""
    own = list(tasks[rt.rank :: rt.world_size])
    with rt.suspend_watchdog():
        results = _run(rt, settings, own, task_folder, options) if own else {}
    return {task: metrics for part in rt.gather(results) for task, metrics in part.items()}


def _run(rt: Runtime, settings: Settings, tasks: list[str], task_folder: Path | None, options: Any) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    # Listing lm-eval's own thousands of tasks takes a while, which a folder of one's own can spare.
    manager = TaskManager(include_path=str(task_folder), include_defaults=False) if task_folder else None
    if manager is None or not set(tasks) <= set(manager.all_tasks):
        manager = TaskManager(include_path=str(task_folder) if task_folder else None)
    for task in tasks:
        if task not in manager.all_tasks:
            nearest = did_you_mean(task, manager.all_tasks)
            raise Refusal(f"lm-eval has no task {task!r}. {nearest} For your own, give --task-folder.")
    tokenizer = load_tokenizer(settings.tokenizer or settings.model, settings.trust_remote_code)
    model = load_model(Path(weights_folder(settings.model)), settings.trust_remote_code, rt.dtype).to(rt.device)
    wrapped = HFLM(model, tokenizer=tokenizer, max_length=settings.seq_len, batch_size=settings.micro_batch_size or 8)
    try:
        with mock.patch.dict(os.environ, LOCAL_RANK="0"):  # To any other, lm-eval returns nothing.
            found = simple_evaluate(wrapped, tasks=tasks, task_manager=manager, log_samples=False, **options)
    except OSError as error:
        raise Refusal(
            f"lm-eval cannot get the data of {', '.join(tasks)}: {error}. Check the network, or its path."
        ) from error
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in metrics.items()
            if "," in name and not isinstance(value, str)
        }
        for task, metrics in found["results"].items()
    }
