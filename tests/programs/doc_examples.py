"""Runs the Python blocks of the pages given. A page's blocks share their names."""

import re
import runpy
import sys
import tempfile
from pathlib import Path

import keras

sys.path.append("examples")
for page in sys.argv[1:]:
    blocks = re.findall(r"^```python\n(.*?)^```", Path(page).read_text(), re.M | re.S)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:  # AutoGraph reads the source.
        script.write("\n".join(blocks))
        script.flush()
        runpy.run_path(script.name)
    keras.mixed_precision.set_global_policy("float32")
    print(f"ran {page}")
