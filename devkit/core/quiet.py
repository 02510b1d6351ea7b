"""Keeps other libraries' chatter out of a run's output. Their errors still show; DEVKIT_VERBOSE=1 shows the rest."""

import logging
import os
import sys
import warnings

_CHATTY = ("torch", "torchao", "transformers", "datasets", "huggingface_hub", "bitsandbytes")
_DEFAULTS = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def silence_libraries() -> None:
    """Works before the libraries are imported, and after."""
    if os.environ.get("DEVKIT_VERBOSE"):
        return
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    for library in _CHATTY:
        warnings.filterwarnings("ignore", module=rf"{library}(\.|$)")
        if library != "torch":
            logging.getLogger(library).setLevel(logging.ERROR)
    if "TORCH_LOGS" not in os.environ:
        for name in ("torch", "torch._dynamo", "torch._inductor", "torch.distributed"):
            logging.getLogger(name).setLevel(logging.ERROR)
    if transformers := sys.modules.get("transformers"):
        transformers.utils.logging.disable_progress_bar()
