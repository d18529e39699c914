"""Runs the native library, and the steps of `export_steps.py`, on a GPU that has no TensorFlow.

It needs JAX and NCCL. Two ranks check each step's values, a mismatch and a killed peer, and time a
step beside the same one with no communication. One GPU is enough, but the two ranks then take
turns on it, so only the times of the rank that is left alone say anything.

With the environment of `libraries.stand_in`, all this runs on the CPU, except for the timing.
"""

import ctypes
import json
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from hvdtape._native import exports, nccl

DEADLINE = 280
STAND_IN = os.environ.get("TEST_NCCL")
ON_GROUP, ON_LEDGER = ("Start", "Done"), ("Enter", "Factor", "Leave", "Update")
"""The custom calls of a step, by what their first setting is the number of."""
_DEVICE_IN = 6  # Among the ledger's totals.


class Rank:
    def __init__(self, folder, rank, peer):
        import jax

        jax.config.update("jax_enable_x64", True)
        exports.PATH = folder / exports.PATH.name
        if STAND_IN:
            nccl.DRIVER, nccl.library_path = STAND_IN, lambda: STAND_IN
        self.jax, self.native, self.rank, self.peer = jax, exports.functions(), rank, peer
        self.folder, self.device = folder / f"rank{rank}", jax.devices()[0]
        self.steps = json.loads((self.folder / "steps.json").read_text())
        for name in (f"Hvdtape{op}" for op in (*ON_GROUP, *ON_LEDGER)):
            handler = ctypes.c_void_p(self.native.hvdtape_xla_handler(name.encode(), not STAND_IN))
            capsule = jax.ffi.pycapsule(handler)
            jax.ffi.register_ffi_target(name, capsule, platform="cpu" if STAND_IN else "CUDA")
        self.say(f"{self.device.device_kind}, JAX {jax.__version__}, NCCL {nccl.load(0)}")

    def say(self, text):
        if self.rank == 0:
            print(text, flush=True)

    def exchange(self, own):
        if self.rank == 0:
            self.peer.send(own)
            return [own, self.peer.recv()]
        other = self.peer.recv()
        self.peer.send(own)
        return [other, own]

    def connect(self, size, may_abort):
        self.size, self.ledger = size, self.native.hvdtape_ledger_open()
        self.group = nccl.NcclGroup(self.ledger, self.rank, size, may_abort)
        own = nccl.make_id() if self.rank == 0 else None
        self.group.connect(self.exchange(own)[0] if size > 1 else own)

    def agrees(self, digest):
        identity, header = np.array([digest, 0, 0, 0, 1]), np.empty(exports.HEADER_WORDS, np.int64)
        self.native.hvdtape_header(self.ledger, identity.ctypes.data, header.ctypes.data)
        headers = np.stack(self.exchange(header) if self.size > 1 else [header])
        return not self.native.hvdtape_ranks_disagree(headers.ctypes.data, len(headers))

    def compile(self, name):
        """Returns a function from a batch and the variables to their new values."""
        text = (self.folder / f"{name}.mlir").read_text()
        for ops, number in ((ON_GROUP, self.group.number), (ON_LEDGER, self.ledger)):
            first_setting = rf"(@Hvdtape(?:{'|'.join(ops)})\(.*?settings = array<i64: )\d+"
            text = re.sub(first_setting, rf"\g<1>{number}", text)
        options = self.jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
        program = self.device.client.compile_and_load(text, [self.device], options)
        return lambda values: [*values[:2], *program.execute(values)[: len(values) - 2]]

    def put(self, arrays):
        return [self.jax.device_put(array, self.device, may_alias=False) for array in arrays]

    def load(self, name):
        """The arguments, and the weights that one process ends with."""
        arrays = list(np.load(self.folder / f"{name}.npz").values())
        count = len(self.steps["checked"][name]["weights"])
        return arrays[:-count], arrays[-count:]

    def check_values(self, name):
        facts, step, (first, expected) = (
            self.steps["checked"][name],
            self.compile(name),
            self.load(name),
        )
        values = self.put(first)
        for _ in range(facts["steps"]):
            assert self.agrees(facts["digest"])
            values = self.jax.block_until_ready(step(values))  # JAX may launch from a thread.
        before, found = (flat(v[2 + place] for place in facts["weights"]) for v in (first, values))
        self.group.settle()
        error = np.linalg.norm(found - flat(expected)) / np.linalg.norm(flat(expected) - before)
        self.say(f"{name}: off by {error:.1e} of the change in one process")
        assert error <= facts["tolerance"], name
        assert np.allclose(*self.exchange(found), rtol=0, atol=1e-6), name

    def check_mismatch(self):
        digests = [self.steps["checked"][name]["digest"] for name in ("float32", "fp16")]
        assert not self.agrees(digests[self.rank])
        self.say("A mismatch is found before the launch, and the ranks go on:")
        self.check_values("fp16")

    def check_killed_peer(self):
        """After the header, so that the other's GPU is left waiting."""
        step, digest = self.compile("float32"), self.steps["checked"]["float32"]["digest"]
        values = self.jax.block_until_ready(step(self.put(self.load("float32")[0])))
        self.group.settle()
        assert self.agrees(digest)
        if self.rank == 1:
            signal.raise_signal(signal.SIGKILL)
        waited_in, totals = [], (ctypes.c_int64 * 16)()

        def watch():
            self.native.hvdtape_read_totals(self.ledger, totals)
            waited_in.append(totals[_DEVICE_IN])
            self.group.abort()

        self.native.hvdtape_begin_wait(self.ledger, 0, True)
        watchdog, began = threading.Timer(3, watch), time.monotonic()
        watchdog.start()
        try:
            self.jax.block_until_ready(step(values))
        except RuntimeError as error:
            assert "NCCL" in str(error) or "nccl" in str(error)
        watchdog.join()
        assert waited_in == [0], "The ledger does not show the wait."
        try:
            self.group.settle()
        except OSError as error:
            self.say(
                f"A killed peer: the wait ended after {time.monotonic() - began:.1f} s. {error}"
            )
        else:
            raise AssertionError("An aborted sum passed for whole.")

    def time_steps(self):
        random, medians = np.random.default_rng(0), {}
        for name, facts in self.steps["timed"].items():
            step, seconds = self.compile(name), []
            values = self.put(
                np.array(random.normal(0, 0.02, shape) if shape else value, dtype)
                for dtype, shape, value in facts["arguments"]
            )
            for _ in range(6):
                assert self.agrees(facts["digest"])
                began = time.perf_counter()
                for _ in range(5):
                    values = step(values)
                self.jax.block_until_ready(values)
                seconds.append((time.perf_counter() - began) / 5)
            medians[name] = statistics.median(seconds[1:])
            ratio = medians[name] / medians["no communication"]
            self.say(f"{self.size} ranks, {name}: {1000 * medians[name]:.2f} ms, {ratio:.3f}")


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def run_rank(folder, number, peer, gpus):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = "cpu" if STAND_IN else "cuda"
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
    if len(gpus) == 1:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{number}", "NCCL_SOCKET_IFNAME": "lo"}
        os.environ["NCCL_IB_DISABLE"] = "1"
    import jax.extend  # noqa: F401

    rank = Rank(folder, number, peer)
    rank.connect(2, may_abort=False)
    for name in rank.steps["checked"]:
        rank.check_values(name)
    rank.check_mismatch()
    if not STAND_IN:
        rank.time_steps()
    rank.group.settle()
    rank.exchange(None)
    rank.group.close()
    rank.connect(2, may_abort=True)
    rank.check_killed_peer()
    rank.group.close()
    rank.connect(1, may_abort=False)
    rank.jax.block_until_ready(rank.compile("float32")(rank.put(rank.load("float32")[0])))
    rank.group.settle()
    rank.say("The rank that is left goes on with a new communicator.")
    if not STAND_IN:
        rank.time_steps()


def visible_gpus():
    if STAND_IN or "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    listed = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True)
    return [str(number) for number in range(len(re.findall("^GPU ", listed, re.M)))]


def main(folder):
    context, gpus, end = (
        multiprocessing.get_context("spawn"),
        visible_gpus(),
        time.monotonic() + DEADLINE,
    )
    ranks = [
        context.Process(target=run_rank, args=(folder, number, peer, gpus))
        for number, peer in enumerate(context.Pipe())
    ]
    for rank in ranks:
        rank.start()
    ranks[0].join(end - time.monotonic())
    codes = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    if codes != [0, -signal.SIGKILL]:
        sys.exit(f"The check has failed. The ranks ended with {codes}, where None is not in time.")
    print("All checks on JAX passed.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
