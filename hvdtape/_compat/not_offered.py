"""Horovod's names for TensorFlow 1, and what to use in their place."""

_REMEDIES = {
    "broadcast_global_variables": "Use hvd.broadcast_variables.",
    "BroadcastGlobalVariablesHook": "Use hvd.callbacks.BroadcastGlobalVariablesCallback.",
}


def error(module: str, name: str) -> AttributeError:
    if name in _REMEDIES:
        return AttributeError(f"Horovod's `{name}` belongs to TensorFlow 1. {_REMEDIES[name]}")
    return AttributeError(f"module {module!r} has no attribute {name!r}")
