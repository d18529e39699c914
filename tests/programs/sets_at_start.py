"""After `init` with process sets, the devices can still be set up."""

import os
import sys

import pytest
import tensorflow as tf

import hvdtape as hvd

if sys.argv[1] == "communicator":
    from mpi4py import MPI

    pair = hvd.ProcessSet(MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2))
else:
    pair = hvd.ProcessSet([0, 2])
if sys.argv[1] == "mismatch":
    rank = int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    with pytest.raises(RuntimeError, match=r"rank 0 has process sets=\[0, 2\], rank 2 has"):
        hvd.init(process_sets=[pair if rank < 2 else hvd.ProcessSet([0, 1])])
    sys.exit()
hvd.init(process_sets=[pair])
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
if hvd.rank() != 1:
    assert tf.function(lambda: hvd.allreduce(float(hvd.rank()), process_set=pair))() == 1
