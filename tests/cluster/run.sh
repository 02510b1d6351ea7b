#!/usr/bin/env bash
# Starts a private two-node Slurm on loopback, runs the tests marked `cluster` on it and on MPI, and stops it again.
# Needs root on Debian or Ubuntu, and installs the packages that are missing. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}
PATH=$PATH:/usr/sbin

if [ "$(id -u)" != 0 ]; then
    echo "error: Slurm's daemons need root. Run this in a container or a throwaway machine, as root." >&2
    exit 2
fi
if ! type slurmctld slurmd sbatch munged mpiexec.openmpi mpiexec.mpich >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurmctld slurmd slurm-client munge openmpi-bin mpich
fi

state=$(mktemp -d /tmp/devkit-slurm.XXXXXX)
chmod 755 "$state"
export SLURM_CONF=$state/slurm.conf
daemons=()

stop() {
    if [ ${#daemons[@]} -gt 1 ]; then
        timeout 10 scancel --partition=test || true
        for _ in $(seq 30); do
            [ -z "$(timeout 5 squeue -h 2>/dev/null)" ] && break
            sleep 1
        done
    fi
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    rm -rf "$state"
}
trap stop EXIT

read -r controller_port port1 port2 < <("$python" -c '
import socket
print(*[s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]])')

cat >"$SLURM_CONF" <<CONF
ClusterName=devkit
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$controller_port
SlurmUser=root
AuthInfo=socket=$state/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
LaunchParameters=use_interactive_step
InteractiveStepOptions="--interactive --preserve-env --pty /bin/bash --norc"
ReturnToService=2
StateSaveLocation=$state/controller
SlurmdSpoolDir=$state/%n
SlurmctldPidFile=$state/controller.pid
SlurmdPidFile=$state/%n.pid
NodeName=node01 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$port1 CPUs=4
NodeName=node02 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$port2 CPUs=4
PartitionName=test Nodes=node[01-02] Default=YES MaxTime=INFINITE
CONF
mkdir "$state"/{controller,node01,node02}

start() {
    "$@" >>"$state/log" 2>&1 &
    daemons+=($!)
}
wait_until() {
    for _ in $(seq 120); do
        eval "$1" && return
        sleep 0.5
    done
    cat "$state/log" >&2
    echo "error: Slurm did not come up." >&2
    exit 1
}

(umask 077 && head -c 1024 /dev/urandom >"$state/munge.key")
start munged --foreground --force --key-file="$state/munge.key" --socket="$state/munge.socket" \
    --pid-file="$state/munge.pid" --seed-file="$state/munge.seed"
wait_until '[ -S "$state/munge.socket" ]'
start slurmctld -D
start slurmd -D -N node01
start slurmd -D -N node02
wait_until '[ "$(sinfo -h -t idle -o %D 2>/dev/null)" = 2 ]'

"$python" -m pytest -m cluster tests/cluster "$@"
