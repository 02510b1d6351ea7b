"""`devkit sample`: text from a run's model, or from the newest checkpoint of a run that has not finished."""

import os
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from devkit.config.flags import Parser
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.core.urls import is_url
from devkit.loop.checkpoint.folder import MODEL


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = Parser("devkit sample", description="Generate text from a run, or chat with it.")
    parser.add_argument("path", type=Path, metavar="RUN", help="a run, one of its checkpoints, or a model's folder")
    parser.add_argument("--prompt", metavar="TEXT", help="the text to continue (default: a line break)")
    parser.add_argument("--chat", action="store_true", help="answer --prompt, or else each line of the input in turn")
    parser.add_argument("--system", metavar="TEXT", help="the system message of --chat (default: the template's)")
    parser.add_argument("--tokens", type=int, default=200, metavar="N", help="the most to add (default: 200)")
    parser.add_argument("--temperature", type=float, default=0.8, metavar="X", help="0 for greedy (default: 0.8)")
    parser.add_argument("--top-k", type=int, default=50, metavar="N", help="0 for all tokens (default: 50)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--tokenizer", metavar="bytes|HUB_ID|FOLDER", help="for a run that trained on raw tokens")
    parser.add_argument("--backend", default="auto", metavar="NAME", help="auto, cuda, xpu, cpu or a plug-in")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model run the code that it ships")
    flags = parser.parse_args(argv)
    for name, least in (("tokens", 1), ("temperature", 0), ("top_k", 0), ("seed", 0)):
        if not least <= getattr(flags, name) < 2**63:
            raise Refusal(f"--{name.replace('_', '-')} is {getattr(flags, name)}. Give a number from {least} up.")
    if flags.system is not None and not flags.chat:
        raise Refusal("--system is a message of a conversation. Add --chat.")
    if not is_url(flags.path) and not os.path.isdir(os.path.expanduser(flags.path)):
        raise Refusal(f"{flags.path} is not a folder. Give a run, one of its checkpoints, or a model's folder.")
    return flags


def _load(flags: Namespace, folder: Path) -> tuple[Any, Any]:
    """The model on its device, and the tokenizer."""
    from backends.base import Placement
    from backends.registry import select_backend
    from devkit.models.config.tokenizer import load_tokenizer
    from devkit.run.inference.sample import has_tokenizer, load_model

    backend = select_backend(flags.backend)
    if not flags.tokenizer and not has_tokenizer(folder):
        raise Refusal(f"{flags.path} has no tokenizer. Name the one that made its tokens with --tokenizer.")
    tokenizer = load_tokenizer(flags.tokenizer or str(folder), flags.trust_remote_code)
    if flags.chat and not tokenizer.chat_template:
        raise Refusal(f"The tokenizer of {flags.path} has no chat template. Drop --chat, or tune it on conversations.")
    model = load_model(folder, flags.trust_remote_code)
    backend.activate(Placement())
    return model.to(backend.device), tokenizer


def _generate(flags: Namespace, scratch: Path) -> None:
    from devkit.run.export.find_model import find_model
    from devkit.run.export.hf import export
    from devkit.run.inference.chat import Chat
    from devkit.run.inference.sample import context_length, continue_text, prompt_ids

    found = find_model(flags.path)
    if found.checkpoint:
        say(f"Sampling from {found.checkpoint.path}.", stderr=True)
        export(found.checkpoint, scratch / MODEL, flags.trust_remote_code)
    model, tokenizer = _load(flags, Path(found.name or scratch / MODEL))
    context = context_length(model, found.settings.get("seq_len"), found.settings.get("pretrained", False))
    options = {name: getattr(flags, name) for name in ("tokens", "temperature", "top_k", "seed")}
    if flags.chat:
        chat = Chat(model, tokenizer, system=flags.system, context=context, **options)
        for question in _questions() if flags.prompt is None else [flags.prompt]:
            for piece in chat.answer(question):
                say(piece, end="")
            say("")
            while chat.warnings:
                say(f"warning: {chat.warnings.pop(0)}", stderr=True)
        return
    prompt = "\n" if flags.prompt is None else flags.prompt
    length = len(prompt_ids(tokenizer, prompt))
    if context and length > context:
        say(f"warning: The model sees only the last {context} of the prompt's {length} tokens.", stderr=True)
    say(continue_text(model, tokenizer, prompt, context=context, **options))


def _questions() -> Iterator[str]:
    """Each line of the input that is not blank. Only a terminal is prompted, so that a pipe gets the answers alone."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        say("Type a message and press Enter. Ctrl-D ends the conversation.", stderr=True)
    while True:
        if is_terminal:
            say("> ", end="", stderr=True)
        try:
            line = sys.stdin.buffer.readline().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise Refusal("The input is not UTF-8. Convert it, or set the terminal to UTF-8.") from None
        if not line:
            return
        if line.strip():
            yield line.strip()


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(argv)
    silence_libraries()
    with tempfile.TemporaryDirectory(prefix="devkit-sample-") as scratch:
        try:
            _generate(flags, Path(scratch))
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
