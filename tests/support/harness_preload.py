"""What the harness's fork server imports, once for all tests."""

import gc
import importlib
import os
import pkgutil
from contextlib import suppress

import devkit
from tests.support import harness

_LIBRARIES = (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization.config",
    "torch.testing._comparison",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "mistral", "qwen2", "qwen3")),
    "devkit.recipes.pretrain",
    "devkit.recipes.finetune",
    "encodings.idna",
)
if "NULL_GPU_FORK" in os.environ:  # On a GPU even a job that compiles nothing imports most of Inductor.
    _LIBRARIES += ("torch._inductor.cudagraph_trees", "torch.nn.attention.flex_attention")
gc.disable()
_OWN = [module.name for module in pkgutil.walk_packages(devkit.__path__, "devkit.", onerror=lambda name: None)]

for name in (*_LIBRARIES, *_OWN):
    # A module that is broken fails the tests that use it, not the server.
    with suppress(Exception):
        if not name.endswith("__main__"):
            importlib.import_module(name)
with suppress(Exception):
    importlib.import_module("devkit.models.weights.adapters").import_peft()
with suppress(Exception):
    importlib.import_module("devkit.runtime.fp8")._import_float8()
# Each job would build this table of transformers' again, which takes longer than its training.
with suppress(Exception):
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
with suppress(Exception):
    importlib.import_module(
        "devkit.run.inference.sample"
    )._QUICK_TOKENS = 8  # A run's closing sample takes as long again.
gc.freeze()
gc.set_threshold(harness.YOUNG_OBJECTS)
gc.enable()
