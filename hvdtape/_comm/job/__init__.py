"""The one thing that the process holds: its job, and so its current communicator."""
