#!/usr/bin/env bash
# The real Triton, which a test uses as a remote engine.
exec "$(dirname "$0")/../../benchmarks/tritonserver" --install-only
