"""What a rank of JAX or torch runs: the same training as `cases.training`.

They need an environment of their own, which run.py's help describes.
"""

import os
import resource
from collections.abc import Callable

import numpy as np
from turns import LIBRARY, RANK, SIZE, Results, Turn, serve, timed

os.environ["KERAS_BACKEND"] = "jax" if "JAX" in LIBRARY else "torch"


def keras_on_jax(model: str, steps: int, together: int) -> Turn:
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    port = os.environ["BENCHMARK_PORTS"].split()[0]
    jax.distributed.initialize(f"127.0.0.1:{port}", SIZE, RANK)
    import keras
    import workloads

    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    make_model, rows = workloads.MODELS[model]
    network = make_model()
    network.compile(keras.optimizers.Adam(1e-5), "mse", steps_per_execution=together)
    return workloads.fit_turn(network, _repeated(workloads.batch_for(network, rows, RANK), steps))


def keras_on_torch(model: str, steps: int, together: int) -> Turn:
    """As in Keras's guide to DDP: a Keras model in torch's loop, with torch's optimizer."""
    import workloads

    make_model, rows = workloads.MODELS[model]
    network = make_model()
    return _ddp(network, workloads.batch_for(network, rows, RANK), steps)


def plain_torch(model: str, steps: int, together: int) -> Turn:
    import torch
    import workloads
    from torch import nn

    torch.manual_seed(0)
    layers: dict[str, Callable[[], list[nn.Module]]] = {
        "tiny": lambda: [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)],
        "transformer": lambda: [
            nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6)
        ],
        "wide": lambda: [part for _ in range(24) for part in (nn.Linear(1024, 1024), nn.Tanh())],
    }
    network, (make_model, rows) = nn.Sequential(*layers[model]()), workloads.MODELS[model]
    same = make_model()
    assert same.count_params() == sum(weight.numel() for weight in network.parameters())
    batch = workloads.batch_for(same, rows, RANK)
    del same
    return _ddp(network, batch, steps)


def _ddp(network: object, batch: tuple[np.ndarray, np.ndarray], steps: int) -> Turn:
    import torch

    torch.distributed.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(wrapped.parameters(), 1e-5, fused=True)
    x, y = map(torch.from_numpy, batch)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(wrapped(x), y).backward()
        optimizer.step()

    return timed(step, steps)


def _repeated(batch: tuple[np.ndarray, np.ndarray], steps: int) -> object:
    import keras

    class Batches(keras.utils.PyDataset):
        num_batches = steps

        def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
            return batch

    return Batches()


def training(model: str, steps: int, together: int = 1) -> Results:
    make = {"Keras on JAX": keras_on_jax, "Keras on torch": keras_on_torch, "torch": plain_torch}
    turn = make[LIBRARY](model, steps, together)
    turn()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return {"fit": turn, "peak MB": [peak]}


if __name__ == "__main__":
    serve([training])
