"""A transformers model before it is laid out: its config, its tokenizer and its weights.

May import `loop` and the layers below it.
"""

import sys
from importlib import import_module


def hide_torchao(module: str) -> None:
    """Have a library's `is_torchao_available`, which remembers its first answer, say no.

    transformers and peft import torchao whenever it is installed, for quantised models. That is slow, and loud or fatal
    when it does not match torch.
    """
    if "torchao" not in sys.modules:
        sys.modules["torchao"] = None  # type: ignore[assignment]
        try:
            import_module(module).is_torchao_available()
        finally:
            del sys.modules["torchao"]


hide_torchao("transformers.utils")  # here, because it must come before any of transformers' model classes is imported
