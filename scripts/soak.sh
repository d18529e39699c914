#!/usr/bin/env bash
# Kills a job at 30 random moments, restarts it each time, and compares with an unbroken run.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

set_up
python -m tests.soak "$@"
