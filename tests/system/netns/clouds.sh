# shellcheck shell=bash
# Sourced by clouds and clouds-faults: two clouds, db and app, with the same pod range and cluster domain.
#
#   app's pods ── app-gw ═══ wan ═══ db-gw, db-gw2 ── db's pods
#
# Only the gateways are on the wan, and none of them forwards packets.

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/system/netns/lib.sh
source "$here/lib.sh"
need coredns curl dig jq python3 setpriv

# The same in both clouds.
pods=10.1.0.0/16
gateway_ip=10.1.0.2
dns_ip=10.1.0.10
# shellcheck disable=SC2034 # For the script that sources this.
importer="
[importer]
listen = '0.0.0.0:17072'
dns_listen = '$gateway_ip:53'
allow_from = ['$pods']"

unprivileged=(setpriv --reuid 65532 --regid 65532 --clear-groups --no-new-privs)
# That user may not be able to reach the build folder.
chmod 755 "$scratch"
install -m 755 "$binary" cmr-gateway
binary=$scratch/cmr-gateway

# A new namespace may copy these from the machine.
echo 0 >/proc/sys/net/ipv4/ip_forward
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

# As in a pod. The mount is this test's alone.
printf '%s\n' "nameserver $dns_ip" 'search svc.cluster.local cluster.local' 'options ndots:5' >resolv.conf
mount --bind resolv.conf /etc/resolv.conf

# cloud NAME: its DNS host, and an empty zone.
cloud() {
    host "$1-dns" "$1=$dns_ip/16"
    echo '. 5 SOA ns. admin. 1 60 60 60 5' >"$1.zone"
    echo ".:53 {
        file $1.zone
    }" >"$1.Corefile"
}

# pod CLOUD HOST IP DNS_NAME...
pod() {
    local name
    host "$2" "$1=$3/16"
    echo "$2" >>"$1.hosts"
    for name in "${@:4}"; do echo "$name. 5 A $3" >>"$1.zone"; done
}

# add_address CLOUD HOST ADDRESS/PREFIX: for a network of machines beside the pods.
add_address() { ip -n "$2" address add "$3" dev "$1"; }

# gateway_host CLOUD HOST IP WAN_IP
gateway_host() {
    host "$2" "$1=$3/16" "wan=$4/24"
    on "$2" bash -c 'echo 0 >/proc/sys/net/ipv4/ip_forward'
    # Every real host has a default route. Nobody answers at this one.
    ip -n "$2" route add default via 203.0.113.1
    install -d -o 65532 -g 65532 "$2"
}

# stop NAME: kills what `spawn` started, and waits until its sockets are closed.
stop() {
    local pid
    pid=$(cat "$1.pid")
    kill -KILL "$pid"
    within 10 test ! -e "/proc/$pid"
}

dns_is_up() { on "$1-dns" dig +time=1 +tries=1 "@$dns_ip" . SOA | grep -q 'status: NOERROR'; }

start_dns() {
    spawn "$1-dns" "$1-dns" coredns -conf "$1.Corefile"
    within 30 dns_is_up "$1"
}

# gateway HOST COMMAND...
gateway() { on "$1" "${unprivileged[@]}" "$binary" "${@:2}" --config "$1/cmr-gateway.toml"; }

is_ready() { on "$1" curl -sf -o /dev/null http://127.0.0.1:17080/readyz; }

# An importer gets the one capability that port 53 needs.
start_gateway() {
    local capabilities=()
    if grep -q dns_listen "$1/cmr-gateway.toml"; then
        capabilities=(--inh-caps +net_bind_service --ambient-caps +net_bind_service)
    fi
    spawn "$1" "$1" "${unprivileged[@]}" "${capabilities[@]}" "$binary" run --config "$1/cmr-gateway.toml"
    within 30 is_ready "$1" || { cat "$1.log" >&2; return 1; }
}

# invite EXPORTER NAME IMPORTER: leaves the id in NAME.id.
invite() {
    gateway "$1" invite --export "$2" --output "$1/$2.invite" 2>&1 | grep -oE '\b[0-9a-f]{32}\b' | sort -u >"$2.id"
    mv "$1/$2.invite" "$3/"
}

# routes CLOUD ARGUMENT...
routes() { gateway "$1-gw" routes --address "$gateway_ip" "${@:2}"; }

apply_rules() { routes "$1" --format nft | on "$1-gw" nft -f -; }

# apply_routes CLOUD: does what `routes` prints, and nothing else.
apply_routes() {
    local name
    apply_rules "$1"
    routes "$1" | grep -E '^\s*ip route ' >"$1.routes"
    while read -r name; do on "$name" bash -e "$1.routes"; done <"$1.hosts"
    routes "$1" --format coredns >>"$1.Corefile"
    stop "$1-dns"
    start_dns "$1"
}

# resolves HOST NAME
resolves() { on "$1" getent ahostsv4 "$2" >/dev/null; }

# fails_with PATTERN COMMAND...
fails_with() {
    if "${@:2}" >failure 2>&1; then cat failure; return 1; fi
    cat failure
    grep -qE "$1" failure
}
