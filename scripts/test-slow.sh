#!/usr/bin/env bash
# The slower tests: faults, elastic jobs, more ranks, more than 2 GiB, and every example.
# They need 24 GB of memory, and root for the network namespaces. Arguments go to pytest.
exec "$(dirname "$0")/test.sh" -m slow "$@"
