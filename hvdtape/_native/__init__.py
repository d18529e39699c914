"""The C++ library in `src/`, and its bindings: shared memory, codecs, NCCL and the ledger."""
