#!/usr/bin/env bash
# Installs the package if need be and runs `bigbird-ckpt demo` with the given arguments.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install_package
exec "$venv/bin/bigbird-ckpt" demo "$@"
