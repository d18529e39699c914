"""The C++ library in `src/`, for tensors in host memory: shared memory, codecs and the ledger."""
