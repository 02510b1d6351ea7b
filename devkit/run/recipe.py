"""Starts a recipe: reads its flags, and runs its training function on every rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from devkit.config.flags import parse_settings
from devkit.config.options import LaunchOptions
from devkit.config.policy import policies
from devkit.config.settings import Settings
from devkit.core.errors import Refusal, using_flags
from devkit.core.extras import require_extra
from devkit.core.imports import collector_paused
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries

if TYPE_CHECKING:
    from devkit.runtime.runtime import Runtime

Train = Callable[["Runtime", Any], None]  # It is given an instance of the recipe's `settings_class`.

_SLOW_IMPORTS = ("devkit.run.run", "devkit.lm.build.prepare", "transformers.models.llama.modeling_llama")


@using_flags()
def launch_recipe(
    train: Train,
    argv: Sequence[str] | None = None,
    *,
    prog: str | None = None,
    description: str | None = None,
    defaults: Mapping[str, Any] | None = None,
    settings_class: type[Settings] = Settings,
) -> None:
    """Call `train(runtime, settings)` on every rank. `defaults` are the recipe's own, by setting name.

    `settings_class` is a subclass of `Settings` whose fields are the recipe's own flags.
    """
    silence_libraries()
    refusal = None
    try:
        settings = parse_settings(
            argv, prog=prog, description=description, defaults=defaults, settings_class=settings_class
        )
    except Refusal as error:
        refusal = error
    with collector_paused():  # These import torch, which --help does without.
        from devkit.loop.report.reporter import check_settings
        from devkit.runtime.launch import launch, reported_errors

    with reported_errors():
        if refusal:
            raise refusal
        check_settings(settings)
        if settings.fp8 != "off":
            require_extra("fp8", "torchao", "FP8")
        if settings.lora_rank:
            require_extra("lora", "peft", "LoRA")
    options = {name: getattr(settings, name) for name in policies(LaunchOptions)}
    launch(_run, train, settings, preload=_SLOW_IMPORTS, **options)


def _run(rt: "Runtime", train: Train, settings: Settings) -> None:
    silence_libraries()
    say(rt.describe())
    if settings.against is None:
        return train(rt, settings)
    from devkit.run.fp8_baseline import train_both_ways

    train_both_ways(rt, train, settings)
