#!/usr/bin/env bash
# Kills a custom loop, and then a `fit`, at 30 random moments, restarts it each time, and compares
# with an unbroken run. Then takes workers from an elastic job 22 times, and gives it new ones.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

set_up
for way in loop fit; do
    python -m tests.recovery.soak --way "$way" "$@"
done
TEST_SOAK_ROUNDS=3 pytest -m slow tests/recovery/test_elastic.py -k soak
