#!/usr/bin/env bash
# Usage: check.sh [cpu] [vulkan] [cuda]
# Builds the images, by default all, and tries each with its own command and health check. It needs no container engine
# and no image registry: a root made from this machine's apt sources stands in for the base image.
# Needs Debian, root, overlayfs, buildah, mmdebstrap, iproute2, curl, git and jq.
#   SETS, EXTRAS  the build arguments, which by default are the Dockerfile's own
#   WORK          a folder that keeps the layers from one run to the next
set -euo pipefail
cd "$(dirname "$0")/.."
(($#)) || set -- cpu vulkan cuda

work=${WORK:-$(mktemp -d)}
mkdir -p "$work"
server= network= key= SETS=${SETS:-} EXTRAS=${EXTRAS:-}
commit=$(git rev-parse HEAD)
export BUILDAH_ISOLATION=chroot
builder=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver overlay)

finish() {
    [[ -z $server ]] || kill -KILL -- "-$server" 2>/dev/null || true
    [[ -z $network ]] || kill "$network"
    "${builder[@]}" rm --all >/dev/null || true
    umount "$work/storage/overlay" 2>/dev/null || true
    [[ -n ${WORK:-} ]] || rm -rf "$work"
}
trap finish EXIT

fail() {
    echo "FAILED: $1" >&2
    [[ ! -f $work/log ]] || cat "$work/log" >&2
    exit 1
}

make_base() {
    local sources=() file proxy suite base
    for file in /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources; do
        if [[ -s $file ]]; then sources+=("$file"); fi
    done
    proxy=$(apt-config dump Acquire::http::Proxy)
    # shellcheck source=/dev/null
    suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mmdebstrap --quiet --variant=apt ${proxy:+--aptopt="$proxy"} --dpkgopt=force-unsafe-io \
        "$suite" "$work/root.tar" "${sources[@]}"
    base=$("${builder[@]}" from scratch)
    "${builder[@]}" add --quiet "$base" "$work/root.tar" / >/dev/null
    "${builder[@]}" config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$base"
    "${builder[@]}" commit --quiet --rm "$base" stand-in >/dev/null
    rm "$work/root.tar"
}

# pip in the build gets this machine's index and certificates, as mounts that stay out of the image.
pip_setting() { python3 -m pip config get "global.$1" 2>/dev/null || true; }

build() {
    local index=${PIP_INDEX_URL:-$(pip_setting index-url)} cert=${PIP_CERT:-$(pip_setting cert)}
    printf '%s\n' "[global]" ${index:+"index-url = $index"} ${cert:+"cert = /run/pip-cert.pem"} >"$work/pip.conf"
    "${builder[@]}" bud --layers --pull-never --format docker --file docker/Dockerfile --target "$1" --tag "shunter:$1" \
        --build-arg BASE=stand-in --build-arg COMMIT="$commit" --build-arg SETS="$SETS" --build-arg EXTRAS="$EXTRAS" \
        --volume "$work/pip.conf:/etc/pip.conf:ro" ${cert:+--volume "$cert:/run/pip-cert.pem:ro"} . >"$work/log" 2>&1 ||
        fail "the $1 image was not built"
}

# The image's command listens on port 8000 of every address, so it gets a network that has only loopback.
make_network() {
    unshare --net sh -c 'ip link set lo up && echo && exec sleep infinity' >"$work/network" &
    network=$!
    until [[ -s $work/network ]]; do kill -0 "$network" && sleep 0.1; done
}
isolated() { nsenter --net="/proc/$network/ns/net" "$@"; }

inside() { isolated "${builder[@]}" run "${run_flags[@]}" "$container" -- "$@" </dev/null; }
setting() { "${builder[@]}" inspect --type image "shunter:$target" | jq -r ".Docker.config | $1"; }
ask() { isolated curl --silent --show-error --fail-with-body -H "Authorization: Bearer $key" "127.0.0.1:8000$1" "${@:2}"; }
# expect FILTER ROUTE [CURL'S ARGUMENTS]: the answer must satisfy the jq filter.
expect() {
    local answer
    answer=$(ask "${@:2}") && jq -e "$1" <<<"$answer" >/dev/null || fail "$2 gave $answer, which is not $1"
}
eventually() {
    local deadline=$((SECONDS + 90))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "still failing: $*"
        sleep 0.5
    done
}

start() {
    : >"$work/log" # or the last start's lines could be read
    set -m # The service gets a process group of its own.
    inside "${command[@]}" >"$work/log" 2>&1 &
    server=$!
    set +m
    eventually grep 'Serving on' "$work/log"
    [[ -n $key ]] || key=$(inside cat /var/lib/shunter/shunter-api-key)
    eventually ask /ready
    inside "${health_check[@]}" || fail "the health check fails while the service is up"
}

# As an engine does, this sends SIGTERM to the image's command alone.
stop() {
    kill "$(isolated ss --no-header --listening --tcp --processes 'sport = 8000' | grep -oP 'pid=\K\d+' | sort -u)"
    wait "$server" || fail "the service did not stop cleanly"
    server=
}

# Only the vulkan image has a device here, Mesa's software one. The others must say that they have no GPU.
try_device_check() {
    local report filter='.devices == [] and (.has_gpu | not)'
    [[ $target != vulkan ]] || filter='[.devices[].kernels[].verdict] | unique == ["right"]'
    report=$(inside shunter devices --check --json) && jq -e "$filter" <<<"$report" >/dev/null ||
        fail "shunter devices --check gave $report, which is not $filter"
}

# Dask and matplotlib work where their extras were asked for. Elsewhere they are absent, and their flags say what to do.
try_extras() {
    local extras=,$EXTRAS, said
    [[ $target == cpu ]] || extras+=cluster,
    if [[ $extras == *,cluster,* ]]; then
        inside dask worker --help >/dev/null || fail "the image cannot be a Dask worker"
    else
        ! said=$(inside timeout 60 shunter serve --cluster local 2>&1) && [[ $said == *EXTRAS=cluster* ]] ||
            fail "without Dask, --cluster said: $said"
    fi
    if said=$(inside shunter bench --op add --size 8 --plot /tmp/plot.png 2>&1); then
        [[ $extras == *,plot,* ]] || fail "the image has matplotlib"
    else
        [[ $extras != *,plot,* && $said == *"shunter[plot]"* ]] || fail "--plot said: $said"
    fi
}

try_image() {
    local volume product='.result == [[19, 22], [43, 50]]' operands='{"a": [[1, 2], [3, 4]], "b": {"ref": "b"}}'
    container=$("${builder[@]}" from --pull-never "shunter:$target")
    mapfile -t command < <(setting '(.Entrypoint + .Cmd)[]')
    mapfile -t health_check < <(setting '.Healthcheck.Test[1:][]')
    key=check run_flags=(--env SHUNTER_API_KEY=check)
    [[ $(inside id -u) == 10001 ]] || fail "the image does not run as its own user"
    [[ $(inside stat -c %a /var/lib/shunter) == 700 ]] || fail "the data folder is not private"
    [[ $(inside shunter --version) == *"$commit"* ]] || fail "the image does not know its commit"
    ! inside "${health_check[@]}" 2>/dev/null || fail "the health check passes with no service"

    start
    expect '.version == 1' /tensors/b -X PUT -d '[[5, 6], [7, 8]]'
    expect "$product"' and (.backend | startswith("cpu/"))' /tensor/matmul -d "$operands"
    for page in / /static/dashboard.js /docs /static/swagger-ui-bundle.js /metrics; do
        ask "$page" >/dev/null || fail "$page is not served"
    done
    if [[ $target != cpu ]]; then
        expect "any(.unavailable[]; .api == \"$target\" and (.reason | test(\"was found|found a device\")))" /devices
    fi
    eventually grep 'serving on the CPU alone' "$work/log"
    grep 'serving on the CPU alone' "$work/log" | jq -r ".unavailable[] | select(.api == \"$target\") | .reason"
    stop

    # The tensor outlives a restart, this time with a key of the service's own. Vulkan runs on Mesa's software device.
    key= run_flags=(--env VK_ICD_FILENAMES=/opt/shunter/lavapipe.json)
    start
    ! grep -qF -- "$key" "$work/log" || fail "the key is in the log"
    expect "$product" /tensor/matmul -d "$operands"
    case $target in
        cpu) inside shunter tune --op matmul --size 64 ;;
        vulkan) expect "$product"' and .backend == "vulkan:0/tiled"' '/tensor/matmul?backend=vulkan' -d "$operands" ;;
        cuda) inside python -c 'from shunter._backends.cuda import compiler; compiler.check_mma_headers("sm_80")' ;;
    esac >/dev/null || fail "the $target image lacks something of its own"
    stop
    inside python -c "$(<docker/check_kernels.py)" "$SETS" || fail "the CPU's kernels did not pass"
    try_device_check
    try_extras
    for volume in $(setting '.Volumes | keys[]'); do
        [[ $target != cpu || -n $(inside find "$volume" -name '*.sqlite') ]] || fail "nothing was kept in $volume"
    done
}

"${builder[@]}" inspect --type image stand-in >/dev/null 2>&1 || make_base
rm -f "$work/network"
make_network
for target; do
    echo "Building the $target image"
    build "$target"
    try_image
    echo "The $target image works (${SECONDS}s)"
done
