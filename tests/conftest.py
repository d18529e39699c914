import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# These need ranks or devices from the start, so test_launches.py runs them.
_NEEDS = {"ranks": "TEST_RANKS", "strategies": "TEST_STRATEGY"}
collect_ignore = [folder for folder, variable in _NEEDS.items() if variable not in os.environ]
