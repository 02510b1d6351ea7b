"""From what was asked for to what will run: the model's description, the data, and every automatic choice."""

from dataclasses import dataclass, replace
from functools import partial

from devkit.config.settings import BatchShape, Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.data.contents import Split
from devkit.data.corpus import Corpus, is_tokenised, load_corpus, new_history
from devkit.data.own_dataset import own_corpus
from devkit.data.sampling.mix import mean_targets
from devkit.data.streaming.corpus import require_known_lengths, require_unseen_validation, stream_corpus
from devkit.data.streaming.rows import on_main
from devkit.lm.build.constraints import check_quantisation
from devkit.loop.run_folder import RunFolder
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.hub_broadcast import resolve_model_once
from devkit.models.weights.saved_adapter import follow_adapter, load_adapter
from devkit.models.weights.token_rows import choose_token_rows
from devkit.run import record
from devkit.run.batch_shape import choose_shape
from devkit.run.conversations import ConversationChoices
from devkit.run.lost_adapter import is_adapter_lost, settings_from, spec_from
from devkit.run.memory.preflight import require_room
from devkit.run.objectives.objective import Objective
from devkit.run.objectives.preferences import check_halved_rows
from devkit.run.objectives.teacher import check_teacher_layout, with_teacher
from devkit.run.schedule import Origin, choose_schedule
from devkit.run.trunk import trunk_split
from devkit.runtime.runtime import Runtime


@dataclass(frozen=True)
class ResolvedRun:
    settings: Settings  # with no choice left open
    spec: ModelSpec
    corpus: Corpus
    origin: Origin
    trunk: Split | None  # the split that a branch keeps


def resolve_run(
    rt: Runtime, asked: Settings, folder: RunFolder, objective: Objective, *, trains_all: bool
) -> ResolvedRun:
    """The run with every choice made. What can be refused without the data is refused before that is tokenised."""
    checkpoint, earlier = folder.checkpoint, folder.start.settings
    if asked.new_data and checkpoint is None:
        raise Refusal("--new-data changes the data of a branch, but this is a new run. Add --resume CHECKPOINT.")
    takes_new_data = asked.new_data and folder.is_new_branch
    spec, asked = _resolve_model(rt, asked, folder, objective)
    shaped = choose_shape(asked, spec, rt.world_size, earlier, rt=rt, trains_all=trains_all)
    check_quantisation(shaped, rt.world_size)
    if spec.teacher is not None:
        check_teacher_layout(spec.teacher, shaped, rt.world_size)
    if checkpoint:
        record.require_same_model(checkpoint, shaped, spec, takes_new_data)
    # The command of a finished run may be run again on a smaller machine.
    needs_room = checkpoint is None or folder.step != earlier["steps"] or asked.steps not in (None, folder.step)
    if needs_room:
        require_room(rt, spec, shaped, trains_all=trains_all)

    chooses_seq_len = asked.seq_len is None and (takes_new_data or not earlier)
    fit = ConversationChoices(spec, chooses_seq_len, {} if takes_new_data else earlier, objective.pairs)
    if objective.dataset is None:
        corpus, trunk = _load_data(rt, shaped, spec, fit, folder, takes_new_data)
        require_known_lengths(corpus, asked, chooses_seq_len)
    else:
        trunk = trunk_split(checkpoint, shaped, spec, takes_new_data) if checkpoint else None
        corpus = own_corpus(rt, objective.dataset, objective.val_dataset, shaped, spec, fit, trunk)
    spec, rows, assumed_length = replace(spec, stop_ids=corpus.stop_ids), corpus.train, shaped.seq_len
    if corpus.conversations or not asked.packing or objective.dataset is not None:
        # Their rows may have another length, and packed conversations need document attention.
        for_rows = replace(asked, seq_len=rows.seq_len, document_attention=asked.document_attention or rows.is_packed)
        shaped = choose_shape(for_rows, spec, rt.world_size, earlier, rt=rt, trains_all=trains_all)
        if needs_room and rows.seq_len != assumed_length:
            require_room(rt, spec, shaped, trains_all=trains_all)
    if objective.pairs and not shaped.document_attention:
        check_halved_rows(shaped, spec.config.model_type)
    # A resume of a streamed run has another block at hand, and must not choose again by that.
    if asked.lora_rank and not (corpus.streamed and checkpoint and not takes_new_data):
        spec = choose_token_rows(rt, spec, corpus.token_ids)

    origin = Origin()
    if checkpoint:
        origin = record.find_origin(checkpoint, shaped, corpus, takes_new_data)
        record.say_what_changed(checkpoint, corpus)
    if not checkpoint or takes_new_data:
        _require_enough_rows(BatchShape.of(shaped).batch_size, len(rows))
    settings = _with_schedule(shaped, spec, corpus, folder, origin, takes_new_data)
    return ResolvedRun(settings, spec, corpus, origin, trunk)


def _resolve_model(rt: Runtime, asked: Settings, folder: RunFolder, objective: Objective) -> tuple[ModelSpec, Settings]:
    """The model's description, and the settings with what an adapter given as --model decides."""
    if checkpoint := folder.checkpoint:
        record.require_language_model(checkpoint)
        objective.check_start(checkpoint, folder.is_new_branch)
    stored = checkpoint.manifest["model"] if checkpoint else None
    with rt.suspend_watchdog():  # Importing peft takes a while.
        # The reference of a run on pairs is the adapter itself.
        lost = checkpoint if checkpoint and not objective.pairs and is_adapter_lost(rt, asked, checkpoint) else None
        asked = settings_from(lost, asked) if lost else follow_adapter(asked)
    raw_tokens = objective.dataset is not None or on_main(rt, partial(is_tokenised, asked), bool(checkpoint))
    spec = resolve_model_once(rt, asked, raw_tokens=raw_tokens, earlier=stored)
    with rt.suspend_watchdog():
        spec, asked = (spec_from(lost, spec), asked) if lost else load_adapter(spec, asked, stored)
    if objective.teacher:
        stored_teacher = None if folder.is_new_branch else (stored or {}).get("teacher")
        spec = with_teacher(rt, spec, asked, objective.teacher, stored_teacher)
    for note in spec.notes:
        say(note)
    return spec, asked


def _load_data(
    rt: Runtime, shaped: Settings, spec: ModelSpec, fit: ConversationChoices, folder: RunFolder, is_new: bool
) -> tuple[Corpus, Split | None]:
    start = folder.checkpoint
    with rt.suspend_watchdog():
        stored = start.manifest["data"] if start else None
        if stored is None or is_new:  # One rank asks the Hub, so that all read the same commit.
            stored = rt.broadcast(new_history(shaped, stored) if rt.rank == 0 else None)
        trunk = trunk_split(start, shaped, spec, is_new) if start else None
        if shaped.stream:
            return stream_corpus(
                rt, shaped, spec, folder.stopper.has_to_stop, fit=fit, stored=stored, trunk=trunk
            ), trunk
        if trunk and is_new:
            require_unseen_validation(shaped, trunk, (stored or {}).get("revisions", {}))
        return load_corpus(shaped, spec, fit=fit, stored=stored, trunk=trunk, pairs=fit.pairs), trunk


def _with_schedule(
    shaped: Settings, spec: ModelSpec, corpus: Corpus, folder: RunFolder, origin: Origin, takes_new_data: bool
) -> Settings:
    checkpoint, earlier = folder.checkpoint, folder.start.settings
    extends_from = folder.step if checkpoint and not folder.is_new_branch else None
    row_tokens = mean_targets(corpus.train) if shaped.tokens else None
    chosen = choose_schedule(
        shaped, spec, len(corpus.train), earlier, extends_from=extends_from, origin=origin, row_tokens=row_tokens
    )
    # Today's reading of an older run's data may give other epochs. That neither reopens the run nor ends it.
    is_reread = checkpoint and not takes_new_data and checkpoint.manifest["data"]["fingerprint"] != corpus.fingerprint
    if is_reread and shaped.steps is None and (folder.step == earlier["steps"] or (chosen.steps or 0) <= folder.step):
        warmup, decay = earlier.get("warmup_steps"), earlier.get("decay_steps")
        return replace(chosen, steps=earlier["steps"], warmup_steps=warmup, decay_steps=decay)
    return chosen


def _require_enough_rows(batch_size: int, rows: int) -> None:
    """Refuses a large batch that would hold each row many times, and so only take long."""
    if batch_size > max(4096, 8 * rows):
        raise Refusal(
            f"--batch-size {batch_size} is {batch_size // rows:,} times the data, which makes {rows:,} rows. Give at "
            f"most {rows}, or more data."
        )
