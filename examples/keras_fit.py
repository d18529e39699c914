"""Keras's fit, distributed by one line: horovodrun -np 2 python examples/keras_fit.py"""

import argparse

import keras
import task

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
task.add_arguments(parser)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--backup-dir", help="where to keep a backup, from which a new run resumes")
parser.add_argument("--save", help="a .keras file for the trained model")
arguments = parser.parse_args()

hvd.init()
keras.utils.set_random_seed(0)
train, test = task.load(arguments.data, arguments.data_dir)
model = task.classifier(train[0].shape[1])
model.compile(
    keras.optimizers.Adam(2e-3),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
hvd.distribute(model, compression="fp16")

callbacks = [keras.callbacks.ReduceLROnPlateau("loss", patience=2)]
if arguments.backup_dir:
    callbacks.append(keras.callbacks.BackupAndRestore(arguments.backup_dir))
model.fit(*hvd.shard(train), batch_size=32, epochs=arguments.epochs, callbacks=callbacks, verbose=2)

_, accuracy = model.evaluate(*hvd.shard(test), verbose=0)
if hvd.rank() == 0:
    print(f"test accuracy: {accuracy:.2%}")
    if arguments.save:
        model.save(arguments.save)
