# Shared by the scripts in this folder.
# shellcheck shell=bash

# Installs those of these Debian packages that are missing.
need_packages() {
    local package missing=() as_root=()
    for package in "$@"; do
        dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# within TIME COMMAND...: runs a step, and ends it and its children once TIME has passed, such as 10m.
# It then names the step, and the tests that were still running.
within() {
    local log status=0 start=$SECONDS
    log=$(mktemp)
    echo "+ ${*:2}" >&2
    timeout --kill-after 10 "$@" </dev/null > >(tee "$log") &
    # `timeout` leaves the terminal's process group, so Ctrl-C has to be passed on.
    trap 'kill $!' INT TERM
    wait $! || status=$?
    trap - INT TERM
    if [ $status = 124 ] || [ $status = 137 ]; then
        echo "TIMED OUT after $1: ${*:2}" >&2
        # The test harness reports each test that passes a minute, and each that ends.
        awk '$1 == "test" && /has been running for over/ { hung[$2] = 1 }
             $1 == "test" && $3 == "..." { if (NF > 3) delete hung[$2]; else hung[$2] = 1 }
             END { for (name in hung) print "HUNG: " name }' "$log" >&2
    fi
    # A full disk fails every test that writes a file, and none of them names the disk.
    if [ $status != 0 ]; then
        df -h . "${TMPDIR:-/tmp}" >&2
    fi
    echo "- took $((SECONDS - start)) s" >&2
    rm "$log"
    return $status
}
