"""What steps ask of the simulated GPU."""

import collections
import ctypes
import dataclasses
import gc
import tempfile
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

DRIVER = ctypes.CDLL("libcuda.so.1")
COMPUTING = ("kernel", "matmul", "op")


@dataclasses.dataclass
class Shape:
    lines: list[tuple[int, str, list[str]]]
    """For each request to the driver: its stream, its kind and the details."""
    programs: int
    peak_bytes: int

    def of(self, *kinds):
        return [line for line in self.lines if line[1] in kinds]

    @property
    def compute_stream(self):
        (stream,) = {stream for stream, _, _ in self.of(*COMPUTING)}
        return stream

    @property
    def waits(self):
        """TensorFlow also goes on only after each copy that it has put behind the computing."""
        ours, compute = {stream for stream, _, _ in self.of("nccl")}, self.compute_stream
        behind = [
            s for s, _, (other,) in self.of("awaits") if int(other) == compute and s != compute
        ]
        return len(self.of("sync")) + sum(stream not in ours for stream in behind)

    @property
    def bytes_to_host(self):
        return sum(int(size) for _, _, (size,) in self.of("to_host"))

    @property
    def collectives(self):
        """Their bytes, by their kind and NCCL's number for their type."""
        found = collections.Counter()
        for _, _, details in self.of("nccl"):
            for kind, number, size in (detail.split(":") for detail in details):
                found[kind, int(number)] += int(size)
        return found

    @property
    def matmuls_after_each_start(self):
        kinds = [kind for _, kind, _ in self.of("matmul", "nccl")]
        return [kinds[i:].count("matmul") for i, kind in enumerate(kinds) if kind == "nccl"]

    def __str__(self):
        return (
            f"{self.programs} programs, {self.waits} waits, {self.bytes_to_host} bytes to the "
            f"host, a peak of {self.peak_bytes / 1e6:.0f} MB"
        )


class Recorder:
    """Make it before the model, whose memory then counts."""

    def __init__(self):
        gc.collect()
        self._baseline = tf.config.experimental.get_memory_info("GPU:0")["current"]

    def start(self):
        tf.config.experimental.reset_memory_stats("GPU:0")
        self._folder = tempfile.TemporaryDirectory()
        options = tf.profiler.experimental.ProfilerOptions(device_tracer_level=0)
        tf.profiler.experimental.start(self._folder.name, options)
        DRIVER.simulator_log(f"{self._folder.name}/log".encode())

    def stop(self):
        DRIVER.simulator_log(None)
        tf.profiler.experimental.stop()
        with self._folder as folder:
            profile = next(Path(folder).rglob("*.xplane.pb")).read_bytes()
            text = Path(folder, "log").read_text()
        lines = [
            (int(stream), kind, rest) for stream, kind, *rest in map(str.split, text.splitlines())
        ]
        names = [
            plane.event_metadata[event.metadata_id].name
            for plane in xplane_pb2.XSpace.FromString(profile).planes
            for line in plane.lines
            for event in line.events
        ]
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] - self._baseline
        return Shape(lines, sum(name.endswith("XLA GPU module") for name in names), peak)
