"""Lets the hook serve an optimizer of Keras 2. It is imported only when one turns up."""
