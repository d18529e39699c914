"""The state that a codec keeps for a variable from one step to the next.

It is stored on the variable, keyed by the codec, and is freed with either. So whatever saves or
sends the variable finds it, without knowing which tape will use which codec.
"""

import weakref
from collections.abc import Mapping, Sequence

import tensorflow as tf

from hvdtape._compat import tf_compat
from hvdtape._compat.placement import HOST
from hvdtape._compat.types import Variable
from hvdtape._compat.variables import local_copies

RESIDUAL = "residual"
"""The error that a rank has yet to send. Only its mean over the ranks matters. All other parts of
the state are equal on every rank."""
RESCALE = "rescale"
"""By how much the loss scale has changed since the residual was stored."""

Values = Mapping[str, tf.types.experimental.TensorLike]


class CodecState:
    def __init__(self, values: Values, device: str) -> None:
        self.parts = {
            name: tf_compat.plain_variable(value, HOST if isinstance(value, int) else device)
            for name, value in values.items()
        }

    def load(self, values: Values) -> None:
        """Assigns saved values, except those whose shape has changed, as with another `rank`."""
        for name, value in values.items():
            if name in self.parts and self.parts[name].shape == getattr(value, "shape", ()):
                with tf.init_scope(), tf.device(self.parts[name].device):
                    self.parts[name].assign(value, read_value=False)


class _States:
    def __init__(self) -> None:
        self.by_codec: weakref.WeakKeyDictionary[object, CodecState] = weakref.WeakKeyDictionary()
        self.unclaimed: dict[str, tf.Variable] = {}
        """Values that were loaded before any codec had met the variable."""

    @property
    def newest(self) -> CodecState | None:
        return next(reversed(list(self.by_codec.values())), None)


def _states(variable: Variable) -> _States:
    return vars(local_copies(variable)[0]).setdefault("hvdtape_codec_states", _States())


def find_state(codec: object, variable: Variable) -> CodecState | None:
    return _states(variable).by_codec.get(codec)


def add_state(codec: object, variable: Variable, values: Values) -> CodecState:
    states = _states(variable)
    state = states.by_codec[codec] = CodecState(values, local_copies(variable)[0].device)
    state.load(states.unclaimed)
    states.unclaimed = {}
    return state


def newest_states(variables: Sequence[Variable]) -> dict[int, CodecState]:
    """Returns each variable's most recent codec state, by the variable's index."""
    held = _existing_states(variables).items()
    return {place: state for place, states in held if (state := states.newest)}


def _existing_states(variables: Sequence[Variable]) -> dict[int, _States]:
    held = (vars(local_copies(variable)[0]).get("hvdtape_codec_states") for variable in variables)
    return {place: states for place, states in enumerate(held) if states}


def follow_loss_scale(states: Sequence[CodecState], change: tf.Tensor) -> None:
    for state in states:
        state.parts[RESCALE].assign(state.parts[RESCALE] * change, read_value=False)


def named_parts(variables: Sequence[Variable]) -> dict[str, tf.Variable]:
    """Returns each part of the state under the key `codec.INDEX.PART`, by its variable's index."""
    return {
        f"codec.{place}.{name}": part
        for place, states in _existing_states(variables).items()
        for name, part in (states.newest.parts if states.newest else states.unclaimed).items()
    }


def load_parts(variables: Sequence[Variable], values: Values) -> None:
    """Undoes `named_parts`. Other names are passed over."""
    for key, value in values.items():
        if key.startswith("codec."):
            _, place, name = key.split(".")
            states = _states(variables[int(place)])
            if states.newest:
                states.newest.load({name: value})
            else:
                states.unclaimed[name] = tf_compat.plain_variable(value, HOST)


def drop_residuals(variables: Sequence[Variable]) -> None:
    """Zeroes the residuals after a rank was lost. The others' hold terms that only its own would
    have cancelled."""
    parts = named_parts(variables).items()
    load_parts(variables, {k: tf.zeros_like(v) for k, v in parts if k.endswith(RESIDUAL)})
