#!/usr/bin/env bash
# From the top of the checkout, with hvdtape's environment active: sbatch docker/slurm.sbatch
# Arguments go to the example.
#SBATCH --job-name=hvdtape
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# The default of one CPU would be shared by the input pipeline, Horovod's thread and the step.
#SBATCH --cpus-per-task=8
# --gpus-per-task would hide the neighbours' GPUs from NCCL. hvd.init() gives each rank its own.
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
# SIGTERM two minutes before the limit makes fit write a backup, and exit with status 143.
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Some versions of srun do not take that number from the job.
launch=(srun --mpi=pmix --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK")
status=0
"${launch[@]}" hvdtape doctor &&
    "${launch[@]}" python examples/keras_fit.py --backup-dir backup "$@" || status=$?

# By itself, Slurm requeues a job only when it pre-empts it, or when a node fails.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
