#!/usr/bin/env bash
# Runs a command beside a one-node Slurm cluster on localhost, and stops the cluster afterwards:
#   sudo tests/local_slurm.sh .venv/bin/pytest tests/test_slurm.py
# It needs root and Debian's slurm-wlm and munge. All of its files are in a temporary folder.
set -euo pipefail

work="$(mktemp -d)"
chmod 755 "$work"
mkdir "$work/state" "$work/spool"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$work"' EXIT

export SLURM_CONF="$work/slurm.conf"
echo "CgroupPlugin=cgroup/v1" >"$work/cgroup.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=5
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
MaxArraySize=3
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=main Nodes=localhost Default=YES State=UP
CONF

mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munged.pid" --seed-file "$work/munged.seed" >"$work/munged.log" 2>&1 &
until [ -S "$work/munge.socket" ]; do sleep 0.1; done
slurmctld -D >"$work/slurmctld.log" 2>&1 &
slurmd -D -N localhost >"$work/slurmd.log" 2>&1 &

for _ in $(seq 30); do
  if [ "$(sinfo --noheader --format %t 2>/dev/null)" = idle ]; then
    DOMAINBED_FAIR_TEST_SLURM=1 "$@"
    exit
  fi
  sleep 1
done
tail "$work"/*.log >&2
exit 1
