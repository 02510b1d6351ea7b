"""`devkit prepare`: download and tokenise ahead of time, so that training starts at once and needs no network."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from devkit.config.flags import parse_settings
from devkit.config.policy import setting
from devkit.config.settings import Settings
from devkit.core.messages import say
from devkit.core.quiet import silence_libraries
from devkit.core.urls import is_url

_DESCRIPTION = (
    "Download the model's files and tokenise the data, with no accelerator. Give the flags or the --config file of the "
    "training run: those that do not concern the model or the data are ignored."
)


@dataclass(frozen=True, kw_only=True)
class _Flags(Settings):
    show: int = setting(0, "print the first N examples, with the trained tokens marked", group="prepare", least=0)
    pairs: bool = setting(False, "read the data as preference pairs, as devkit dpo does", group="prepare")


def main(argv: Sequence[str] | None = None) -> None:
    settings = parse_settings(argv, prog="devkit prepare", description=_DESCRIPTION, settings_class=_Flags)
    silence_libraries()
    from devkit.data.corpus import is_tokenised, load_corpus, names_in
    from devkit.data.sampling.mix import mean_targets
    from devkit.data.show import show_examples
    from devkit.data.streaming.corpus import open_corpus
    from devkit.models.config.spec import resolve_model
    from devkit.models.weights.saved_adapter import follow_adapter
    from devkit.run.batch_shape import choose_seq_len
    from devkit.run.conversations import ConversationChoices

    settings = follow_adapter(settings)
    spec = resolve_model(settings, raw_tokens=is_tokenised(settings))
    fit = ConversationChoices(spec, chooses_seq_len=settings.seq_len is None, pairs=settings.pairs)
    settings = replace(settings, seq_len=choose_seq_len(settings, spec.max_positions, {}))
    load = open_corpus if settings.stream else partial(load_corpus, check_all=True, pairs=settings.pairs)
    corpus = load(settings, spec, fit=fit)
    if settings.show:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        say("\n".join([*show_examples(corpus, spec.tokenizer, settings.show, colour), ""]), styled=True)
    say(corpus.summary)
    if corpus.weights:
        # Only --tokens, --epochs, or --steps with --batch-size, say how long the run is whatever its ranks.
        if settings.tokens:
            rows = round(settings.tokens / mean_targets(corpus.train))
        elif settings.epochs and not corpus.streamed:
            rows = round(settings.epochs * len(corpus.train))
        else:
            rows = (settings.steps or 0) * (settings.batch_size or 0)
        # A branch's length includes its trunk's, which was on other data.
        say("\n".join(corpus.describe_mix(1, 0 if settings.new_data else rows)))
    if settings.stream or any(map(is_url, names_in(settings))):
        say("Ready. Training will read the data where it lies.")
    else:
        say("Ready. Training with this model and data needs no network.")
