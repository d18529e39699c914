"""A job of three ranks, of which 0 and 2 are a set. With MPI, a fourth process stays apart."""

import os
import sys
import time

import tensorflow as tf

import hvdtape as hvd

TIMEOUT = 8
if "HOROVOD_GLOO_RENDEZVOUS_ADDR" in os.environ:
    sets = [hvd.ProcessSet([0, 2]), hvd.ProcessSet([1])]
    hvd.init(timeout=TIMEOUT, process_sets=sets)
    own = sets[hvd.rank() % 2]
else:
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 3:
        hvd.init(comm=MPI.COMM_SELF, timeout=TIMEOUT)
        assert hvd.size() == 1
        sys.exit()
    three = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl([0, 1, 2]))
    own = hvd.ProcessSet(three.Split(three.rank % 2))
    hvd.init(comm=[0, 1, 2], timeout=TIMEOUT, process_sets=[own])
assert (hvd.size(), own.ranks) == (3, [1] if hvd.rank() == 1 else [0, 2])


def work(seconds):
    for _ in range(4 * seconds * (hvd.rank() != 1)):
        assert hvd.allreduce(tf.constant(float(hvd.rank())), process_set=own) == 1
        time.sleep(0.25)


work(2 * TIMEOUT)
hvd.barrier()  # Rank 1 has waited for longer than the timeout, while the others got on.
print(f"rank {hvd.rank()} is well", flush=True)
if hvd.rank() == 2:
    print(f"fault at {time.time()}", flush=True)
if hvd.rank():
    time.sleep(600)
work(1)
