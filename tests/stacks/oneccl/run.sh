#!/usr/bin/env bash
# Runs a command with `--backend oneccl` on offer: the xpu backend over Intel's oneCCL, on CPU tensors.
#
#   tests/stacks/oneccl/run.sh .venv/bin/python -m pytest tests/stacks/oneccl
#   tests/stacks/oneccl/run.sh .venv/bin/devkit doctor --backend oneccl --spawn 4
#
# The command's Python brings torch. The first call installs oneCCL and two MPI launchers (1.6 GB, x86-64 Linux only)
# under DEVKIT_STACKS, and needs a C++ compiler.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=${DEVKIT_STACKS:-${XDG_CACHE_HOME:-$HOME/.cache}/devkit-stacks}/oneccl
# The oneCCL of torch 2.8, and the only runtimes that it loads. In oneCCL 2022.0 a send of host memory crashes.
intel=(oneccl==2021.16.1 oneccl-devel==2021.16.1 impi-rt==2021.16.1 intel-sycl-rt==2025.2.1)
mpich=(mpich==5.0.2)
binding=$folder/binding-$(cksum <"$here/binding.cpp" | cut -d' ' -f1).so

# Both MPIs call their launcher mpiexec, so each has an environment of its own.
install() {
    local environment=$folder/$1
    shift
    [[ -f $environment/installed && $(<"$environment/installed") == "$*" ]] && return
    echo "Installing $* into $environment." >&2
    "${PYTHON:-python3}" -m venv --clear "$environment"
    "$environment/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
    echo "$*" >"$environment/installed"
}

mkdir -p "$folder"
(
    flock 9 # Several checkouts may share the folder.
    install intel "${intel[@]}"
    install mpich "${mpich[@]}"
    if [[ ! -f $binding ]]; then
        "${CXX:-c++}" -std=c++17 -shared -fPIC -isystem "$folder/intel/include" "$here/binding.cpp" \
            -L"$folder/intel/lib" -lccl -o "$binding.partial"
        mv "$binding.partial" "$binding"
    fi
) 9>"$folder/lock"

export DEVKIT_ONECCL=$folder DEVKIT_ONECCL_BINDING=$binding
export PYTHONPATH=${here%/tests/stacks/oneccl}:$here/site${PYTHONPATH:+:$PYTHONPATH}
export LD_LIBRARY_PATH=$folder/intel/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
export CCL_ROOT=$folder/intel I_MPI_ROOT=$folder/intel FI_PROVIDER_PATH=$folder/intel/lib
# oneCCL's threads would spin, on cores that the ranks share.
export CCL_YIELD=sleep
# Loopback only, whatever fabric the machine has.
export FI_PROVIDER=tcp FI_TCP_IFACE=lo CCL_KVS_IFACE=lo GLOO_SOCKET_IFNAME=lo I_MPI_FABRICS=shm
exec "$@"
