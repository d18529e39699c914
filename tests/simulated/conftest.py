"""Two ranks run this folder's tests together, each on a simulated GPU."""

import os

import tensorflow as tf

import hvdtape as hvd

hvd.init(timeout=120)
os.environ["HOROVOD_HOSTNAME"] = os.environ.get("TEST_HOSTS", "aa")[hvd.rank()]
assert len(tf.config.get_visible_devices("GPU")) == 1
