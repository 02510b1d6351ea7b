"""A minute chat tokenizer, some conversations, and their tokens and masks as worked out by hand."""

import copy
import functools
import json
import random

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from devkit.data.show import show_examples
from devkit.models.config.tokenizer import byte_vocabulary
from tests.support.data_kit import corpus

# It has no generation markers, and writes a system turn where there is none.
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nHelp.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY = 288


@functools.cache
def _tokenizer():
    vocabulary, merges = byte_vocabulary(), []
    for word in ("user", "system", "assistant", "ĊĊ", "Ġa"):
        for length in range(2, len(word) + 1):
            vocabulary[word[:length]] = len(vocabulary)
            merges.append((word[: length - 1], word[length - 1]))
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|call|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>"])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def tokenizer(template=CHATML, eos="</s>"):
    made = copy.deepcopy(_tokenizer())
    made.chat_template, made.eos_token = template, eos
    return made


def turns(*texts, system=None):
    messages = [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def conversations(count, seed):
    draw = random.Random(seed)

    def text():
        return "".join(draw.choices("bcdefgh", k=draw.randint(1, 5))) + draw.choice(".é?")

    return [
        turns(*(text() for _ in range(draw.choice([2, 2, 4]))), system=draw.choice([None, "Be."])) for _ in range(count)
    ]


def by_hand(chat_tokenizer, messages):
    """For ChatML: transformers' own tokens, and which lie after an assistant's header, up to the turn's end."""
    ids = chat_tokenizer.apply_chat_template(messages, return_dict=False)
    header = chat_tokenizer.encode("<|im_start|>assistant\n", add_special_tokens=False)
    end, is_inside, mask = chat_tokenizer.convert_tokens_to_ids("<|im_end|>"), False, []
    for at, token in enumerate(ids):
        is_inside = is_inside or ids[max(0, at - len(header)) : at] == header
        mask.append(is_inside)
        is_inside = is_inside and token != end
    return ids, mask


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def chats(data, chat_tokenizer=None, **options):
    return corpus(data, chat_tokenizer or tokenizer(), **{"vocab_size": VOCABULARY, "seq_len": 400} | options)


def stored(rows):
    """Each conversation's tokens and mask."""
    spans = zip(rows.bounds[:-1].tolist(), rows.bounds[1:].tolist(), strict=True)
    return [(rows.tokens[start:stop].tolist(), rows.answers.mask(start, stop).tolist()) for start, stop in spans]


def shown(data, chat_tokenizer=None, **options):
    """Each conversation as `devkit prepare --show` prints it."""
    chat_tokenizer = chat_tokenizer or tokenizer()
    return list(show_examples(chats(data, chat_tokenizer, **options), chat_tokenizer, 99, colour=False))[2::2]


def in_rows(rows):
    """For each row, its conversations' inputs and targets, as the positions divide them."""
    indices = np.arange(len(rows))
    inputs, targets = rows.read(indices)
    rows.mark_documents(indices, positions := np.full_like(inputs, -1))
    found = []
    for row in indices:
        starts = np.flatnonzero(positions[row] == 0)[1:]
        pieces = zip(np.split(inputs[row], starts), np.split(targets[row], starts), strict=True)
        found.append([(ids.tolist(), wanted.tolist()) for ids, wanted in pieces if (wanted >= 0).any()])
    return found
