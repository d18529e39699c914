#!/usr/bin/env bash
# Builds Horovod with its own NCCL path, imports it, and runs the tests on it.
# It needs no GPU. Without HOROVOD_CUDA_HOME, it fetches CUDA 12 with micromamba.
# Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

if [[ -z ${HOROVOD_CUDA_HOME:-} ]]; then
    export HOROVOD_CUDA_HOME=$work/cuda
    if [[ ! -e $HOROVOD_CUDA_HOME/include/cuda_runtime.h ]]; then
        require micromamba
        micromamba create --yes --quiet --prefix "$HOROVOD_CUDA_HOME" --channel conda-forge \
            cuda-version=12.9 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cccl
        mkdir -p "$HOROVOD_CUDA_HOME/include"
        cp --recursive --symbolic-link --no-clobber "$HOROVOD_CUDA_HOME"/targets/*/include/* "$HOROVOD_CUDA_HOME/include"
    fi
fi
# One architecture proves the build, in a fraction of the time.
export HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-80}

use_environment "$work/nccl" --editable ".[cuda,openmpi,examples,dev]"
hvdtape install-horovod --nccl
python -c 'import hvdtape; assert hvdtape.nccl_built(); print("NCCL", hvdtape.nccl_built())'
pytest --numprocesses 2 --dist worksteal "$@"
