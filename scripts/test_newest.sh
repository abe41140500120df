#!/usr/bin/env bash
# Installs from scratch as a user does, into the virtual environment that the argument names, and
# runs the demo and a few core tests. Set PYTHON to the newest Python that TensorFlow supports.
set -euo pipefail
cd "$(dirname "$0")/.."
export VENV=${1:?Give a folder for the virtual environment.}
scripts/demo.sh --output_dir="$VENV/demo"
"$VENV/bin/python" -m pip install --quiet --disable-pip-version-check pytest pytest-xdist hypothesis
exec "$VENV/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup \
  --fail-on-skip tests/recompute/replay/test_{autodiff,randomness,state}.py \
  tests/recompute/runtime/test_{internals,versions}.py \
  tests/recompute/layers/test_tiled_loss.py tests/core/test_reference.py
