"""A model's loss, perplexity and bits per byte on some data, with every token counted once on any number of ranks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from devkit.config.layout import Layout
from devkit.config.settings import Settings
from devkit.core.errors import Failure, Refusal
from devkit.data.batches import Feed
from devkit.data.contents import Split
from devkit.data.corpus import find_end_of_text, is_tokenised, load_corpus, longest_row
from devkit.data.formats.chat_schemas import PREFERENCE_DATA
from devkit.data.holdout import RowShape, all_rows
from devkit.data.leak_check import extent
from devkit.data.sampling.conversation_rows import Conversations
from devkit.data.sampling.pair_rows import Pairs, chosen_answers
from devkit.data.sampling.rows import AllWindows, Documents, Rows, Windows
from devkit.data.sources.splits import validation_part
from devkit.data.store.stream import Stream, StreamLoader
from devkit.data.streaming.corpus import stream_corpus
from devkit.lm.build.prepare import prepare_model
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.hub_broadcast import resolve_model_once
from devkit.run.batch_shape import choose_seq_len, choose_shape
from devkit.run.conversations import ConversationChoices
from devkit.runtime.runtime import Runtime

LONGEST_DEFAULT_WINDOW = 2048
_DECODED_AT_ONCE, _CONTEXT = 2**16, 8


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
    rt: Runtime, settings: Settings, run: Mapping[str, Any] | None, most_tokens: int | None, trunk: Split | None = None
) -> dict[str, Any]:
    """The scores, for all the data and each source. All ranks call it together, and get the same answer.

    With `run`, the record of a run whose data `settings` names, it measures on what that run holds out. With an empty
    one, on what a new run would. With None, on the data itself. `trunk` is the split that a branch keeps.
    """
    spec = resolve_model_once(rt, settings, raw_tokens=is_tokenised(settings))
    asked, longest = settings, min(spec.max_positions or LONGEST_DEFAULT_WINDOW, LONGEST_DEFAULT_WINDOW)
    settings = choose_shape(replace(asked, seq_len=asked.seq_len or longest), spec, rt.world_size, {}, rt=rt)
    with rt.suspend_watchdog():
        if run is None:
            sets = _given_data(settings, spec, asked.seq_len is None)
        else:
            sets = _held_out(rt, settings, spec, run, trunk)
    chats = [rows for rows in sets.values() if isinstance(rows, Conversations)]
    if chats:
        is_packed = asked.document_attention or any(rows.is_packed for rows in chats)
        asked = replace(asked, seq_len=asked.seq_len or chats[0].seq_len, document_attention=is_packed)
        settings = choose_shape(asked, spec, rt.world_size, {}, rt=rt)
    seq_len = settings.seq_len
    assert seq_len is not None
    first = {name: _first_rows(found, seq_len, most_tokens) for name, found in sets.items()}
    # A micro-batch is padded to its size, so it must not be larger than a rank's part of the data.
    needed = math.ceil(max(1, *map(len, first.values())) / Layout.of(settings, rt.world_size).dp)
    if asked.micro_batch_size and asked.micro_batch_size > needed:
        settings = choose_shape(replace(asked, seq_len=seq_len, micro_batch_size=needed), spec, rt.world_size, {})
    end_of_text = find_end_of_text(spec, settings.document_attention) if len(chats) < len(sets) else None
    feed = Feed(rt, replace(settings, eval_batches=0), end_of_text, spec.tokenizer)
    model, scores = prepare_model(rt, spec, settings, trains=False), {}
    for name, rows in first.items():
        if not len(rows):
            lacks = "no answer within --seq-len" if isinstance(rows, Conversations) else "fewer than two tokens"
            raise Refusal(f"{name} has {lacks}, so there is nothing to predict. Give more data.")
        loss = model.validation_loss(feed.validation(rows))
        if not math.isfinite(loss):
            raise Failure(f"The loss on {name} is {loss}. Use --precision fp32, or an earlier checkpoint.")
        targets = rows.count_targets(np.arange(len(rows)))
        size = _count_bytes(rt, spec.tokenizer, rows) if spec.tokenizer is not None else None
        scores[name] = Score(loss * targets, targets, size)
    each = scores.values()
    total = Score(sum(s.nats for s in each), sum(s.tokens for s in each), sum(s.bytes or 0 for s in each) or None)
    sources = {name: score.as_json() for name, score in scores.items()}
    return total.as_json() | {"seq_len": seq_len, "precision": rt.precision, "sources": sources}


def _first_rows(found: Rows, seq_len: int, most_tokens: int | None) -> AllWindows | Conversations:
    """The rows within `most_tokens`, and of conversations those that begin there."""
    tokens, start, stop = extent(found)
    if isinstance(found, Conversations):
        bounds = found.bounds
        if most_tokens is not None:
            bounds = bounds[: np.searchsorted(bounds, start + most_tokens) + 1]
        return Conversations(tokens, seq_len, bounds, found.answers, found.is_packed)
    stop = stop if most_tokens is None else min(stop, start + 1 + most_tokens)
    return AllWindows(tokens, seq_len, start, stop, found.starts if isinstance(found, Windows | Documents) else None)


def _given_data(settings: Settings, spec: ModelSpec, chooses_seq_len: bool) -> dict[str, Rows]:
    stream, pairs = _given_stream(settings, spec)
    if stream.answers is None:
        return {stream.name: Windows(stream.tokens, 1, 0, stream.length, stream.starts)}
    if chooses_seq_len:
        settings = replace(settings, seq_len=choose_seq_len(replace(settings, seq_len=None), spec.max_positions, {}))
    settings = ConversationChoices(spec, chooses_seq_len)(settings, longest_row([stream]))
    if not pairs:
        return {stream.name: all_rows(stream, RowShape.of(settings))}
    assert stream.bounds is not None and stream.answers is not None
    shape, chosen = RowShape.of(settings), chosen_answers(stream.bounds, stream.answers)
    return {stream.name: Conversations(stream.tokens, shape.seq_len, stream.bounds, chosen, shape.packs_conversations)}


def _given_stream(settings: Settings, spec: ModelSpec) -> tuple[Stream, bool]:
    """The data, and whether it is preference pairs."""
    selections = validation_part(settings, settings.out)
    try:
        return StreamLoader(settings, spec).load(selections), False
    except Refusal as refusal:
        if PREFERENCE_DATA not in str(refusal):  # Other ranks learn of a refusal only by its text.
            raise
    return StreamLoader(settings, spec, pairs=True).load(selections), True


def _held_out(
    rt: Runtime, settings: Settings, spec: ModelSpec, run: Mapping[str, Any], trunk: Split | None
) -> dict[str, Rows]:
    # The run's own rows, since they decide whether its data was enough to hold any out, and are in its fingerprint.
    stored = run.get("settings", {})
    as_trained = {name: stored[name] for name in ("seq_len", "document_attention") if name in stored}
    pairs = run.get("data", {}).get("pairs", False)
    load = partial(stream_corpus, rt) if settings.stream else partial(load_corpus, pairs=pairs)
    corpus = load(replace(settings, **as_trained), spec, stored=run.get("data"), trunk=trunk)
    if run and not corpus.may_be_reread(run["data"]):
        if corpus.fingerprint != run["data"]["fingerprint"]:
            raise Refusal("The run's data has changed, so what it held out is not known any more. Give --data.")
        if not corpus.validates_as(run["data"]):
            raise Refusal(
                "The run's validation data has changed since it was last used. To measure on it, give --data."
            )
    sets = corpus.validations | ({} if corpus.validation is None else {"validation": corpus.validation})
    if not sets:
        raise Refusal("The run has no validation data. Give --data.")
    return {name: rows.chosen() if isinstance(rows, Pairs) else rows for name, rows in sets.items()}


def _count_bytes(rt: Runtime, tokenizer: Any, rows: AllWindows | Conversations) -> int:
    """The UTF-8 bytes of the tokens that are predicted. Special tokens have none."""
    tokens, start, stop = extent(rows)

    def size(first: int, last: int) -> int:
        ids = tokens[first:last].tolist()
        return len(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).encode())

    pieces: Iterable[tuple[int, int]]
    if isinstance(rows, Conversations):
        pieces = rows.answer_spans(np.arange(rt.rank, len(rows), rt.world_size))
    else:
        firsts = range(start + 1, stop, _DECODED_AT_ONCE)[rt.rank :: rt.world_size]
        pieces = ((first, min(first + _DECODED_AT_ONCE, stop)) for first in firsts)
    total = 0
    with rt.suspend_watchdog():
        for first, last in pieces:
            # What a piece adds to the tokens before it. Alone, it could lose a leading space or part of a character.
            context = max(start, first - _CONTEXT)
            total += size(context, last) - size(context, first)
    return rt.broadcast(sum(rt.job.cpu_collectives.gather_to_main(total) or ()))
