#!/usr/bin/env bash
# Runs `doctor`, the ranks' suite and the step benchmark over NCCL on this host. One GPU is enough.
# It takes the active environment, which needs the `cuda` and `dev` extras.
# With HVDTAPE_NCCL=0, and Horovod built with `--nccl`, it checks that path instead.
# Arguments go to `hvdtape bench --step`, as in `check-gpu.sh small`.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

require nvidia-smi mpirun
gpus=$(nvidia-smi --list-gpus | wc -l)

echo "With the settings that users get, a rank to each GPU"
unset TF_FORCE_GPU_ALLOW_GROWTH TF_DEVICE_MIN_SYS_MEMORY_IN_MB
mpirun --bind-to none -np "$gpus" python -m hvdtape doctor
mpirun --bind-to none -np "$gpus" python -m hvdtape bench --step "$@"

echo "On two ranks, and several jobs at once, which must share the GPUs' memory"
export TF_FORCE_GPU_ALLOW_GROWTH=true
launch=(mpirun --bind-to none -np 2)
if ((gpus == 1)); then
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over
    # loopback, which shows whether results are right but not how fast they come.
    export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
    # shellcheck disable=SC2016
    launch+=(bash -c 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"' rank)
fi

report=$("${launch[@]}" python -m hvdtape doctor) || { echo "$report" && exit 1; }
echo "$report"
grep --quiet "^GPU .*every collective is right" <<<"$report"
grep --quiet --extended-regexp "^path +(hvdtape's own NCCL|the NCCL of Horovod)" <<<"$report"

export TEST_ENGINE=horovod-mpi
grep --quiet "backend horovod$" <<<"$report" || TEST_ENGINE=mpi4py
# One job for each file, the largest first.
find tests/*/ranks -name 'test_*.py' -printf '%s %p\n' | sort --numeric-sort --reverse | cut -d' ' -f2 |
    TEST_SUITE=ranks TEST_RANKS=2 xargs --max-args 1 --max-procs "$((($(nproc) + 1) / 2))" \
        "${launch[@]}" python -m pytest -xsq -W ignore -p no:cacheprovider

echo "All GPU checks passed."
