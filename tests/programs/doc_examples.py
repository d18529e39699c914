"""Runs the Python blocks of the pages given, and then the examples in the docstrings."""

import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import keras

import hvdtape as hvd
from tests.support import docstrings

sys.path.append(str(Path("examples").resolve()))
hvd.init(process_sets="dynamic")
folder = hvd.broadcast_object(tempfile.mkdtemp() if hvd.rank() == 0 else None)
os.chdir(folder)

for page in sys.argv[1:]:  # A page's blocks share their names.
    blocks = re.findall(r"^```python\n(.*?)^```", Path(page).read_text(), re.M | re.S)
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:  # AutoGraph reads the source.
        script.write("\n".join(blocks))
        script.flush()
        runpy.run_path(script.name)
    keras.mixed_precision.set_global_policy("float32")
    print(f"ran {page}")

is_first = hvd.rank() == 0
docstrings.run([name for name in docstrings.PUBLIC if name not in ("run", "shutdown")])
docstrings.run([*docstrings.HOROVOD, "shutdown"])
if is_first:
    shutil.rmtree(folder)
