#!/usr/bin/env bash
# Runs docker/slurm.sbatch on a Slurm cluster of one node, interrupts it twice, and compares its
# weights with those of an unbroken run. Run it as root. On Debian it needs these packages:
# slurmctld slurmd slurm-client munge libpmix-dev iproute2
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"
require ip unshare munged slurmctld slurmd sbatch
isolate "$@"

mkdir -p /run/munge /run/slurm/{state,spool,tmp} /run/work
hostname node
printf '127.0.0.1 localhost\n10.77.0.1 node\n' >/run/slurm/hosts
mount --bind /run/slurm/hosts /etc/hosts
ip link set lo up
ip address add 10.77.0.1/32 dev lo
mungekey --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed

export SLURM_CONF=/run/slurm/slurm.conf PYTHONUNBUFFERED=1
cat >$SLURM_CONF <<END
ClusterName=check
SlurmctldHost=node
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
TmpFS=/run/slurm/tmp
SlurmctldLogFile=/run/slurm/controller.log
SlurmdLogFile=/run/slurm/node.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
AuthInfo=cred_expire=10
PreemptType=preempt/partition_prio
PreemptMode=requeue
GresTypes=gpu
NodeName=node CPUs=2 Gres=gpu:4
PartitionName=spot Nodes=node Default=yes PriorityTier=1
PartitionName=urgent Nodes=node PriorityTier=2
END
# Slurm hands out whichever devices it is told are GPUs.
for n in 0 1 2 3; do mknod "/run/slurm/gpu$n" c 1 3; done
echo 'Name=gpu File=/run/slurm/gpu[0-3]' >/run/slurm/gres.conf
slurmctld
slurmd

cd /run/work
ln -s "$root/examples" .
trap '(($? == 0)) || tail --lines 20 /run/slurm/*.log /run/work/*.out' EXIT

# await COMMAND...: waits until it succeeds.
await() {
    local end=$((SECONDS + 300))
    until "$@"; do
        ((SECONDS < end)) || { echo "This never came true: $*" >&2 && exit 1; }
        sleep 0.2
    done
}
submit() {
    sbatch --parsable --nodes 1 --ntasks-per-node 2 --cpus-per-task 1 --output "$1.out" \
        "$root/docker/slurm.sbatch" --epochs 60 --save "$1.keras"
}
has() { [[ $(scontrol show job "$job") == *"$1"* ]]; }
has_reached() { grep --quiet --no-messages "^Epoch $1/" broken.out; }

echo "A step with one task needs no engine."
timeout 300 srun --ntasks 1 python -c 'import hvdtape as h; h.init(); assert h.backend() == "single"'

echo "An unbroken run."
job=$(submit unbroken)
await has JobState=COMPLETED

echo "A run that gets the signal which comes before the time limit."
job=$(submit broken)
await has_reached 5
scancel --signal TERM "$job"
await has Restarts=1

echo "A more urgent job pre-empts it."
await has_reached 25
sbatch --quiet --partition urgent --ntasks 2 --output /dev/null --wrap true
await has Restarts=2
await has JobState=COMPLETED

grep "holds a backup" broken.out
[[ $(grep --count "^Epoch 1/" broken.out) == 1 ]]
python - <<END
import keras
import numpy as np

found, expected = (keras.saving.load_model(f"{run}.keras") for run in ("broken", "unbroken"))
for value, wanted in zip(found.get_weights(), expected.get_weights(), strict=True):
    np.testing.assert_array_equal(value, wanted)
END
echo "After two restarts, the weights are those of the unbroken run."

echo "A job that is cancelled stays so."
rm broken.out
job=$(submit broken)
await has_reached 5
scancel "$job"
await has JobState=CANCELLED
sleep 5
has Restarts=0
echo "All Slurm checks passed."
