"""A fit that goes on when workers leave and join. docs/elastic.md says how to start it."""

import argparse
import os

import keras
import task

import hvdtape as hvd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=300)
arguments = parser.parse_args()

hvd.init()
train, test = task.load()
model = task.classifier(train[0].shape[1])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.SGD(0.02, momentum=0.9), loss, metrics=["accuracy"])
hvd.distribute(model)


@hvd.elastic.run
def learn() -> float:
    print(f"rank {hvd.rank()} of {hvd.size()} is process {os.getpid()}", flush=True)
    model.fit(*hvd.shard(train), batch_size=32, epochs=arguments.epochs, verbose=2)
    return model.evaluate(*hvd.shard(test), verbose=0)[1]


accuracy = learn()
if hvd.rank() == 0:
    print(f"test accuracy: {accuracy:.2%}")
