#!/usr/bin/env bash
# Makes .venv, builds Horovod once, and trains the example on two ranks. Arguments go to it.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

set_up
horovodrun -np 2 python examples/custom_loop.py "$@"
