#!/usr/bin/env bash
# Runs the backends' contract on MPICH and on Intel MPI, from their wheels, with no shared memory.
# Horovod is built for each, which takes minutes. Arguments name the wheels, as in `check-mpis.sh mpich`.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

use_checkout
checkout=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
(($#)) || set -- mpich impi-devel
for wheel; do (
    PATH=${PATH#"$root/.venv/bin:"}
    use_environment "$work/$wheel" --no-warn-conflicts "$wheel" mpi4py cmake
    # TensorFlow and the rest come from the checkout's environment.
    own=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf '%s\n' "$checkout" "$root" >"$own/checkout.pth"
    export I_MPI_ROOT=$VIRTUAL_ENV LD_LIBRARY_PATH=$VIRTUAL_ENV/lib
    export HVDTAPE_SHARED_MEMORY=0 TEST_SUITE=ranks TEST_RANKS=2
    python -c 'from mpi4py import MPI; print(MPI.Get_library_version().splitlines()[0])'
    python -m hvdtape install-horovod
    for engine in mpi4py:mpi horovod-mpi:horovod; do
        export TEST_ENGINE=${engine%:*} HVDTAPE_BACKEND=${engine#*:}
        timeout 1800 mpiexec -n 2 python -m pytest -xq -W ignore -p no:cacheprovider \
            -m "contract and not slow"
        echo "A stall names the missing rank."
        output=$(HVDTAPE_TIMEOUT=8 timeout 200 mpiexec -n 2 python tests/programs/faulty.py 600 2>&1) && exit 1
        grep "Ending the job: .* Missing ranks: 1" <<<"$output"
    done
); done
echo "The contract holds on: $*"
