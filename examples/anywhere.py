"""One script for one device, MirroredStrategy, MultiWorkerMirroredStrategy and horovodrun.

python examples/anywhere.py                     one device, or this host's GPUs
python examples/anywhere.py --cpus 2            MirroredStrategy on two logical CPUs
TF_CONFIG=... python examples/anywhere.py       MultiWorkerMirroredStrategy
horovodrun -np 2 python examples/anywhere.py    one process per device

Each way trains on the same batches, and so ends with the same loss.
"""

import argparse
import os

import keras
import task
import tensorflow as tf

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--cpus", type=int, default=1, help="logical CPU devices to mirror on")
cpus = parser.parse_args().cpus

hvd.init()
if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
elif cpus > 1:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * cpus)
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))
elif len(tf.config.get_visible_devices("GPU")) > 1:
    strategy = tf.distribute.MirroredStrategy()
else:
    strategy = tf.distribute.get_strategy()

keras.utils.set_random_seed(0)
with strategy.scope():
    model = task.classifier(features=64)
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=1.0, gradient_accumulation_steps=2),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    hvd.distribute(model)

# A strategy divides each batch by itself. A launcher's ranks each take their part.
train, test = (
    hvd.shard(tf.data.Dataset.from_tensor_slices(split)).batch(64 // hvd.size())
    for split in task.load()
)
model.fit(train, epochs=4, shuffle=False, verbose=2)
loss, accuracy = model.evaluate(test, verbose=0)
if hvd.rank() == 0:
    print(f"test loss: {loss:.6f}, test accuracy: {accuracy:.2%}")
