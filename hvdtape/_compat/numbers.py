"""Checks the counts and switches that users pass. It needs no TensorFlow, for `hvd.run`."""

import numbers


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} cannot be used. Pass a whole number, {least} or more.")
    return int(value)


def switch(name: str, value: object) -> bool:
    """Checks a boolean option. Plain `bool` would take any text for True, "no" included."""
    if isinstance(value, str) or value not in (True, False, None):
        raise ValueError(f"{name}={value!r} cannot be used. Pass True or False.")
    return bool(value)
