# Starts Xvfb, and has what the scripts that test windows share.
# shellcheck shell=bash

need_packages libx11-xcb1 libxcursor1 libxi6 libxkbcommon-x11-0 netpbm x11-apps xdotool xvfb
readonly SHOTS=target/screenshots PATIENCE=60
scratch=$(mktemp -d)
started=()
trap 'kill "${started[@]}" 2>/dev/null || true; wait; rm -r "$scratch"' EXIT
mkdir -p "$SHOTS"

# start NAME COMMAND...: runs it in the background, with its output in $scratch/NAME and its process id in $pid.
start() {
    : >"$scratch/$1"
    "${@:2}" >"$scratch/$1" &
    pid=$!
    started+=("$pid")
}

eventually() {
    local deadline=$((SECONDS + PATIENCE))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || { echo "never held: $*" >&2; exit 1; }
        sleep 0.05
    done
}

port_of() {
    eventually grep -q '^listening on' "$scratch/$1"
    sed -n 's/^listening on .*://p' "$scratch/$1"
}

# hears DESCRIPTOR PATTERN: reads lines until one matches.
hears() {
    local line deadline=$((SECONDS + PATIENCE))
    while [ $SECONDS -lt $deadline ] && read -r -t $PATIENCE -u "$1" line; do
        [[ $line =~ $2 ]] && return
    done
    echo "never heard: $2" >&2
    exit 1
}

focus() {
    window=$(timeout $PATIENCE xdotool search --sync --onlyvisible --name "$1")
    xdotool windowfocus --sync "$window"
}

picture() { xwd -silent -id "$window" | xwdtopnm -quiet | pnmdepth -quiet 255; }
# shows "R G B" [LEFT TOP]: whether the window has a pixel of that colour, from that point to its lower right corner.
shows() { picture | pnmcut -left "${2:-0}" -top "${3:-0}" | ppmhist -noheader | awk '{ print $1, $2, $3 }' | grep -x "$1" >/dev/null; }
lacks() { ! shows "$@"; }

# Steers the game's player, of the colour "R G B", into a corner where none starts. Only the server can move it.
steer_to_corner() {
    eventually shows "$1"
    lacks "$1" 630 390
    xdotool keydown Right keydown Down
    eventually shows "$1" 630 390
    xdotool keyup Right keyup Down
}

start display Xvfb -displayfd 1 -screen 0 800x600x24 -nolisten tcp -noreset
eventually test -s "$scratch/display"
DISPLAY=:$(<"$scratch/display")
export DISPLAY WINIT_X11_SCALE_FACTOR=1
unset WAYLAND_DISPLAY
