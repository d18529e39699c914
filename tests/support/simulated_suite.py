"""Two ranks run the tests in `simulated/` together, each on a simulated GPU."""

import os

import tensorflow as tf
from tensorflow.python.eager import context

import hvdtape as hvd
from hvdtape._comm.monitors import drift

# Kernels compute nothing here, so weights are garbage and must not be compared.
drift._FIRST = 1000

# By default the allocator rounds a buffer up by as much as 128 MB, which would blur every peak.
config = tf.compat.v1.ConfigProto()
config.gpu_options.experimental.internal_fragmentation_fraction = 1e-6
context.context()._config = config
hvd.init(timeout=120)
os.environ["HOROVOD_HOSTNAME"] = os.environ.get("TEST_HOSTS", "aa")[hvd.rank()]
assert len(tf.config.get_visible_devices("GPU")) == 1
