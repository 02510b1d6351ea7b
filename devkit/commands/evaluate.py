"""`devkit eval`: a model's loss, perplexity and bits per byte on any data, and lm-eval's tasks."""

import json
import shutil
import sys
import tempfile
import uuid
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devkit.config.flags import Parser, add_flags, given_settings
from devkit.config.policy import policies
from devkit.config.settings import Settings
from devkit.config.values import checked
from devkit.core.errors import Refusal
from devkit.core.extras import require_extra
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.core.urls import is_url

if TYPE_CHECKING:
    from devkit.run.export.find_model import FoundModel
    from devkit.runtime.runtime import Runtime

_LAUNCH = ("backend", "collective", "spawn", "share_device", "threads", "timeout", "precision")
_READING = ("data_config", "split", "text_column", "encoding", "special_tokens", "token_dtype")
_CHATS = ("chat_template", "train_on")
_OTHERS = ("tokenizer", "trust_remote_code", "document_attention", "micro_batch_size", "dp_mode", "tp", "cp", "pp")
_SETTINGS = ("data", "seq_len", *_LAUNCH, *_READING, *_CHATS, *_OTHERS)
_DESCRIPTION = "Measure a model's loss, perplexity and bits per byte, counting every token once."


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser("devkit eval", description=_DESCRIPTION)
    parser.add_argument("path", metavar="RUN|CHECKPOINT|FOLDER|HUB_ID")
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="PATH|HUB_ID",
        help="its validation or test split if it has one, else all of it (default: what the run held out)",
    )
    parser.add_argument(
        "--seq-len", metavar="N", help="tokens in a window (default: the run's, or the model's up to 2,048)"
    )
    parser.add_argument("--max-tokens", type=int, metavar="N", help="only the first N tokens of the data")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    tasks = parser.add_argument_group("lm-eval")
    tasks.add_argument(
        "--tasks", nargs="+", default=[], metavar="NAME", help="run these tasks; the loss then needs --data"
    )
    tasks.add_argument("--task-folder", type=Path, metavar="FOLDER", help="the YAML files of your own tasks")
    tasks.add_argument("--limit", type=int, metavar="N", help="only the first N examples of each task")
    tasks.add_argument("--num-fewshot", type=int, metavar="N", help="examples in each prompt (default: the task's)")
    add_flags(parser, [*_LAUNCH, *_READING, *_CHATS, *_OTHERS])
    flags = parser.parse_args(argv)
    flags.tasks = [task for word in flags.tasks for task in word.split(",") if task]
    for name, least in (("max_tokens", 1), ("limit", 1), ("num_fewshot", 0)):
        if (value := getattr(flags, name)) is not None and value < least:
            raise Refusal(f"--{name.replace('_', '-')} is {value}. Give a number that is at least {least}.")
    if flags.tasks:
        require_extra("eval", "lm_eval", "--tasks")
    if flags.task_folder and not flags.task_folder.is_dir():
        raise Refusal(f"--task-folder {flags.task_folder} is not a folder. Give the one that holds the YAML files.")
    return flags


def _settings(flags: Namespace, found: "FoundModel", model: str) -> Settings:
    kept = ["document_attention", "train_on"]
    if not found.settings.get("pretrained"):
        kept.append("seq_len")
    if not flags.data:
        kept += ["out", *(name for name, policy in policies(Settings).items() if policy.group == "data")]
        kept.remove("chat_template")  # The model carries it, and the file may be gone.
    stored = {name: found.settings[name] for name in kept if name in found.settings}
    settings = checked(
        Settings, **stored | given_settings(flags, _SETTINGS), model=model, pretrained=True, compile=False, graphs=False
    )
    return replace(settings, deferred_init=settings.dp_mode != "ddp")


@contextmanager
def _loadable(rt: "Runtime", found: "FoundModel", trust_remote_code: bool) -> Iterator[str]:
    """A name that transformers loads. A checkpoint is exported once on each host, for as long as it is needed."""
    from devkit.run.export.hf import export

    if found.checkpoint is None:
        yield str(found.name)
        return
    scratch = Path(tempfile.gettempdir(), rt.broadcast(f"devkit-eval-{uuid.uuid4().hex}"))
    try:
        with rt.suspend_watchdog():
            if rt.local_rank == 0:
                scratch.mkdir(mode=0o700, exist_ok=True)
                export(found.checkpoint, scratch / "model", trust_remote_code)
        yield str(scratch / "model")
        rt.barrier()
    finally:
        if rt.local_rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def _measure(rt: "Runtime", flags: Namespace) -> None:
    from devkit.run.eval.harness import run_tasks
    from devkit.run.eval.perplexity import evaluate
    from devkit.run.export.find_model import find_model, find_trunk

    silence_libraries()
    with rt.suspend_watchdog():
        # Each host fetches a run in a bucket for itself.
        own = find_model(flags.path) if rt.is_main or (rt.local_rank == 0 and is_url(flags.path)) else None
    found = rt.broadcast(own)
    assert found is not None
    results: dict[str, Any] = {"model": str(found.checkpoint.path) if found.checkpoint else found.name}
    # Standard output is for the results alone.
    with redirect_stdout(sys.stderr), _loadable(rt, found, getattr(flags, "trust_remote_code", False)) as model:
        settings = _settings(flags, found, model)
        if flags.data or not flags.tasks:
            run = None if flags.data else found.run
            with rt.suspend_watchdog():
                is_branch = run and run["data"].get("keeps_trunks_split")
                trunk = rt.broadcast(find_trunk(flags.path) if is_branch and rt.is_main else None)
            results |= evaluate(rt, settings, run, flags.max_tokens, trunk)
        if flags.tasks:
            options = {"limit": flags.limit, "num_fewshot": flags.num_fewshot}
            results["tasks"] = run_tasks(rt, settings, flags.tasks, flags.task_folder, **options)
    say(json.dumps(results, indent=2) if flags.json else "\n".join(_describe(results)))


def _describe(results: dict[str, Any]) -> Iterator[str]:
    sources = results.get("sources", {})
    if sources:
        yield f"{results['model']}, in windows of {results['seq_len']} tokens, in {results['precision']}:"
    for name, score in (sources | ({"all together": results} if len(sources) > 1 else {})).items():
        figures = [
            f"{key} {score[key]:.4f}" for key in ("loss", "perplexity", "bits_per_byte") if score[key] is not None
        ]
        yield f"  {name}: {'  '.join(figures)}  ({score['tokens']:,} tokens)"
    if sources and results["bytes"] is None:
        yield "Bits per byte need the text of the tokens. Name their tokenizer with --tokenizer."
    for task, metrics in results.get("tasks", {}).items():
        yield f"  {task}: " + "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(argv)
    silence_libraries()
    asked = checked(Settings, **given_settings(flags, _SETTINGS))
    from devkit.runtime.launch import launch

    launch(_measure, flags, preload=["devkit.run.eval.perplexity"], **{name: getattr(asked, name) for name in _LAUNCH})
