#!/usr/bin/env bash
# Usage: side-by-side.sh 'TARGET [VARIABLE=VALUE...]'...
# Makes the targets two at a time, in this order, and goes on after a failure. Each one's output is shown whole once it
# has ended, and can be followed meanwhile in build/checks.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build/checks

run_target() {
  local words log result=passed TIMEFORMAT='%0Rs, with %0Us of CPU'
  read -ra words <<<"$1"
  log=build/checks/${words[0]}.log
  { time make "${words[@]}"; } >"$log" 2>&1 || result=FAILED
  printf '%s\n== make %s %s\n' "$(<"$log")" "$1" "$result"
  [[ $result == passed ]]
}
export -f run_target

status=0
printf '%s\0' "$@" | xargs --null --max-procs=2 --max-args=1 bash -c 'run_target "$1"' - || status=$?
echo "== $( ((status)) && echo FAILED || echo passed) in ${SECONDS}s"
exit "$status"
