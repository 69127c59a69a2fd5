#!/usr/bin/env bash
# Prints a supported Python of another version than the given one; the given one if there is no other.
set -uo pipefail
minor=$("$1" -c 'import sys; print(sys.version_info.minor)')
for python in python3.{14..11} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python; do
  if "$python" -c "import ensurepip, sys; sys.exit(not 11 <= sys.version_info.minor != $minor)" 2>/dev/null; then
    exec "$python" -c 'import sys; print(sys.executable)'
  fi
done
echo "$1"
