#!/usr/bin/env bash
# PyTorch, for the tests of its engine. It is not in `dev`, because the default build is gigabytes.
# Point PIP_FIND_LINKS or PIP_EXTRA_INDEX_URL at its CPU build, which pip then prefers.
set -euo pipefail
cd "$(dirname "$0")/../.."

make --silent .venv/.dev
.venv/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt torch==2.13.0
