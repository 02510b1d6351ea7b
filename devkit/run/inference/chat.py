"""A conversation with a model, rendered as in training."""

from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from devkit.data.tokenize.chat_template import ChatTemplate
from devkit.run.inference.generation import generate

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a character decodes to until its last byte has come


class Chat:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        tokens: int,
        context: int | None,
        system: str | None = None,
        **options: Any,
    ) -> None:
        """`tokens` is the most in one answer. `options` are the others of `generate`."""
        self._model, self._tokenizer, self._template = model, tokenizer, ChatTemplate(tokenizer)
        self._tokens, self._context, self._options = tokens, context, options
        self.warnings: list[str] = []  # for the caller to show once the answer's line has ended
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        ends = model.generation_config.eos_token_id
        self._stop_ids = {*self._template.stop_ids, *(ends if isinstance(ends, list) else [ends])}

    def answer(self, question: str) -> Iterator[str]:
        """The answer, in pieces as it is drawn. It ends with the model's turn."""
        self._turns.append({"role": "user", "content": question})
        limits: dict[str, Any] = {"known": len(self._tokenizer), "tokens": self._tokens, "context": self._context}
        ids, text, shown = [], "", 0
        for token in generate(self._model, self._prompt(), stop_ids=self._stop_ids, **limits, **self._options):
            ids.append(token)
            text = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            if not text.endswith(_UNFINISHED):
                yield text[shown:]
                shown = len(text)
        yield text[shown:]
        self._turns.append({"role": "assistant", "content": text})
        if len(ids) == self._tokens:
            self.warnings.append(f"The answer was cut at {self._tokens} tokens. --tokens allows more.")

    def _prompt(self) -> list[int]:
        """The prompt's ids. Whole exchanges are forgotten, oldest first, so that what fits is still a conversation."""
        while True:
            ids = self._template.prompt_ids([*self._system, *self._turns])
            if not self._context or len(ids) < self._context:
                return ids
            if len(self._turns) == 1:
                self.warnings.append(f"The model sees only the last {self._context} of the prompt's {len(ids)} tokens.")
                return ids
            self.warnings.append(f"The model sees {self._context} tokens, so it has forgotten the oldest exchange.")
            del self._turns[:2]
