"""Horovod's callbacks, batch norm and `load_model` for Keras 2, imported only if that is used."""
