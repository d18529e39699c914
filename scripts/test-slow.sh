#!/usr/bin/env bash
# The slower tests: more than 2 GiB, cut links, minute-long stalls, and the rest of the matrix.
# They need 24 GB of memory, and root for the network namespaces. Arguments go to pytest.
exec "$(dirname "$0")/test.sh" -m slow --numprocesses 0 "$@"
