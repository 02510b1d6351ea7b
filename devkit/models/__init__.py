"""A transformers model before it is laid out: its config, its tokenizer and its weights.

May import `loop` and the layers below it.
"""

import sys


def _hide_torchao_from_transformers() -> None:
    """transformers imports it whenever it is installed, for quantised models. That is slow, and loud or fatal when
    torchao does not match torch. transformers remembers this first answer."""
    if "torchao" in sys.modules:
        return
    from transformers.utils import is_torchao_available

    sys.modules["torchao"] = None  # type: ignore[assignment]
    try:
        is_torchao_available()
    finally:
        del sys.modules["torchao"]


_hide_torchao_from_transformers()  # here, because it must come before any of transformers' model classes is imported
