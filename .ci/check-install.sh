#!/usr/bin/env bash
# Usage: check-install.sh PYTHON git|wheel
# Builds a wheel, from a git URL of the last commit or through an sdist of the working tree. Then installs it in a new
# environment, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$1" -m venv "$work/venv"
cd "$work"
unset PYTHONPATH
export SHUNTER_CACHE_DIR="$work/cache" PIP_DISABLE_PIP_VERSION_CHECK=1
case "$2" in
  git) venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "git+file://$checkout" ;;
  wheel) venv/bin/pip install --quiet build && venv/bin/python -m build --outdir dist "$checkout" >/dev/null ;;
  *) echo "usage: $0 PYTHON git|wheel" >&2; exit 2 ;;
esac
wheel=(dist/shunter-*.whl)
venv/bin/pip install --quiet "${wheel[0]}[vulkan,opencl]"

echo '[[1, 2], [3, 4]]' > a.json
venv/bin/shunter --version | grep -F "(commit $(git -C "$checkout" rev-parse HEAD)"
venv/bin/shunter devices
venv/bin/shunter devices --check
venv/bin/shunter run matmul a.json a.json -o product.csv
venv/bin/python - <<'PYTHON'
import os
import sys
from pathlib import Path

import shunter

assert shunter.__file__.startswith(sys.prefix), shunter.__file__
with shunter.Runtime() as runtime:
    a = runtime.load("a.json")
    assert runtime.load("product.csv").numpy().tolist() == [[7, 10], [15, 22]]
    # Their kernels are files of the package.
    for api in {"vulkan", "opencl"} & set(os.environ.get("SHUNTER_TEST_DRIVERS", "").split(",")):
        assert f"{api}:0/tiled" in runtime.backends(), runtime.devices()["unavailable"]
    for backend in runtime.backends():
        with runtime.use(backend):
            assert (a @ a).numpy().tolist() == [[7, 10], [15, 22]], backend
    # And so are the sources that exported programs link, and the dashboard.
    site = Path(shunter.__file__).parent.parent
    assert (site / "shunter/_export/native_sources/steps/plan.h").is_file()
    assert (site / "shunter_service/static/dashboard.html").is_file()
    runtime.pipeline().matmul(a, a).export("product.c", "c")
    print("Installed on Python", sys.version.split()[0], "and ran on", ", ".join(runtime.backends()))
PYTHON
