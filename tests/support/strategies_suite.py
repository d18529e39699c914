"""TEST_STRATEGY is KIND:DEVICES. Under a launcher, each rank has a strategy of its own."""

import os
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

import hvdtape as hvd

KIND, DEVICES = os.environ["TEST_STRATEGY"].split(":")
if "TEST_RANKS" in os.environ:
    hvd.init(timeout=float(os.environ.get("HVDTAPE_TIMEOUT", 120)))
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0],
    [tf.config.LogicalDeviceConfiguration()] * int(DEVICES),
)


def cpus(prefix):
    return tuple(f"{prefix}/device:CPU:{index}" for index in range(int(DEVICES)))


if KIND == "mirrored":
    STRATEGY = tf.distribute.MirroredStrategy(cpus(""))
else:
    # A worker takes all of its GPUs but only one CPU, and no argument changes that.
    with mock.patch.object(
        CollectiveAllReduceExtended,
        "_initialize_local_devices",
        lambda _, resolver, worker: (cpus(worker), "CPU"),
    ):
        STRATEGY = tf.distribute.MultiWorkerMirroredStrategy()


@pytest.fixture
def strategy():
    assert len(STRATEGY.extended.worker_devices) == int(DEVICES)
    return STRATEGY
