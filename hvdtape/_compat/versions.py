"""The newest releases that the tests have run on."""

import re

import keras
import tensorflow as tf

from hvdtape._compat.log import logger

NEWEST_TESTED = {"TensorFlow": (2, 22), "Keras": (3, 16)}


def warn_if_untested() -> None:
    installed = {"TensorFlow": tf.__version__, "Keras": keras.__version__}
    newer = [
        f"{name} {version}"
        for name, version in installed.items()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > NEWEST_TESTED[name]
    ]
    if newer:
        logger.warning(
            "hvdtape has not been tested with %s. To check it, run `hvdtape doctor` on two ranks.",
            " and ".join(newer),
        )
