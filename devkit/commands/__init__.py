"""The `devkit` command. Each subcommand is a module with `main(argv)`, imported only when it is called.

May import `tools` and the layers below it.
"""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from devkit.core.errors import Failure, Refusal, did_you_mean, using_flags
from devkit.core.imports import collector_paused
from devkit.core.messages import say

COMMANDS = {
    "pretrain": ("devkit.recipes.pretrain", "train a language model"),
    "finetune": ("devkit.recipes.finetune", "tune a pretrained model on conversations, in full or with LoRA"),
    "dpo": ("devkit.recipes.dpo", "align a model on preference pairs"),
    "distill": ("devkit.recipes.distill", "train a student on a teacher's probabilities"),
    "fp8": ("devkit.recipes.fp8", "train in FP8, and find out whether it pays"),
    "parallel3d": ("devkit.recipes.parallel3d", "train over a data x tensor x context x pipeline mesh"),
    "tokenizer": ("devkit.commands.tokenizer", "train a tokenizer on the data"),
    "prepare": ("devkit.commands.prepare", "tokenise data ahead of time"),
    "plan": ("devkit.commands.plan", "find a layout that fits in memory"),
    "doctor": ("devkit.commands.doctor", "check this machine's backends and collectives"),
    "checkpoint": ("devkit.commands.checkpoint", "list, verify or export checkpoints"),
    "eval": ("devkit.commands.evaluate", "measure a model's loss on any data, or run benchmarks"),
    "compare": ("devkit.commands.compare", "find out whether two runs trained alike"),
    "plot": ("devkit.commands.plot", "draw loss, learning rate and throughput"),
    "sample": ("devkit.commands.sample", "generate text from a run, or chat with it"),
}


def _usage() -> str:
    lines = [f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(["usage: devkit COMMAND [flags]", "", *lines, "", "`devkit COMMAND --help` lists its flags."])


def _dispatch(name: str = "--help", *flags: str) -> int:
    if name in ("-h", "--help"):
        say(_usage())
    elif name == "--version":
        say(f"devkit {metadata.version('torch-devkit')}")
    elif name in COMMANDS:
        with collector_paused():
            command = import_module(COMMANDS[name][0])
        return command.main(list(flags)) or 0
    else:
        raise Refusal(f"There is no command {name!r}. {did_you_mean(name, COMMANDS)} See `devkit --help`.")
    return 0


@using_flags()
def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(*(sys.argv[1:] if argv is None else argv))
    except SystemExit as stop:  # First: what `launch` raises is both kinds, and has been shown.
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    except (Refusal, Failure) as error:
        say(f"error: {error}", stderr=True)
        return 2 if isinstance(error, Refusal) else 1
    finally:
        if argv is None:  # The process ends here. Its last collections would walk through all of torch, for seconds.
            gc.freeze()
