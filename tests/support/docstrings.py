"""The public functions and classes, and a way to run their docstrings' examples."""

import doctest
import importlib
import re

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


def _horovod_names():
    """What Horovod's modules have of their own, under the first name that each goes by."""
    names = {}
    for path in ("tensorflow", "tensorflow.keras", "keras", "keras.callbacks"):
        module = importlib.import_module(f"hvdtape.{path}")
        for name in module.__all__:
            value = getattr(module, name)
            is_horovods = getattr(value, "__module__", "").startswith("hvdtape._horovod")
            if is_horovods and value not in PUBLIC.values():
                names.setdefault(value, f"{path}.{name}")
    names[hvd.tensorflow.compression.Compressor] = "tensorflow.compression.Compressor"
    return {name: value for value, name in names.items()}


HOROVOD = _horovod_names()


def run(names):
    runner, parser = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), doctest.DocTestParser()
    for name in names:
        path = re.match(r"tensorflow\.keras|tensorflow|keras", name)
        module = importlib.import_module(f"hvdtape.{path[0]}") if path else hvd
        imports = {"hvd": module, "keras": keras, "np": np, "tf": tf, "__name__": "__main__"}
        docstring = (PUBLIC | HOROVOD)[name].__doc__
        assert runner.run(parser.get_doctest(docstring, imports, name, None, 0)).attempted, name
    assert not runner.failures
