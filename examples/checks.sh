#!/usr/bin/env bash
# What the `run` scripts share. Sourcing it makes a directory, $dir. At the exit that goes, and
# so do the script's background jobs.

built=$(realpath -m "${CARGO_TARGET_DIR:-$(dirname "${BASH_SOURCE[0]}")/../target}")/debug
PATH=$built:$built/examples:$PATH
dir=$(mktemp -d)
clean_up() {
    local job
    # The latest first, so that a cluster outlasts its clients.
    for job in $(jobs -pr | tac); do
        kill "$job" 2>/dev/null || true
        wait "$job" 2>/dev/null || true
    done
    rm -rf "$dir"
}
trap clean_up EXIT

fail() {
    echo "$*" >&2
    exit 1
}

need() {
    local tool
    for tool; do
        command -v "$tool" >/dev/null || fail "$tool is not on PATH; see examples/README.md"
    done
}

# wait_until WHAT COMMAND...
wait_until() {
    local what=$1 deadline=$((SECONDS + 120))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting until $what"
        sleep 0.1
    done
}

# expect WHAT WANTED FOUND
expect() {
    [[ $3 == "$2" ]] || fail "$1: wanted"$'\n'"$2"$'\n'"but found"$'\n'"$3"
    echo "ok: $1"
}

has_ended() {
    ! kill -0 "$1" 2>/dev/null
}

# Waits for a background job, and returns its status.
finish() {
    wait_until "process $1 ends" has_ended "$1"
    wait "$1"
}

# The free ports that `ringkeep dev` needs, below those that the system hands to outgoing connections.
free_port() {
    python3 - <<'PYTHON'
import contextlib, random, socket
for first in random.sample(range(20_000, 30_000), 100):
    with contextlib.suppress(OSError):
        for port in (first + kind + node for kind in (0, 100, 200) for node in range(3)):
            socket.create_server(("127.0.0.1", port)).close()
        print(first)
        break
PYTHON
}

is_ready() {
    has_ended "$1" && fail "the cluster did not start"
    grep -qs '"ready"' "$dir/events"
}

start_cluster() {
    local port
    port=$(free_port)
    ringkeep dev --json --dir "$dir/cluster" --port "$port" >"$dir/events" &
    wait_until "the cluster is ready" is_ready $!
    export RINGKEEP_ENDPOINTS=127.0.0.1:$port,127.0.0.1:$((port + 1)),127.0.0.1:$((port + 2))
}
