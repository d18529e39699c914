import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# These need devices or workers set up before TensorFlow starts, so test_launches.py runs them.
collect_ignore = [] if "TEST_STRATEGY" in os.environ else ["strategies"]
