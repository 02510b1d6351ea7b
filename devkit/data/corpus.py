"""From --data to the rows that are trained and validated on."""

import hashlib
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from devkit.data.rows import Rows, Windows
from devkit.errors import Refusal
from devkit.models.spec import ModelSpec
from devkit.settings import Settings


@dataclass(frozen=True)
class Corpus:
    train: Rows
    validation: Rows | None
    fingerprint: str
    summary: str


def load_corpus(settings: Settings, spec: ModelSpec, say: Callable[[str], None]) -> Corpus:
    assert settings.seq_len is not None
    path = Path(settings.data or sysconfig.get_path("stdlib"))
    if not path.exists():
        raise Refusal(f"--data {path} does not exist. Check the path.")
    if path.suffix == ".bin":
        tokens = np.fromfile(path, settings.token_dtype or "uint16")
    else:
        files = sorted(path.glob("*.txt" if settings.data else "*.py")) if path.is_dir() else [path]
        ids: list[int] = []
        for file in files:
            if spec.vocab_size == 257:
                ids += file.read_bytes()
            else:
                ids += spec.tokenizer(file.read_text(), add_special_tokens=False)["input_ids"]
            ids.append(spec.tokenizer.eos_token_id)
        tokens = np.array(ids[:-1], np.uint32)
    cut = int(len(tokens) * (1 - (0.01 if settings.val_fraction is None else settings.val_fraction)))
    train, validation = Windows(tokens, settings.seq_len, 0, cut), Windows(tokens, settings.seq_len, cut)
    return Corpus(train, validation or None, hashlib.sha256(tokens[:cut].data).hexdigest(), f"{cut:,} tokens")
