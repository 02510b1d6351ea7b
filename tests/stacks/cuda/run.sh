#!/usr/bin/env bash
# Runs a command, and its children, on the null GPU with the CUDA build of torch. docs/guides/checking.md has the variables.
#
#   tests/stacks/cuda/run.sh devkit pretrain --steps 5
#   CUDA_VISIBLE_DEVICES=0,1 NULL_GPU=A100 tests/stacks/cuda/run.sh python -m pytest tests/stacks/cuda
#
# The first call installs about 6 GB into DEVKIT_STACKS. devkit itself comes from the checkout that holds this file.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=${here%/tests/stacks/cuda}
environment=${DEVKIT_STACKS:-${XDG_CACHE_HOME:-$HOME/.cache}/devkit-stacks}/cuda
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing below, so the first import of each module must.

requirements() {
    cat "$here/requirements.txt"
    "$environment/bin/python" - "$root/pyproject.toml" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open(sys.argv[1], "rb"))["project"]
extras = [each for name in ("fp8", "nf4") for each in project["optional-dependencies"][name]]
print(*project["dependencies"], *extras, "hypothesis", "pytest", "pytest-xdist", sep="\n")
PYTHON
}

install() {
    [[ -x $environment/bin/pip ]] || "${PYTHON:-python3}" -m venv "$environment"
    local stamp
    stamp=$environment/installed-$(requirements | cat - "$root/constraints.txt" | cksum | cut -d' ' -f1)
    [[ -f $stamp ]] && return
    echo "Installing into $environment. The first time takes a few minutes."
    requirements >"$environment/requirements.txt"
    grep -v '^torch==' "$root/constraints.txt" >"$environment/constraints.txt"
    "$environment/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        --requirement "$environment/requirements.txt" --constraint "$environment/constraints.txt"
    printf '#!/bin/sh\nexec "%s" -m devkit "$@"\n' "$environment/bin/python" >"$environment/bin/devkit"
    chmod +x "$environment/bin/devkit"
    touch "$stamp"
}

install >&2
library=$("$environment/bin/python" "$here/site/null_gpu/build.py")
export PATH=$environment/bin:$PATH PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root:$here/site
export LD_PRELOAD=$library/libcuda.so.1 TRITON_LIBCUDA_PATH=$library TORCHINDUCTOR_COMPILE_THREADS=1
export PYTORCH_NVML_BASED_CUDA_CHECK=1 # Asking whether there is a GPU must not start CUDA in a fork server.
# Choices that rest on made-up timings must never reach a real GPU's caches.
cache=${NULL_GPU_CACHE:-$environment/cache}
mkdir -p "$cache/nvrtc"
export TORCHINDUCTOR_CACHE_DIR=$cache/inductor TRITON_CACHE_DIR=$cache/triton PYTORCH_KERNEL_CACHE_PATH=$cache/nvrtc
exec "$@"
