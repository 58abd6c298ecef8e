#!/usr/bin/env bash
# The real tools that check the exported traces, the dashboards, reflection and deploy/. About 1.5 GB.
set -euo pipefail
cd "$(dirname "$0")/../.."
mkdir -p .tools/bin

link() { for path in "$@"; do ln -sf "$PWD/$path" .tools/bin/; done; }

# Unpacked and not installed, because installing the package starts a service.
if [[ ! -x .tools/prometheus/usr/bin/promtool ]]; then
  sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" apt-get update -qq
  (cd .tools && apt-get download -qq prometheus && dpkg -x prometheus_*.deb prometheus)
  rm .tools/prometheus_*.deb
fi
link .tools/prometheus/usr/bin/{prometheus,promtool}

if [[ ! -x .tools/conda/bin/otel-tui ]]; then
  micromamba create -y -q -p "$PWD/.tools/conda" -c conda-forge \
    kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 \
    docker-compose=5.5.1 otel-tui=0.7.1
fi
link .tools/conda/bin/{kube-apiserver,kubectl,helm,etcd,docker-compose,otel-tui}

if [[ ! -x .tools/grpcurl/bin/grpcurl ]]; then
  micromamba create -y -q -p "$PWD/.tools/grpcurl" -c conda-forge grpcurl=1.9.3
fi
link .tools/grpcurl/bin/grpcurl

if [[ ! -x .venv-mlflow/bin/mlflow ]]; then
  "${PYTHON:-python3}" -m venv .venv-mlflow
  .venv-mlflow/bin/python -m pip install -q --disable-pip-version-check --no-compile mlflow==3.18.2
fi
link .venv-mlflow/bin/mlflow
