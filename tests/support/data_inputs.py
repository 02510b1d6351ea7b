"""Inputs as other projects write them. This file does not import devkit, so that any release can be given them."""

import json
import struct
import zipfile

import numpy as np

LFS_POINTER = f"version https://git-lfs.example/spec/v1\noid sha256:{'ab12' * 16}\nsize 200000000\n"


def write(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def jsonl(documents, key="text"):
    return "".join(json.dumps({key: text}) + "\n" for text in documents)


def llm_c(ids):
    return struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0") + np.array(ids, "<u2").tobytes()


def lit_llama(ids):
    return b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + np.array(ids, "<u2").tobytes()


def tokenizer_with_bos():
    """Bytes, 256 for the end of a text, and 257, which it puts before each, as Llama's does."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.add_special_tokens(["</s>", "<s>", "<turn>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def write_what_0_1_read(folder):
    """For each case, the settings that read it. Only those named "same" are read today as release 0.1 read them."""
    stories = [f"Story {number} of the otter, and its {number * number} pebbles." for number in range(60)]
    ids = [4 + number * number % 241 for number in range(3000)]
    contents = {
        "a.jsonl": jsonl(stories[:40]),
        "b.jsonl": jsonl(stories[40:]),
        "flat/00.jsonl": jsonl(stories[:40]),
        "flat/val.jsonl": jsonl(stories[40:50]),
        "flat/test.jsonl": jsonl(stories[50:]),
        "named/train.jsonl": jsonl(stories[:40]),
        "named/val.jsonl": jsonl(stories[40:]),
        "repo/a.jsonl": jsonl(stories),
        "repo/README.md": "About",
        "repo/README_zh.md": "About, translated",
        "repo/sums.txt": "ab12" * 16 + "  a.jsonl\n",
        "lfs/0.txt": stories[0] * 20,
        "lfs/1.txt": LFS_POINTER,
        "shards/x_train.bin": llm_c(ids[:2000]),
        "shards/x_val.bin": llm_c(ids[2000:]),
        "nano/train.bin": np.array(ids[:2000], "<u2").tobytes(),
        "nano/val.bin": np.array(ids[2000:], "<u2").tobytes(),
        "lit.bin": lit_llama(ids),
        "described.json": json.dumps({"text": "About. " * 90, "data": [{"text": text} for text in stories]}),
        "keys.jsonl": jsonl(stories[:20]) + jsonl(stories[20:], "content"),
        "quotes.tsv": 'id\ttext\n0\t"' + "".join(f"{text}\n1\t" for text in stories) + 'End"\n',
        "wide.txt": "\r\n".join(stories).encode("utf-16-le"),
    }
    for name, content in contents.items():
        write(folder, name, content)
    with zipfile.ZipFile(folder / "both.zip", "w") as archive:
        for name in ("named/train.jsonl", "named/val.jsonl"):
            archive.writestr(name, contents[name])
    cases = {name: {"data": name} for name in ("flat", "repo", "lfs", "both.zip", "shards/*.bin", "lit.bin")}
    cases |= {name: {"data": name} for name in ("described.json", "keys.jsonl", "quotes.tsv")}
    cases |= {f"same {name}": {"data": name} for name in ("a.jsonl", "named", "nano")}
    return cases | {
        "same wide.txt": {"data": "wide.txt", "encoding": "utf-16-le"},
        "same unpacked": {"data": "named", "packing": False},
        "bos": {"data": "a.jsonl", "tokenizer": "bos"},
        "repeated": {"data": ("a.jsonl", "b.jsonl")},
        "both sides": {"data": "shards/*.bin", "val_data": "shards/x_val.bin"},
    }
