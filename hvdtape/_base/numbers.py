"""Checks the counts that users pass. It needs no TensorFlow, so that `hvd.run` can use it."""

import numbers


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} cannot be used. Pass a whole number, {least} or more.")
    return int(value)
