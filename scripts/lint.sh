#!/usr/bin/env bash
# Lints the Python, the C++, the Dockerfiles, the shell scripts and the YAML, type-checks the
# package, and builds the manual.
# shellcheck source=scripts/common.sh
source "$(dirname "$0")/common.sh"

use_checkout
ruff check .
ruff format --check .
mypy
sources=(hvdtape/_native/src/*.cc tests/native/collectives.cc)
clang-format --dry-run --Werror hvdtape/_native/src/*.{cc,h} tests/{gpu,native}/*.cc
printf '%s\0' "${sources[@]}" | xargs --null --max-procs "$(nproc)" --replace \
    clang-tidy --quiet {} -- -std=c++20 -Wall -Wextra -Ihvdtape/_native/src
mkdocs build --strict --config-file docs/mkdocs.yml --site-dir "$work/site"
hadolint docker/*.Dockerfile
shellcheck .ci/run scripts/*.sh benchmarks/*.sh docker/*.sh docker/*.sbatch
check-jsonschema --builtin-schema vendor.compose-spec docker/compose.yaml
check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
