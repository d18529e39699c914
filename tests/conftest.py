"""Tests in a folder that is named after a suite need ranks or devices from the start.

`test_launches.py` starts each suite as a job, and names it in `TEST_SUITE`.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "TEST_NCCL" in os.environ:
    from tests.gpu import stand_in

    stand_in.install()

SUITES = ("ranks", "strategies", "simulated", "keras2")
SUITE = os.environ.get("TEST_SUITE")
pytest_plugins = [f"tests.support.{SUITE}_suite"] if SUITE else []


def pytest_ignore_collect(collection_path):
    folder = collection_path.parent.name
    is_of_another = (folder if folder in SUITES else None) != SUITE
    return (collection_path.is_file() and is_of_another) or None


def pytest_collection_modifyitems(items):
    """The longest launches start first, so that the other tests run beside them."""
    items.sort(key=lambda item: not item.name.startswith("test_the_semantics"))
