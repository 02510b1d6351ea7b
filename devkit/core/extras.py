"""Libraries that only some runs need. Looking for one does not import it."""

from importlib.util import find_spec

from devkit.core.errors import Refusal


def require_extra(extra: str, module: str, needed_by: str) -> None:
    if find_spec(module) is None:
        raise Refusal(f"{needed_by} needs {module}. Install the {extra} extra: pip install '.[{extra}]' in a checkout.")


def require_bitsandbytes() -> None:
    require_extra("nf4", "bitsandbytes", "NF4")
