"""Compiles library/ for this environment's torch, once for each version of the source, and prints its folder."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCE, PACKAGES = Path(__file__).parent / "library", Path(sysconfig.get_path("purelib"))
REPLACED = re.compile(r"(__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|cudnn|nccl)\w+")


def default_functions():
    """C++ in which every function that torch links to, or that the driver has, succeeds and is counted."""
    linked = subprocess.check_output(["nm", "-D", "-u", *PACKAGES.glob("torch/lib/*.so")], text=True)
    driver = (PACKAGES / "nvidia/cu13/include/cuda.h").read_text()
    names = {*re.findall(r" U (\w+)", linked), *re.findall(r"CUDAAPI (\w+)", driver), *re.findall(r"\w+_v\d\b", driver)}
    functions = [
        f'[[gnu::weak]] long {name}() {{ null_gpu_count("ignored {name}"); return 0; }}'
        for name in sorted(filter(REPLACED.fullmatch, names))
    ]
    return "\n".join(['extern "C" {', "void null_gpu_count(const char*);", *functions, "}"])


def build(library):
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        Path(scratch, "defaults.cpp").write_text(default_functions())
        # As one unit, so that NVIDIA's headers are read once.
        Path(scratch, "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sorted(SOURCE.glob("*.cpp"))))
        includes = [f"-isystem{path}" for path in PACKAGES.glob("nvidia/*/include")]
        flags = ["-std=c++20", "-O1", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic", *includes]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, *flags, "all.cpp", "defaults.cpp", "-ldl", "-o", "new"], cwd=scratch, check=True)
        Path(scratch, "new").replace(library)


if __name__ == "__main__":
    source = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(SOURCE.iterdir())))
    library = Path(sys.prefix, "null-gpu", hashlib.sha256(source).hexdigest()[:16], "libcuda.so.1")
    if not library.exists():
        build(library)
    print(library.parent)
