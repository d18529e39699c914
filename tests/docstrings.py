"""The public functions and classes, and a way to run their docstrings' examples."""

import doctest

import keras
import numpy as np
import tensorflow as tf

import hvdtape as hvd

PUBLIC = {
    prefix + name: value
    for prefix, module in {"": hvd, "callbacks.": hvd.callbacks, "elastic.": hvd.elastic}.items()
    for name in module.__all__
    if callable(value := getattr(module, name))
} | {
    "Compression.powersgd": hvd.Compression.powersgd,
    "DistributedGradientTape.gradient": hvd.DistributedGradientTape.gradient,
}


def run(names):
    runner, parser = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), doctest.DocTestParser()
    for name in names:
        imports = {"hvd": hvd, "keras": keras, "np": np, "tf": tf, "__name__": "__main__"}
        result = runner.run(parser.get_doctest(PUBLIC[name].__doc__, imports, name, None, 0))
        assert result.attempted, name
    assert not runner.failures
