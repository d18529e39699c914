#!/usr/bin/env bash
# Runs `doctor`, the ranks' suite and the step benchmark over NCCL on this host. One GPU is enough.
# It takes the active environment, which needs pytest, hypothesis, psutil and Horovod with NCCL.
# Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

require nvidia-smi mpirun
gpus=$(nvidia-smi --list-gpus | wc -l)
export HVDTAPE_BACKEND=horovod TF_FORCE_GPU_ALLOW_GROWTH=true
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

# The tests compare to 1e-6, which TensorFloat-32 cannot meet.
NVIDIA_TF32_OVERRIDE=0 TEST_RANKS=2 TEST_ENGINE=horovod-mpi \
    "${launch[@]}" python -m pytest -xsq -p no:cacheprovider "${@:-tests/ranks}"

mpirun --bind-to none -np "$gpus" python -m hvdtape bench --step
echo "All GPU checks passed."
