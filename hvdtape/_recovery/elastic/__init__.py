"""Goes on training when workers leave and join, on top of Horovod's elastic driver."""
