"""Compares every public name and signature with those of the installed Horovod."""

import importlib
import inspect

import keras
import pytest
import tensorflow as tf

import hvdtape as hvd
import hvdtape.tensorflow as horovod
from hvdtape._compat import not_offered
from hvdtape._ops.codecs import parse_compression

PACKAGES = ["tensorflow", "tensorflow.keras", "keras"]
MODULES = [
    *PACKAGES,
    *(f"{package}.elastic" for package in PACKAGES),
    *(f"{package}.callbacks" for package in PACKAGES[1:]),
    "tensorflow.compression",
]
# Helpers that Horovod imports for its own use, and leaves out of its documentation.
HELPERS = {
    *("check_extension", "check_num_rank_power_of_2", "gpu_available", "split_list"),
    *("handle_average_backwards_compatibility", "is_version_greater_equal_than"),
    *("refs_to_vars", "vars_to_refs", "LocalGradientAggregationHelper"),
}
OPS = ("Average", "Sum", "Adasum", "Min", "Max", "Product")


def public_names(module):
    names = getattr(module, "__all__", None) or [n for n in vars(module) if not n.startswith("_")]
    is_own = lambda n: n in ("callbacks", "elastic") or not inspect.ismodule(getattr(module, n))  # noqa: E731
    return set(filter(is_own, names)) - HELPERS


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [p for p in found if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"]


def translate(parameter):
    """Horovod's default, as ours."""
    import horovod.tensorflow as installed

    if parameter.name == "op" and parameter.default is not None:
        return next(getattr(hvd, op) for op in OPS if getattr(installed, op) == parameter.default)
    if parameter.name == "average":  # True and None both average.
        return None
    ours = {"compression": horovod.Compression.none, "process_set": hvd.global_process_set}
    return ours.get(parameter.name, parameter.default)


def assert_same_signature(ours, theirs, name):
    wanted, found = parameters(theirs), parameters(ours)
    if any(p.kind is p.VAR_KEYWORD for p in inspect.signature(ours).parameters.values()):
        wanted = wanted if found else []
    assert [p.name for p in found[: len(wanted)]] == [p.name for p in wanted], name
    assert all(p.default is not p.empty for p in found[len(wanted) :]), name
    for own, other in zip(found, wanted, strict=False):
        assert other.default is other.empty or own.default == translate(other), (name, own.name)


@pytest.mark.parametrize("path", MODULES)
def test_every_name_and_signature(path):
    ours, theirs = (importlib.import_module(f"{root}.{path}") for root in ("hvdtape", "horovod"))
    names = public_names(theirs) - set(not_offered._REMEDIES)
    assert names
    assert names <= set(ours.__all__)
    for name in names:
        own, other = getattr(ours, name), getattr(theirs, name)
        if name == "init":
            other = importlib.import_module("horovod.common.basics").HorovodBasics.init
        if inspect.isclass(other):
            assert inspect.isclass(own), name
            bases = [base for base in other.__mro__ if base.__module__.startswith("horovod")]
            held = {n for base in bases for n, value in vars(base).items() if callable(value)}
            # Only Horovod's elastic driver calls `on_hosts_updated`.
            methods = {n for n in held if not n.startswith("_")} - {"on_hosts_updated"}
            assert methods <= set(dir(own)), name
            own, other = own.__init__, other.__init__
        if callable(other):
            assert_same_signature(own, other, name)


def test_only_names_of_tensorflow_1_are_missing():
    with pytest.raises(RuntimeError, match=r"TensorFlow 1\. Use hvd\.broadcast_variables"):
        horovod.broadcast_global_variables(0)
    with pytest.raises(AttributeError, match=r"TensorFlow 1\. Use hvd\.callbacks"):
        horovod.BroadcastGlobalVariablesHook  # noqa: B018
    assert set(horovod.__all__) - set(hvd.__all__) == {"broadcast_global_variables"}


def test_horovods_compressions_cast_but_reduce_by_the_scaled_codec():
    class Own(horovod.Compression.fp16):
        pass

    packed, context = horovod.Compression.fp16.compress(tf.constant(1.5, tf.float64))
    restored = horovod.Compression.fp16.decompress(packed, context)
    assert (packed.dtype, restored.dtype, float(restored)) == (tf.float16, tf.float64, 1.5)
    assert parse_compression(horovod.Compression.fp16) is hvd.Compression.fp16
    assert repr(parse_compression(Own)) == "Own"


def test_synchronized_batch_norm_is_a_class_whose_layers_are_stock():
    layer = hvd.SyncBatchNormalization(1, momentum=0.5)
    assert type(layer) is keras.layers.BatchNormalization
    assert (layer.axis, layer.momentum, layer.synchronized) == (1, 0.5, True)
    assert isinstance(layer, hvd.SyncBatchNormalization)
    assert not isinstance(keras.layers.BatchNormalization(), hvd.SyncBatchNormalization)
