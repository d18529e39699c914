"""The ways in which a communicator's messages travel. `choice.py` picks one, once."""
