"""Keeps learning rates equal when callbacks change them on only some ranks."""

import keras

from hvdtape._compat.keras_compat import leaves
from hvdtape._compat.types import Json
from hvdtape._compat.variables import assign_locally, local_copies
from hvdtape._training.optimizers import optimizers_of
from hvdtape._training.state.inventory import rate_variables


def scale_momentum(optimizer: keras.Optimizer, factor: float) -> None:
    """Scales the velocities. That acts as multiplying `momentum`, which a graph holds as a
    constant."""
    for leaf in leaves(optimizer):
        for velocity in getattr(leaf, "momentums", None) or ():
            for copy in local_copies(velocity) if velocity is not None else ():
                copy.assign(copy * factor)


class Rates:
    """Spreads a rate to all ranks before a step, since an idle rank runs no batch callbacks."""

    def __init__(self, model: keras.Model) -> None:
        self.every_step = False
        """Reading a rate waits for the device, so by default only an epoch's first step does."""
        self.momentum_factor = 1.0
        """By how much a callback on this rank has scaled the momentum since the last step."""
        self._model = model

    def propose(self, position: int) -> Json:
        if position and not self.every_step:
            return None
        return [
            self.momentum_factor,
            [float(v.numpy()) for v in rate_variables(optimizers_of(self._model))],
        ]

    def decide(self, proposals: dict[int, Json], leader: int | None, position: int) -> None:
        chosen = None if leader is None else proposals[leader]
        if chosen is not None and any(own != chosen for own in proposals.values()):
            factor, rates = chosen
            for variable, rate in zip(
                rate_variables(optimizers_of(self._model)), rates, strict=True
            ):
                assign_locally(variable, rate)
            if factor != self.momentum_factor:
                scale_momentum(self._model.optimizer, factor / self.momentum_factor)
        self.momentum_factor = 1.0
