"""Turns the ranks' metrics into the logs of the whole job."""
