"""The tape, the optimizer hook, the inventory of state, and the compiling of a step."""
