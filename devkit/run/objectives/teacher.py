"""A run's teacher: a second, frozen model under the same layout."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from devkit.config.settings import ModelOptions, Settings
from devkit.core.errors import Refusal
from devkit.core.messages import collected, say
from devkit.lm.build.constraints import check_layout
from devkit.models.config.facts import experts_per_layer
from devkit.models.config.spec import ModelSpec
from devkit.models.weights.hub_broadcast import resolve_model_once
from devkit.runtime.runtime import Runtime

if TYPE_CHECKING:
    from devkit.lm.engine.model import LanguageModel

# What serves training alone. The start-up check of a fast path takes a backward pass, so a frozen model takes none.
_NOT_TRAINED: dict[str, Any] = {
    "fp8": "off",
    "against": None,
    "compile": False,
    "graphs": False,
    "activation_checkpointing": False,
}


def teacher_settings(settings: Settings, name: str, config: PreTrainedConfig | None = None) -> Settings:
    """The run's layout and batches, without what describes the student."""
    of_student = {field.name for field in fields(ModelOptions)} - {"trust_remote_code"} | {"chat_template"}
    kept = {field.name: getattr(settings, field.name) for field in fields(Settings) if field.name not in of_student}
    if config is not None and not experts_per_layer(config):
        kept["ep"] = 1
    kept["deferred_init"] = settings.deferred_init or bool(settings.quantize)  # as the student is built
    # A forward pass gains nothing from more stages, and under every schedule the head is on the last rank.
    kept.update(_NOT_TRAINED, model=name, pretrained=True, pp_schedule="1f1b")
    return Settings(**kept)


def with_teacher(
    rt: Runtime, student: ModelSpec, settings: Settings, name: str, stored: Mapping[str, Any] | None
) -> ModelSpec:
    """The student's spec with its teacher's. `stored` is what a run that goes on has recorded of its teacher."""
    with _about_the_teacher(name):
        teacher = resolve_model_once(rt, teacher_settings(settings, name), raw_tokens=True, earlier=stored)
    if teacher.has_other_weights:
        raise Refusal(
            f"--teacher {name} has other weights than the teacher that this run began with. Give that one, or branch "
            "with --resume CHECKPOINT and another --out."
        )
    if difference := _other_tokens(student, teacher):
        raise Refusal(
            f"--teacher {name} has other tokens than --model {settings.model}: {difference}. Its probabilities mean "
            "nothing to this student. Choose a teacher with the same tokenizer, or fine-tune on text that it wrote."
        )
    if teacher.max_positions and (settings.seq_len or 0) > teacher.max_positions:
        raise Refusal(f"--teacher {name} has {teacher.max_positions} positions. Give at most so many as --seq-len.")
    positions = min(filter(None, (student.max_positions, teacher.max_positions)), default=None)
    return replace(student, teacher=teacher, max_positions=positions)


def check_teacher_layout(teacher: ModelSpec, settings: Settings, world_size: int) -> None:
    with _about_the_teacher(name := str(teacher.source)):
        check_layout(teacher_settings(settings, name, teacher.config), teacher.config, world_size)


def build_teacher(rt: Runtime, teacher: ModelSpec, settings: Settings) -> "LanguageModel":
    from devkit.lm.build.prepare import prepare_model  # It imports transformers' models.

    # Its notes would be about training, and be taken for the student's.
    with _about_the_teacher(name := str(teacher.source)), collected():
        model = prepare_model(rt, teacher, teacher_settings(settings, name, teacher.config), trains=False)
    holds_logits = "; its head is more than a linear layer, so all its logits are held" * (
        model.details["loss"] != "chunked"
    )
    say(f"teacher: {name}, {model.parameter_count:,} frozen parameters{holds_logits}")
    return model


def _other_tokens(student: ModelSpec, teacher: ModelSpec) -> str | None:
    """How the two differ, if they do. Rows that only pad an embedding do not count."""
    if student.tokenizer is None or teacher.tokenizer is None:  # Only the sizes can be compared.
        needed = student.vocab_size if student.tokenizer is None else len(student.tokenizer)
        is_same = needed <= teacher.vocab_size <= max(needed, student.vocab_size)
        return None if is_same else f"it has {teacher.vocab_size:,}, and the student {needed:,}"
    own, theirs = (
        {number: token for token, number in each.tokenizer.get_vocab().items()} for each in (student, teacher)
    )
    first = min((number for number, _ in own.items() ^ theirs.items()), default=None)
    if first is None:
        return None
    spelled = [repr(each[first]) if first in each else "unused" for each in (theirs, own)]
    return f"id {first:,} is {spelled[0]} there, and {spelled[1]} in the student"


@contextmanager
def _about_the_teacher(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"--teacher {name}: {str(refusal).replace('--model ', '--teacher ')}") from None
