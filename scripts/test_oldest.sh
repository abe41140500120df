#!/usr/bin/env bash
# Runs the library's core tests on the oldest versions that setup.py allows, in the virtual
# environment that the argument names.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:?Give a folder for the virtual environment.}
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --editable . \
  'tensorflow==2.21.*' 'keras==3.13.*' sentencepiece==0.2.2 keras-hub==0.29.1 \
  pytest pytest-xdist hypothesis
exec "$venv/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup \
  --fail-on-skip -m "not slow or oldest" tests/text tests/recompute/replay \
  tests/recompute/runtime/test_{internals,versions}.py \
  tests/recompute/layers/test_{layers,keras_methods}.py \
  tests/recompute/tiling/test_{dropout_runs,keras_hub,space,sparing}.py
