"""Tests in a folder that is named after a suite need ranks or devices from the start.

`test_launches.py` starts each suite as a job, and names it in `TEST_SUITE`.
"""

import gc
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "TEST_NCCL" in os.environ:
    from tests.gpu import stand_in

    stand_in.install()

SUITES = ("ranks", "strategies", "simulated", "keras2")
SUITE = os.environ.get("TEST_SUITE")
pytest_plugins = [f"tests.support.{SUITE}_suite"] if SUITE else []
gc.set_threshold(50_000)  # A trace makes many objects, and frees few.


@pytest.fixture(autouse=True)
def small_heap():
    """Freezes the modules, and what earlier tests have left. Garbage collection and hvdtape's
    searches of the heap would otherwise get slower with each test of a launch."""
    gc.collect()
    if len(gc.get_objects()) > 50_000:
        gc.freeze()


def pytest_ignore_collect(collection_path):
    folder = collection_path.parent.name
    is_of_another = (folder if folder in SUITES else None) != SUITE
    return (collection_path.is_file() and is_of_another) or None


def pytest_collection_modifyitems(items):
    """The longest launches start first, so that the other tests run beside them."""
    items.sort(key=lambda item: not item.name.startswith("test_the_semantics"))
