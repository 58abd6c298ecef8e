#!/usr/bin/env bash
# conda-forge's newest Python. It is built against an old glibc, so `os` lacks some functions.
set -euo pipefail
cd "$(dirname "$0")/../.."

if [[ ! -x .tools/conda-python/bin/python ]]; then
  micromamba create -y -q -p "$PWD/.tools/conda-python" -c conda-forge python=3.15 >/dev/null
fi
