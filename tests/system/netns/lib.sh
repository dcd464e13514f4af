# shellcheck shell=bash
# Sourced first by the tests in this folder: hosts that are network namespaces, joined by bridges.
#
# The test restarts itself in network, mount and process namespaces of its own. So no packet leaves
# it, and its hosts and processes end with it.

if [ -z "${NETNS_TEST_ISOLATED:-}" ]; then
    [ -x "${1:-}" ] || { echo "usage: $0 path/to/cmr-gateway" >&2; exit 2; }
    [ "$(id -u)" = 0 ] || { echo "$0 needs root, to make network namespaces" >&2; exit 1; }
    NETNS_TEST_ISOLATED=1 exec timeout 900 \
        unshare --net --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

# shellcheck source=tests/system/checks.sh
source "$(dirname "${BASH_SOURCE[0]}")/../checks.sh"
need ip nft
# shellcheck disable=SC2034 # For the script that sources this.
binary=$(realpath "$1")
mkdir -p /run/netns
mount -t tmpfs none /run/netns
cd "$scratch" || exit

# host NAME NETWORK=ADDRESS/PREFIX...: in the host, each interface is named after its network.
host() {
    local name=$1 attachment network
    ip netns add "$name"
    ip -n "$name" link set lo up
    for attachment in "${@:2}"; do
        network=${attachment%%=*}
        ip link show "$network" &>/dev/null || ip link add "$network" up type bridge
        ip link add "$name-$network" up master "$network" type veth peer name "$network" netns "$name"
        ip -n "$name" address add "${attachment#*=}" dev "$network"
        ip -n "$name" link set "$network" up
    done
}

# on HOST COMMAND...
on() { ip netns exec "$@"; }

# spawn NAME HOST COMMAND...: runs it in the background, and adds its output to NAME.log.
spawn() {
    ip netns exec "${@:2}" >>"$scratch/$1.log" 2>&1 &
    echo $! >"$scratch/$1.pid"
    disown
}

# signal SIGNAL NAME
signal() { kill "-$1" "$(cat "$scratch/$2.pid")"; }

# black_hole HOST: drops all that the host sends to or gets from others, until `heal HOST`.
black_hole() {
    on "$1" nft -f - <<'NFT'
table inet black_hole {
    chain input { type filter hook input priority -10; iifname != "lo" drop; }
    chain output { type filter hook postrouting priority -10; oifname != "lo" drop; }
}
NFT
}

heal() { on "$1" nft delete table inet black_hole; }

now_ms() { echo $((${EPOCHREALTIME/[.,]/} / 1000)); }

# within SECONDS COMMAND...: repeats it until it succeeds, which must be in time.
within() {
    local deadline=$(($(now_ms) + $1 * 1000))
    until "${@:2}"; do
        [ "$(now_ms)" -lt "$deadline" ] || return 1
        sleep 0.05
    done
    [ "$(now_ms)" -le "$deadline" ]
}
