"""Runs each example up to the line that trains, and has `hvd.verify` check its step instead."""

import runpy
import sys
import tempfile

import hvdtape as hvd
from tests.support import jobs

EXAMPLES = [  # Each with that line's start, and the arguments for `verify`.
    ("anywhere", "model.fit(", "model, train"),
    ("keras_fit", "model.fit(", "model, *hvd.shard(train)"),
    ("tfrecords", "backup = ", "model, batches"),
    ("elastic_fit", "@hvd.elastic.run", "model, *hvd.shard(task.load()[0])"),
    ("language_model", "hvd.distribute(model).fit(", "hvd.distribute(model), data"),
    ("language_model", "hvd.verify(", "gradients_of, data"),
    ("custom_loop", "scratch = ", "train_step, *hvd.shard((images, labels))"),
    ("retrieval", "backup = ", "train_step, hvd.shard(train[:64])"),
    ("combined", "for epoch in", "train_step, dataset"),
]

folder = jobs.ROOT / "examples"
# One would leave this process with a limit on its memory, and the other has a stock step.
others = {"task", "large_model", "fine_tune"}
assert {name for name, *_ in EXAMPLES} == {path.stem for path in folder.glob("*.py")} - others
scratch = tempfile.TemporaryDirectory()
sys.path.insert(0, str(folder))
for name, line, arguments in EXAMPLES:
    source, sys.argv = (folder / f"{name}.py").read_text(), [name]
    if name in ("tfrecords", "retrieval"):
        sys.argv.append(hvd.broadcast_object(scratch.name))
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:  # AutoGraph reads the source.
        file.write(f"{source[: source.index(line)]}unchecked = hvd.verify({arguments})\n")
        file.flush()
        unchecked = runpy.run_path(file.name)["unchecked"]
    if hvd.rank() == 0:
        print(f"{name} passes, but for {unchecked}", flush=True)
