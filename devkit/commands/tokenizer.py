"""`devkit tokenizer`: train a BPE tokenizer on the data, into a folder that --tokenizer takes."""

import os
from collections.abc import Sequence
from pathlib import Path

from devkit.config.flags import Parser, add_flags, given_settings
from devkit.config.settings import DataOptions
from devkit.config.values import checked
from devkit.core import durable
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries

_LARGEST_VOCABULARY = 1 << 22
_DATA = ("data", "mix", "data_config", "split", "text_column", "encoding")


def _parser() -> Parser:
    description = "Train a byte-level BPE tokenizer. Files and splits that a run would hold out by name are not read."
    parser = Parser(prog="devkit tokenizer", description=description)
    add_flags(parser, _DATA)
    parser.add_argument("--vocab-size", type=int, default=32768, metavar="N", help="tokens in all (default: 32768)")
    parser.add_argument(
        "--add-special",
        nargs="+",
        action="extend",
        default=[],
        metavar="TOKEN",
        help="special tokens besides <|endoftext|>",
    )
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
    data = checked(DataOptions, **given_settings(given, _DATA))
    out = Path(os.path.realpath(os.path.expanduser(given.out)))
    # Runs that were trained with a tokenizer cannot be resumed without it.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise Refusal(f"--out {given.out} exists already. Give a new or empty folder.")
    silence_libraries()
    from devkit.data.tokenize.bpe import train_tokenizer

    try:
        with durable.staging(out) as staged:
            staged.mkdir(parents=True)  # before the work, which a folder that cannot be written would waste
            tokenizer = train_tokenizer(data, given.out, given.vocab_size, given.add_special, given.characters)
            tokenizer.save_pretrained(staged)
    except OSError as error:
        raise Refusal(f"--out {given.out} cannot be written: {durable.explain(error)}. Give another.") from error
    say(f"Saved it in {given.out}. Train with --tokenizer {given.out}.")
