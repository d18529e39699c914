#!/usr/bin/env bash
# Runs tests from the ranks/ folders on two ranks, or on TEST_RANKS. Arguments go to pytest.
# It takes the .venv that scripts/test.sh made. HVDTAPE_BACKEND chooses the backend.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

export PATH=$root/.venv/bin:$PATH TEST_SUITE=ranks TEST_RANKS=${TEST_RANKS:-2} TEST_ENGINE=horovod-mpi
[[ ${HVDTAPE_BACKEND:-} != mpi ]] || TEST_ENGINE=mpi4py
mpirun --bind-to none -np "$TEST_RANKS" pytest -xsq -p no:cacheprovider "$@"
