"""The `hvdtape` logger, whose level HVDTAPE_LOG_LEVEL sets."""

import logging
import os

logger = logging.getLogger("hvdtape")
_handler = logging.StreamHandler()
_LEVELS = ("debug", "info", "warning", "error")


def configure(rank: int) -> None:
    """Applies HVDTAPE_LOG_LEVEL, and gives messages a handler if the program has none."""
    if level := os.environ.get("HVDTAPE_LOG_LEVEL"):
        if level.lower() not in _LEVELS:
            raise ValueError(f"HVDTAPE_LOG_LEVEL={level!r} is unknown. Use one of {_LEVELS}.")
        logger.setLevel(level.upper())
    _handler.setFormatter(logging.Formatter(f"[hvdtape {rank}] %(levelname)s: %(message)s"))
    if not logger.hasHandlers():
        logger.addHandler(_handler)
        logger.propagate = False  # absl adds a root handler later, which would repeat each line.
