"""`devkit tokenizer`: train a BPE tokenizer on the data, into a folder that --tokenizer takes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from devkit.config.flags import Parser
from devkit.config.mix import parse_mix
from devkit.config.settings import DataOptions
from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries

_LARGEST_VOCABULARY = 1 << 22


def _parser() -> Parser:
    description = "Train a byte-level BPE tokenizer. Files and splits that a run would hold out by name are not read."
    parser = Parser(prog="devkit tokenizer", description=description)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--data", metavar="PATH|HUB_ID", help="default: Python's standard library", **several)
    parser.add_argument("--mix", metavar="SOURCE=WEIGHT", help="sources and their shares of the text read", **several)
    parser.add_argument("--data-config", metavar="NAME", help="the configuration of a Hub dataset")
    parser.add_argument("--split", help="the split to read, such as 'train[:1%%]'")
    parser.add_argument("--text-column", metavar="NAME", help="the column that holds the text")
    parser.add_argument("--encoding", metavar="NAME", help="of text files (default: UTF-8, or as marked)")
    parser.add_argument("--vocab-size", type=int, default=32768, metavar="N", help="tokens in all (default: 32768)")
    parser.add_argument("--add-special", metavar="TOKEN", help="special tokens besides <|endoftext|>", **several)
    parser.add_argument(
        "--characters", type=float, default=1e9, metavar="N", help="the most text to read (default: 1e9)"
    )
    parser.add_argument("--out", default="tokenizer", metavar="FOLDER", help="a new folder (default: tokenizer)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    given = _parser().parse_args(argv)
    if given.vocab_size > _LARGEST_VOCABULARY:
        raise Refusal(f"--vocab-size is {given.vocab_size}, beyond its limit. Give at most {_LARGEST_VOCABULARY:,}.")
    if not given.characters >= 1:
        raise Refusal(f"--characters is {given.characters}. Give a number that is at least 1.")
    if not all(token.strip() for token in given.add_special):
        raise Refusal("--add-special has an empty token. Spell each one out, such as '<|user|>'.")
    options = {name: getattr(given, name) for name in ("data_config", "split", "text_column", "encoding")}
    data = DataOptions(data=tuple(given.data) or None, mix=parse_mix(given.mix), **options)
    out = Path(os.path.realpath(os.path.expanduser(given.out)))
    # Runs that were trained with a tokenizer cannot be resumed without it.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"--out {given.out} exists already. Give a new or empty folder.")
    silence_libraries()
    from devkit.data.tokenize.bpe import train_tokenizer

    staged = durable.partial_path(out)
    try:
        staged.mkdir(parents=True)  # before the work, which a folder that cannot be written would waste
        tokenizer = train_tokenizer(data, given.out, given.vocab_size, given.add_special, given.characters)
        tokenizer.save_pretrained(staged)
        durable.publish(staged, out)
    except OSError as error:
        raise Refusal(f"--out {given.out} cannot be written: {durable.explain(error)}. Give another.") from error
    finally:
        if os.path.exists(staged):
            durable.erase(staged)
    say(f"Saved it in {given.out}. Train with --tokenizer {given.out}.")
