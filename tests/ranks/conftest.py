"""Every rank runs this folder's tests together. They also pass alone, as a world of one."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import hvdtape as hvd

hvd.init(timeout=float(os.environ.get("HVDTAPE_TIMEOUT", 120)))


def pytest_sessionstart():
    assert hvd.size() == int(os.environ.get("TEST_RANKS", 1))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Alone, the costliest tests show little that two ranks do not, so the slow suite has them."""
    costly = r"xla\b|every_optimizer|thousand|resuming|plateaus|plain_values|lstm"
    for item in items:
        if hvd.size() == 1 and re.match(f"tests/ranks/.*({costly})", item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["eager", "graph"])
def mode(request):
    """Wraps a step."""
    return tf.function if request.param == "graph" else lambda function: function


@pytest.fixture(params=["eager", "graph", "xla"])
def any_mode(request):
    modes = {"graph": tf.function, "xla": hvd.function(jit_compile=True)}
    return modes.get(request.param, lambda function: function)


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
