#!/usr/bin/env bash
# Two environments of the kinds that models bring with them, for EXECUTION_ENV_PATH.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p .tools/environments
cd .tools/environments

if [ ! -e numpy1/.done ]; then
  python3 -m venv numpy1
  numpy1/bin/python -m pip install --quiet --disable-pip-version-check numpy==1.26.4
  touch numpy1/.done
fi

if [ ! -e python310.tar.gz ]; then
  micromamba create --quiet --yes --prefix "$PWD/python310" --channel conda-forge \
    python=3.10 pip >/dev/null
  python310/bin/python -m pip install --quiet --disable-pip-version-check \
    numpy==1.26.4 msgspec==0.19.0
  python3 -m venv packer
  packer/bin/python -m pip install --quiet --disable-pip-version-check \
    conda-pack==0.8.1 setuptools==80.9.0
  packer/bin/conda-pack --quiet --prefix python310 --compress-level 1 --output python310.tar.gz
  rm -r packer
fi
