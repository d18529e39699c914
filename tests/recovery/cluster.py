"""Runs an elastic job on this machine, and replays in one process what its ranks recorded."""

import collections
import json
import sys
import time

import keras
import numpy as np

from tests.support import jobs

HOSTS = ("localhost", "127.0.0.1", "127.1")
"""Horovod takes each spelling of the loopback address for a host of its own."""
SAMPLES, BATCH = 48, 2


def data():
    """The first column holds each sample's number."""
    x = np.random.default_rng(0).normal(size=(SAMPLES, 4))
    return np.column_stack([np.arange(SAMPLES), x]), 3 + x[:, :1] - 2 * x[:, 1:2]


def build(accumulation, seed=0, kind=keras.Model):
    """It learns so slowly that its last weights still show every step."""
    inputs, start = keras.Input((5,), dtype="float64"), keras.initializers.GlorotUniform(seed)
    model = kind(
        inputs, keras.layers.Dense(1, kernel_initializer=start, dtype="float64")(inputs[:, 1:])
    )
    optimizer = keras.optimizers.SGD(2e-5, 0.9, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "mse", jit_compile=False)
    return model


class Cluster:
    def __init__(
        self,
        folder,
        hosts,
        *arguments,
        least=1,
        timeout=120,
        silence=None,
        cooldown=False,
        shared=(),
        program="elastic",
        **variables,
    ):
        """The hosts in `shared` act as one, and share memory."""
        self.folder = folder
        self.set_hosts(hosts)
        script = folder / "discover.sh"
        script.write_text('#!/bin/sh\ncat "$(dirname "$0")/hosts"\n')
        script.chmod(0o700)
        options = ["-np", len(hosts), "--min-np", least, "--max-np", 3, "--network-interface", "lo"]
        options += ["--blacklist-cooldown-range", 1, 1] * cooldown
        options += ["--gloo-timeout-seconds", silence] if silence else []
        command = [sys.executable, "-m", f"tests.programs.{program}", folder, *arguments]
        self.job = jobs.Job(
            ["horovodrun", *options, "--host-discovery-script", script, *command],
            HVDTAPE_TIMEOUT=str(timeout),
            TEST_SHARED_HOSTS=" ".join(shared),
            **variables,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.job.kill()

    def set_hosts(self, hosts):
        (self.folder / "draft").write_text("".join(f"{host}:1\n" for host in hosts))
        (self.folder / "draft").rename(self.folder / "hosts")

    def workers(self):
        """Each host's newest process, even if it is still starting."""
        found = [p for p in self.job.processes() if "HOROVOD_HOSTNAME" in p.info["environ"]]
        pythons = sorted((p for p in found if "python" in p.name()), key=lambda p: p.create_time())
        return {process.info["environ"]["HOROVOD_HOSTNAME"]: process for process in pythons}

    def records(self):
        texts = (path.read_text() for path in self.folder.glob("record.*"))
        return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]

    def wait_for_steps(self, ranks=None, count=3, since=None):
        """Returns rank 0's records of the first attempt that has begun since, and made so many."""
        end = time.monotonic() + jobs.DEADLINE
        while time.monotonic() < end and self.job.process.poll() is None:
            attempts = collections.defaultdict(list)
            for record in self.records():
                is_wanted = record["attempt"] > (since or 0) and ranks in (None, record["size"])
                if is_wanted and record["rank"] == 0:
                    attempts[record["attempt"]].append(record)
            for _, found in sorted(attempts.items()):
                if len(found) >= count:
                    return found
            time.sleep(0.1)
        raise AssertionError(f"No {count} steps on {ranks} ranks:\n{self.job.output}")

    def finish(self):
        (self.folder / "stop").touch()
        result = self.job.finish()
        assert result.status == 0, result.output
        return result.output

    def steps(self):
        """The records of each step as it counted, and the most steps that one change undid."""
        attempts = collections.defaultdict(lambda: collections.defaultdict(list))
        for record in self.records():
            attempts[record["attempt"]][record["step"]].append(record)
        steps, undone = [], 0
        for _, attempt in sorted(attempts.items()):
            assert min(attempt) <= len(steps)
            # The step that a change broke off is not one that it undid.
            undone = max(undone, len(steps) - 1 - min(attempt))
            steps[min(attempt) :] = [attempt[number] for number in sorted(attempt)]
        assert all(len(records) == records[0]["size"] for records in steps)
        return steps, undone

    def replay(self, accumulation=None):
        """The job's last weights, and those of one stock Keras process that makes its steps."""
        (x, y), model = data(), build(accumulation)
        for records in self.steps()[0]:
            rows = [row for record in records for row in record["samples"]]
            model.train_on_batch(x[rows], y[rows])
        return np.load(self.folder / "weights.npy"), flat(model)


def flat(model):
    return np.concatenate([np.ravel(value) for value in model.get_weights()])
