#!/usr/bin/env bash
# MinIO, a real S3 server, for the tests of repositories in object storage. About 100 MB.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p .tools/bin

if [[ ! -x .tools/minio/bin/minio ]]; then
  micromamba create -y -q -p "$PWD/.tools/minio" -c conda-forge minio-server=2025.01.20.14.49.07
fi
ln -sf "$PWD/.tools/minio/bin/minio" .tools/bin/
