"""What a branch's trunk had on each side, training and validation."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from devkit.config.policy import policies
from devkit.config.settings import Settings
from devkit.config.values import checked
from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.data.contents import Contents, Split, read_split
from devkit.data.corpus import load_corpus, names_in
from devkit.data.sources.locate import is_hub_id
from devkit.data.sources.splits import select
from devkit.loop.checkpoint.manifest import Checkpoint
from devkit.models.config.spec import ModelSpec

_SOURCE_IN_SUMMARY = re.compile(r"^ *(.+?): (?:[\d,]+ \w+, )?[\d,]+ tokens", re.MULTILINE)


def trunk_split(start: Checkpoint, settings: Settings, spec: ModelSpec, takes_new_data: bool) -> Split | None:
    """The split that a run from this checkpoint must keep: with new data its own, and always that of its trunks."""
    inherited = read_split(start.path, "trunk")
    if not takes_new_data:
        return inherited
    if own := read_split(start.path, "own") or _read_again(start, settings, spec):
        return own.joined(inherited) if inherited else own
    say(
        "note: An earlier release began the trunk, and its data is no longer there as it was. Its split is kept in "
        "files that are unchanged, if that release was 0.2. Check that no other data has what it held out."
    )
    data = start.manifest["data"]
    held_out, trained = (Contents(marks=tuple(data.get("marks", {}).get(side, ()))) for side in ("held_out", "trained"))
    names = tuple(_SOURCE_IN_SUMMARY.findall(data["summary"]))
    return Split(held_out, trained, names, names)


def _read_again(start: Checkpoint, settings: Settings, spec: ModelSpec) -> Split | None:
    """Releases 0.1 and 0.2 stored no hashes, but the trunk's data may still give them."""
    stored, before = start.manifest["data"], start.manifest["settings"]
    names = [name for name, policy in policies(Settings).items() if policy.group == "data"]
    with suppress(Refusal), collected():
        given = {name: before[name] for name in (*names, "batch_size", "out") if name in before}
        then = replace(checked(Settings, **given), chat_template=None)
        if any(map(is_hub_id, set(names_in(then)) - set(names_in(settings)))):
            return None  # It might have to be downloaded for this alone.
        corpus = load_corpus(then, spec, stored=stored)
        may_differ = corpus.may_be_reread(stored) or settings.chat_template != before.get("chat_template")
        has_same_rows = all(each and f": {each:,} " in stored["summary"] for each in corpus.documents)
        if corpus.fingerprint == stored["fingerprint"] or (may_differ and has_same_rows and _is_older(then, start)):
            return corpus.split()
    return None


def _is_older(data: Settings, start: Checkpoint) -> bool:
    """Whether no file of the data has been written since the checkpoint was."""
    sources, common = select(data, data.out)
    selections = [*common, *(each for splits in sources for each in (*splits.train, *splits.validation))]
    saved = datetime.fromisoformat(start.manifest["saved_at"]).timestamp()
    files = (file for each in selections for file in each.location.files)
    return all(os.path.getmtime(str(file.path)) <= saved + 1 for file in files)
