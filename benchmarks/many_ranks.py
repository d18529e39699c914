"""Times one rank's control code in jobs of 64, 256 and 1,024 ranks.

The other ranks are simulated: the engine answers at once, with a copy of this rank's message for
each. So the figures hold all that Python does, and nothing of the network. The roll call runs
against the real store of `horovodrun`, on loopback.
"""

import collections
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf
from horovod.runner.http.guarded import make_secret
from horovod.runner.http.http_server import RendezvousHandler, RendezvousServer

from hvdtape._comm.calls import Call
from hvdtape._comm.engines.horovod import HorovodEngine
from hvdtape._comm.engines.protocol import Topology
from hvdtape._comm.engines.roll_calls import RendezvousRollCall
from hvdtape._comm.processes import ProcessCommunicator
from hvdtape._fit.metrics import logs
from hvdtape._fit.metrics.sources import MetricSources
from hvdtape._fit.step_notes import StepNote, StepNotes

SIZES = (2, 64, 256, 1024)


class Echo(HorovodEngine):
    rank, roll_call, comm, has_nccl = 0, None, None, False

    def __init__(self, size: int) -> None:
        self.size, self.members, self.topology = size, range(size), Topology(size=size)

    def allgather(self, tensor: tf.Tensor, key: str) -> tf.Tensor:
        own = tensor.numpy()
        return tf.constant(
            np.broadcast_to(own, (self.size, *own.shape)).reshape(-1, *own.shape[1:])
        )


def median_ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(200):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def steps(size: int, model: keras.Model) -> dict[str, float]:
    ranks = ProcessCommunicator(Echo(size), timeout=600)
    note, call = StepNote((32, 32), 7, 1, False, [None, 0]).encode(), Call("gradients")
    returned = [{"loss": tf.constant(1.0), "mae": tf.constant(1.0), "plain": tf.constant(2.0)}]

    def notes() -> None:
        ranks.headers.attach(note)
        ranks.headers.agree(call, own_keys=True, eager=True)
        StepNotes(ranks.headers.attached_notes()).proposals  # noqa: B018

    def combine() -> None:
        options = {"position": 1, "method": "auto", "keep_state": False}
        logs.combine(model, ranks, MetricSources(), {}, returned, [32], **options)

    return {
        "a step's header and notes, ms": median_ms(notes),
        "a batch's logs, ms": median_ms(combine),
        "a turn of lockstep, ms": median_ms(
            lambda: ranks.exchange(call, bytes(16)).heads(np.dtype(np.int64))
        ),
    }


def roll_call(size: int) -> dict[str, float]:
    """All ranks but the last post, and then read as often as their watchdogs do in a minute."""
    requests = []

    class Counting(RendezvousHandler):
        def parse_request(self) -> bool:
            requests.append(1)
            return super().parse_request()

    server = RendezvousServer()
    os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"] = "127.0.0.1"
    os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"] = str(server.start(Counting, "127.0.0.1"))
    waiting = [RendezvousRollCall(rank, size) for rank in range(size - 1)]
    began = time.perf_counter()
    with ThreadPoolExecutor(min(size, 256)) as pool:
        assert all(pool.map(lambda own: own.post(1), waiting))
        assert set(pool.map(lambda own: len(own.read()), waiting * 3)) == {size - 1}
    seconds = time.perf_counter() - began
    server.stop()
    return {"a roll call, requests": len(requests), "a roll call, s": seconds}


def main() -> None:
    os.environ["HVDTAPE_SHARED_MEMORY"] = "0"
    make_secret()
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    model.train_on_batch(np.ones((2, 4)), np.ones(2))
    rows = collections.defaultdict(list, ranks=list(SIZES))
    for size in SIZES:
        for name, figure in (steps(size, model) | roll_call(size)).items():
            rows[name].append(figure)
    for name, figures in rows.items():
        print(f"{name:<32}", *(f"{figure:>8.4g}" for figure in figures))


if __name__ == "__main__":
    main()
