#!/usr/bin/env bash
# Makes .venv, builds Horovod once, and runs the tests. Arguments go to pytest.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

set_up
pytest --numprocesses 2 --dist worksteal "$@"
