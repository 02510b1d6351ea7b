"""What every Python under run.sh starts with: the null GPU's half in Python, and the checkout's recipes."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path

# Each part is installed when the module that it changes has been imported, so that other programs pay nothing.
PARTS = {
    "torch": "operators",
    "torch._inductor.runtime.triton_heuristics": "triton_kernels",
    "triton.runtime.jit": "handwritten_kernels",
    "backends.cuda": "forking",
    "bitsandbytes.backends.cuda.ops": "nf4",
}


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "devkit.recipes":  # An install moves them into the package.
            return spec_from_file_location(name, Path(path[0]).parent / "recipes" / "__init__.py")
        if name not in PARTS or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            importlib.import_module(f"null_gpu.{PARTS[name]}").install(module)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, Finder)
