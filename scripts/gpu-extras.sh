#!/bin/sh
# Prints the extras that this machine's GPUs need. The argument, for tests, is a root other than /.
root=${1:-}
any() { [ -e "$1" ]; }

# The newest CUDA that the driver runs, which decides between CuPy's builds.
cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
# CUDA 13 compiles for no card before sm_75, though its first drivers still run them.
old_cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([0-6]\.|7\.[0-4])')
if [ "${cuda:-0}" -ge 13 ] && [ -z "$old_cards" ]; then echo cuda13; elif [ "${cuda:-0}" -ge 12 ]; then echo cuda12; fi

if [ -n "$cuda" ] || any "$root"/dev/dri/renderD* || any "$root"/dev/dxg || [ "$(uname)" = Darwin ]; then
  echo vulkan
  if any "$root"/etc/OpenCL/vendors/*.icd; then echo opencl; fi
fi
