"""Fills in the settings that depend on a run's conversations, or on its documents under --no-packing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from devkit.config.settings import Settings
from devkit.core.errors import Refusal
from devkit.core.messages import say
from devkit.lm.build.constraints import documents_problem
from devkit.models.config.spec import ModelSpec

_ROW_MULTIPLE = 64  # which suits --cp, FP8 and the kernels' tiles


@dataclass(frozen=True)
class ConversationChoices:
    """The `fit` of `load_corpus`. `earlier` holds the settings of a checkpoint whose data the run goes on with."""

    spec: ModelSpec
    chooses_seq_len: bool
    earlier: Mapping[str, Any] = field(default_factory=dict)
    pairs: bool = False  # Even a row of one pair has two conversations.

    def __call__(self, settings: Settings, longest: int) -> Settings:
        assert settings.seq_len is not None
        if self.chooses_seq_len:
            ranks = settings.cp * settings.tp
            multiple = math.lcm(_ROW_MULTIPLE, ranks)
            fitting = math.ceil(longest / multiple) * multiple
            if self.pairs and longest > (most := self.spec.max_positions or longest):
                raise Refusal(
                    f"A row holds both sides of a pair, so the longest may need {longest:,} tokens, but the model has "
                    f"{most:,} positions. Give --seq-len {most} to leave out the pairs that do not fit."
                )
            if self.spec.max_positions:
                fitting = min(fitting, self.spec.max_positions // ranks * ranks)
            if fitting > settings.seq_len or (fitting and not settings.packing):  # Short ones share the usual row.
                settings = replace(settings, seq_len=fitting)
        if not (settings.packing or self.pairs) or settings.document_attention:
            return settings
        spec = self.spec
        if self.earlier.get("document_attention", True):
            problem = documents_problem(spec.config, spec.trust_remote_code, settings.seq_len)
            if problem is None and spec.teacher is not None:
                spec = spec.teacher
                problem = documents_problem(spec.config, spec.trust_remote_code, settings.seq_len)
        else:
            problem = "the run began without document attention"
        if problem is None:
            return replace(settings, document_attention=True)
        say(
            f"note: {spec.config.model_type} cannot keep packed conversations from seeing each other "
            f"({problem.rstrip('.')}), so each {'pair ' * self.pairs}has a padded row of its own."
        )
        return settings
