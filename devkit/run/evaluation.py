"""A model's loss, perplexity and bits per byte on some data, with every token counted once on any number of ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal
from devkit.data.batches import Feed
from devkit.data.columns import Note
from devkit.data.corpus import find_end_of_text, is_tokenised, load_corpus
from devkit.data.overlap import extent
from devkit.data.rows import Tokens, Windows
from devkit.data.selection import validation_part
from devkit.data.stream import Loader
from devkit.lm.prepare import prepare_model
from devkit.models.once import resolve_model_once
from devkit.models.spec import ModelSpec
from devkit.run.choices import choose_shape
from devkit.runtime.runtime import Runtime

LONGEST_DEFAULT_WINDOW = 2048
_DECODED_AT_ONCE, _CONTEXT = 2**16, 8


class AllWindows(Windows):
    """Training's windows, and then a shorter one for the tokens that are left."""

    def __len__(self) -> int:
        return math.ceil((self.stop - self.start - 1) / self.seq_len)

    def _spans(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = self.start + indices * self.seq_len
        return starts, np.minimum(self.stop - 1 - starts, self.seq_len)


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    bytes: int | None  # of the text, where a tokenizer can give it back

    def as_json(self) -> dict[str, Any]:
        loss = self.nats / self.tokens
        return {
            "loss": loss,
            "perplexity": math.exp(loss) if loss < 700 else None,
            "bits_per_byte": self.nats / math.log(2) / self.bytes if self.bytes else None,
            "tokens": self.tokens,
            "bytes": self.bytes,
        }


def evaluate(
    rt: Runtime, settings: Settings, run: Mapping[str, Any] | None, most_tokens: int | None, say: Note
) -> dict[str, Any]:
    """All ranks call it together, and get the same answer.

    With `run`, the record of a run whose data `settings` names, it measures on what that run holds out. With an empty
    one, on what a new run would. With None, on the data itself.
    """
    spec = resolve_model_once(rt, settings, raw_tokens=is_tokenised(settings, run or None))
    seq_len = settings.seq_len or min(spec.max_positions or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)
    settings = choose_shape(replace(settings, seq_len=seq_len), spec, rt.world_size, {}, rt=rt)
    with rt.suspend_watchdog():
        spans = _given_data(settings, spec, say) if run is None else _held_out(settings, spec, run, say)
    feed = Feed(rt, replace(settings, eval_batches=0), find_end_of_text(settings, spec), spec.tokenizer)
    model, scores = prepare_model(rt, spec, settings, trains=False), {}
    for name, (tokens, start, stop) in spans.items():
        stop = stop if most_tokens is None else min(stop, start + 1 + most_tokens)
        if stop - start < 2:
            raise Refusal(f"{name} has fewer than two tokens, so there is nothing to predict. Give more data.")
        loss = model.validation_loss(feed.validation(AllWindows(tokens, seq_len, start, stop)))
        if not math.isfinite(loss):
            raise Failure(f"The loss on {name} is {loss}. Use --precision fp32, or an earlier checkpoint.")
        size = _count_bytes(rt, spec.tokenizer, tokens, start, stop) if spec.tokenizer is not None else None
        scores[name] = Score(loss * (stop - start - 1), stop - start - 1, size)
    each = scores.values()
    total = Score(sum(s.nats for s in each), sum(s.tokens for s in each), sum(s.bytes or 0 for s in each) or None)
    sources = {name: score.as_json() for name, score in scores.items()}
    return total.as_json() | {"seq_len": seq_len, "precision": rt.precision, "sources": sources}


def _given_data(settings: Settings, spec: ModelSpec, say: Note) -> dict[str, tuple[Tokens, int, int]]:
    stream = Loader(settings, spec, say).load(validation_part(settings, say))
    return {stream.name: (stream.tokens, 0, stream.length)}


def _held_out(
    settings: Settings, spec: ModelSpec, run: Mapping[str, Any], say: Note
) -> dict[str, tuple[Tokens, int, int]]:
    # The run's own length of window, since that decides whether its data was enough to hold any out.
    as_trained = replace(settings, seq_len=run.get("settings", {}).get("seq_len", settings.seq_len))
    corpus = load_corpus(as_trained, spec, say, earlier=run or None)
    if run and corpus.fingerprint != run["data"]["fingerprint"]:
        raise Refusal("The run's data has changed, so what it held out is not known any more. Give --data.")
    sets = corpus.validations | ({} if corpus.validation is None else {"validation": corpus.validation})
    if not sets:
        raise Refusal("The run has no validation data. Give --data.")
    return {name: extent(rows) for name, rows in sets.items()}


def _count_bytes(rt: Runtime, tokenizer: Any, tokens: Tokens, start: int, stop: int) -> int:
    """The UTF-8 bytes of all tokens but the first, which is not predicted. Special tokens have none."""

    def size(first: int, last: int) -> int:
        ids = tokens[first:last].tolist()
        return len(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())

    total = 0
    with rt.suspend_watchdog():
        for first in range(start + 1, stop, _DECODED_AT_ONCE)[rt.rank :: rt.world_size]:
            # What a piece adds to the tokens before it. Alone, it could lose a leading space or part of a character.
            context = max(start, first - _CONTEXT)
            total += size(context, min(first + _DECODED_AT_ONCE, stop)) - size(context, first)
    return rt.broadcast(sum(rt.job.cpu_collectives.gather_to_main(total) or ()))
