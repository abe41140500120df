# Sourced by demo.sh and test.sh. Makes or reuses the virtual environment $VENV (default: .venv
# in the checkout) with $PYTHON (default: python3), and installs the checkout into it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${VENV:-$root/.venv}

# Usage: install_package [EXTRA]. Does nothing if this setup.py is installed already.
install_package() {
  local python=${PYTHON:-python3} stamp=$venv/installed-${1:-base}
  if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "error: $python is not Python 3.11 or later; set PYTHON to one that is." >&2
      exit 1
    fi
    "$python" -m venv "$venv"
  fi
  local wanted
  wanted=$(echo "$root" && cat "$root/setup.py")
  if [[ ! -f $stamp || $(cat "$stamp") != "$wanted" ]]; then
    echo "Installing into $venv; the first time takes a few minutes." >&2
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
      --editable "$root${1:+[$1]}"
    echo "$wanted" >"$stamp"
  fi
}
