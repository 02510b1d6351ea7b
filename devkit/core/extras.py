"""Libraries that only some runs need. Looking for one does not import it."""

from importlib.util import find_spec

from devkit.core.errors import Refusal


def require_peft() -> None:
    if find_spec("peft") is None:
        raise Refusal("LoRA needs peft. Install the lora extra: pip install '.[lora]' in a checkout.")
