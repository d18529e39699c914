"""Two ranks run this folder's tests together, each on a simulated GPU."""

import tensorflow as tf

import hvdtape as hvd

hvd.init(timeout=120)
assert len(tf.config.get_visible_devices("GPU")) == 1
