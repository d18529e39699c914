"""How much each replica's batch counts in a reduction."""

import collections
import contextlib
import enum
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from hvdtape._comm.communicator import Communicator
from hvdtape._comm.engines.strategy import replica_number
from hvdtape._comm.host import HostVariable
from hvdtape._comm.weights import Weight
from hvdtape._compat import tf_compat
from hvdtape._compat.ops import ReduceOp
from hvdtape._compat.placement import current_device, on_host, outside_xla_if_split, refuse_v1_graph


class Share(enum.Enum):
    """The factors that are not those of a reduction op."""

    OF_REPLICA = enum.auto()
    """The replica's number of samples, divided by the mean over all replicas."""
    OF_RANK = enum.auto()
    """The rank's number of samples, divided by the mean over all ranks."""
    OF_LOSS = enum.auto()
    """The factor of the op by which the hook will reduce a plain tape's gradients."""
    IS_FIRST_RANK = enum.auto()
    """1 on the first rank that has samples, and otherwise 0."""


Purpose = ReduceOp | Share | None
Factors = Mapping[Purpose, tuple[float, ...]]
"""The factor of each of this process's replicas. None stands for the default op."""


class SampleWeights:
    """Holds the factors, which are all 1 except in a step whose batches differ in size.

    The user's own step calls the reductions, maybe in a function that was traced before `fit` or
    `lockstep` began. So every graph reads the factors from variables.
    """

    def __init__(self, members: Communicator) -> None:
        self._members = members
        self._factors: Factors = {}
        self._steps: dict[object, Factors] = {}
        self._variables: dict[tuple[Purpose, int, str], tf.Variable] = {}
        self._loss_op: ReduceOp | None = None
        self._uneven = HostVariable(np.array(False))
        self.gradient_reductions: collections.Counter[ReduceOp | None] = collections.Counter()
        """How often gradients have been reduced by each op. Those with a weight count as sums."""
        self.gathers = 0
        """How often the user's code, or a loss, has gathered the members' rows."""

    @contextlib.contextmanager
    def during_step(self, factors: Factors) -> Iterator[None]:
        """Sets the factors for one step. If loops are nested or zipped, the latest step's factors
        apply."""
        key = object()
        self._steps[key] = factors
        self.set(factors)
        try:
            yield
        finally:
            del self._steps[key]
            self.set(next(reversed(self._steps.values()), {}))

    @property
    def is_set(self) -> bool:
        """Whether any factor differs from 1."""
        return bool(self._factors)

    def set(self, factors: Factors) -> None:
        factors = {op: found for op, found in factors.items() if set(found) != {1}}
        if factors != self._factors:
            self._factors = factors
            self._uneven.write(np.array(not all(isinstance(op, Share) for op in factors)))
            self._write_variables()

    def weigh_loss_for(self, op: ReduceOp | None) -> bool:
        """Sets the op by which the loss is weighed. Returns False if the step has already used a
        different factor."""
        before, self._loss_op = self._loss_op, op
        if self._factors.get(op) == self._factors.get(before):
            return True
        with tf.init_scope():
            self._write_variables()
        return not tf.executing_eagerly()

    def factor(self, part: Share) -> tf.Tensor:
        weight = self.read(part)
        return weight.factor if weight else tf.constant(1.0)

    def read(self, op: Purpose, device: str | None = None) -> Weight | None:
        """The weight of the calling replica's values, when `op` reduces them."""
        replica = replica_number()
        if tf.executing_eagerly():
            is_set = self._resolve(op) in self._factors
            return Weight(tf.constant(self._factor(op, replica))) if is_set else None
        refuse_v1_graph()
        device = device or current_device()
        if (key := (op, replica, device)) not in self._variables:
            self._variables[key] = tf_compat.plain_variable(self._factor(op, replica), device)
        # XLA could not read it if the step ran on another device.
        with contextlib.nullcontext() if self._members.compiles_calls() else outside_xla_if_split():
            return Weight(self._variables[key].read_value(), self._is_uneven)

    def _write_variables(self) -> None:
        for (op, replica, _), variable in self._variables.items():
            with tf.device(variable.device):
                variable.assign(self._factor(op, replica), read_value=False)

    def _resolve(self, op: Purpose) -> Purpose:
        return self._loss_op if op is Share.OF_LOSS else op

    def _factor(self, op: Purpose, replica: int) -> float:
        factors = self._factors.get(self._resolve(op), (1.0,))
        return float(factors[replica % len(factors)])

    def _is_uneven(self) -> tf.Tensor:
        with on_host():
            return self._uneven.in_graph.read_value()
