import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if "TEST_NCCL" in os.environ:
    from tests.gpu import stand_in

    stand_in.install()

# These need ranks or devices from the start, so test_launches.py runs them.
_NEEDS = {"ranks": "TEST_RANKS", "strategies": "TEST_STRATEGY", "keras2": "TEST_RANKS"}
_NEEDS["simulated"] = "TEST_SIMULATOR"
collect_ignore = [folder for folder, variable in _NEEDS.items() if variable not in os.environ]


def pytest_collection_modifyitems(items):
    """The longest launch starts first, so that the other tests run beside it and not before."""
    items.sort(key=lambda item: item.name != "test_the_behaviour_on_two_ranks")
