#!/usr/bin/env bash
# From the top of the checkout, with hvdtape's environment active: sbatch docker/slurm.sbatch
#SBATCH --job-name=hvdtape
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
# SIGTERM two minutes before the limit makes fit write a backup and stop.
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

srun --mpi=pmix hvdtape doctor
srun --mpi=pmix --kill-on-bad-exit python examples/keras_fit.py --backup-dir backup
