"""Every rank runs the tests in `keras2/` together, with `TF_USE_LEGACY_KERAS=1`."""

import os

import hvdtape

hvdtape.init(timeout=float(os.environ.get("HVDTAPE_TIMEOUT", 120)))
