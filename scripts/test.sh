#!/usr/bin/env bash
# Installs the package if need be and runs pytest with the given arguments.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install_package test
cd "$root"
exec "$venv/bin/python" -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup "$@"
