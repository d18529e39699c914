"""Has each rank keep and update only its part of an optimizer's state.

The optimizer is built for this rank's *parts*: variables that it owns whole, and flat variables
that join small variables and slices of large ones. Keras updates those, and the ranks then gather
the results.
"""
