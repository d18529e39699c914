"""Every rank runs the tests in the `ranks/` folders together. scripts/test-ranks.sh starts them."""

import os
import random
import shutil
import tempfile
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import hvdtape as hvd
from hvdtape._comm.job import current

hvd.init(timeout=float(os.environ.get("HVDTAPE_TIMEOUT", 120)), process_sets="dynamic")
assert hvd.size() == int(os.environ["TEST_RANKS"])
if hosts := os.environ.get("TEST_HOSTS"):  # A letter for each rank.
    os.environ["HOROVOD_HOSTNAME"] = hosts[hvd.rank()]
# Without a GPU, a second CPU device shows what would pass between the host and a device.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
tf.config.experimental.enable_tensor_float_32_execution(False)  # The tests compare to 1e-6.


@pytest.fixture(autouse=True)
def seeded(request):
    """Keras seeds its initializers from `random`. So weights differ by rank, but not by run."""
    random.seed(f"{request.node.name} {hvd.rank()}")


@pytest.fixture(autouse=True)
def checks_as_at_the_start():
    """`verify=False` holds until the next `distribute`, which may be another test's."""
    if ranks := current.job().communicator:
        ranks.shard_log.verify = None


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """Wraps a step."""
    return tf.function if request.param == "graph" else lambda function: function


def wrapper(name):
    modes = {"graph": tf.function, "xla": hvd.function(jit_compile=True)}
    return modes.get(name, lambda function: function)


@pytest.fixture(params=["eager", "graph", "xla"])
def any_mode(request):
    return wrapper(request.param)


@pytest.fixture(params=["eager", "graph", pytest.param("xla", marks=pytest.mark.slow)])
def xla_when_slow(request):
    """For a test with many cases, each of which would compile."""
    return wrapper(request.param)


@pytest.fixture
def shared_folder():
    folder = Path(hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else None))
    yield folder
    if hvd.rank() == 0:
        shutil.rmtree(folder)


@pytest.fixture
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")
