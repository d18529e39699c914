#!/usr/bin/env bash
# Checks the NCCL handlers on a host that has a GPU, JAX and NCCL, but no TensorFlow.
#   export: on any machine, writes the native library and some real steps into build/gpu-steps.
#   run:    on that host, with a copy of the checkout and that folder. It takes under five minutes.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

folder=build/gpu-steps
case ${1:-} in
export)
    use_checkout
    TEST_NCCL=$(python -c 'from tests.gpu import libraries; print(libraries.stand_in()["TEST_NCCL"])')
    TEST_NCCL=$TEST_NCCL HVDTAPE_BACKEND=mpi mpirun --bind-to none -np 2 \
        python -m tests.gpu.export_steps "$folder"
    ;;
run) "${PYTHON:-python3}" -m tests.gpu.on_jax "$folder" ;;
*) echo "Usage: $0 export|run" >&2 && exit 2 ;;
esac
