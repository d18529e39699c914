"""The collectives other than reductions, over a communicator that is handed to them."""
