#!/usr/bin/env bash
# Runs the tests on other releases of torch, each in a virtual environment of its own (about 7 GB, kept for next time).
#
#   tests/versions.sh [2.8] [2.11] [newest] [-- PYTEST_ARGUMENTS]
#
# DEVKIT_VERSIONS names the folder for the environments. Delete one to have it installed afresh.
# JOBS is how many tests run side by side.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing below, so the first import of each module must.

folder=${DEVKIT_VERSIONS:-${XDG_CACHE_HOME:-$HOME/.cache}/devkit-versions}
versions=()
while (($#)) && [[ $1 != -- ]]; do
    versions+=("$1")
    shift
done
(($#)) && shift
((${#versions[@]})) || versions=(2.8 2.11 newest)

requirements() {
    case $1 in
        2.8) echo "torch==2.8.*" "intel-extension-for-pytorch==2.8.*" "torchao==0.13.*" ;;
        2.11) echo "torch==2.11.*" "transformers==5.20.*" ;; # The oldest transformers that pyproject.toml allows.
        newest) echo "torch" ;;
        *) echo "torch==$1.*" ;;
    esac
}

install() {
    local environment=$1 packages stamp
    read -ra packages <<<"$(requirements "$2")"
    stamp="$PWD ${packages[*]} $(cksum <pyproject.toml)"
    [[ -f $environment/installed && $(<"$environment/installed") == "$stamp" ]] && return
    "${PYTHON:-python3}" -m venv "$environment" &&
        "$environment/bin/python" -m pip install --quiet --no-compile "${packages[@]}" --editable ".[dev]" &&
        echo "$stamp" >"$environment/installed"
}

status=0
results=()
for version in "${versions[@]}"; do
    environment=$folder/$version
    if install "$environment" "$version" &&
        "$environment/bin/python" -c 'import torch; print("== torch", torch.__version__)' &&
        PATH=$environment/bin:$PATH "$environment/bin/python" -m pytest --numprocesses "${JOBS:-2}" --dist loadfile "$@"; then
        results+=("torch $version: passed")
    else
        results+=("torch $version: FAILED")
        status=1
    fi
done
printf '%s\n' "${results[@]}"
exit $status
