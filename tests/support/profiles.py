"""What a step has run on the CPU, as TensorFlow's profiler sees it."""

import tempfile
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2


def events_of(run):
    """The names of the ops, and of the instructions of XLA, in the order in which they began."""
    with tempfile.TemporaryDirectory() as folder:
        with tf.profiler.experimental.Profile(folder):
            run()
        profile = next(Path(folder).rglob("*.xplane.pb")).read_bytes()
    events = [
        (line.timestamp_ns * 1000 + event.offset_ps, plane.event_metadata[event.metadata_id].name)
        for plane in xplane_pb2.XSpace.FromString(profile).planes
        for line in plane.lines
        for event in line.events
    ]
    return [name for _, name in sorted(events)]


def programs_of(run):
    """How many programs of XLA's it launches."""
    events = events_of(run)
    return sum(
        e.startswith("CpuExecutable::Execute") or e.endswith("XLA GPU module") for e in events
    )
