# shellcheck shell=bash
# Sourced first, after `set -euo pipefail`, by a test whose first argument is the gateway's binary. The test restarts
# itself in namespaces of its own, and has the functions of netns/lib.sh. A `host` can then boot Debian 12, with systemd
# as its first process:
#
#   host app lan=10.0.0.2/24
#   boot app
#   inside app systemctl is-active systemd-resolved

system_tests=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
machine_packages=(
    bind9-dnsutils ca-certificates curl dbus iproute2 jq nftables openssh-client openssh-server postgresql-client procps
    python3 sudo systemd systemd-resolved systemd-sysv ufw
)
# Named after its packages, so that checkouts with different lists share the cache.
image=${XDG_CACHE_HOME:-$HOME/.cache}/cmr-gateway-ci/debian-12-$(cksum <<<"${machine_packages[*]}" | cut -d ' ' -f 1)
machines=/run/systemd/test-machines

# shellcheck source=tests/system/kubernetes/isolation.sh
source "$system_tests/kubernetes/isolation.sh"

build_image() (
    local mirror
    mkdir -p "$(dirname "$image")"
    exec 9>"$image.lock"
    flock 9
    [ ! -d "$image" ] || return 0
    # shellcheck disable=SC2016 # These are apt's fields.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Codename: bookworm' | sed -n 1p)
    [ -n "$mirror" ] || { echo "apt knows no mirror of Debian 12; run apt-get update" >&2; return 1; }
    rm -rf --one-file-system "$image.new"
    # What debootstrap mounts must not outlive it.
    unshare --mount debootstrap --variant=minbase "--include=$(IFS=,; echo "${machine_packages[*]}")" \
        bookworm "$image.new" "$mirror" >"$image.log" 2>&1 || { tail "$image.log" >&2; return 1; }
    rm "$image.new"/var/cache/apt/archives/*.deb
    mv "$image.new" "$image"
)

# The hierarchies in which systemd tracks processes. With version 1, a machine sees the others read-only.
tracking_hierarchies() { cgroup_hierarchies | grep -E '^/sys/fs/cgroup(/systemd|/unified)?$'; }

end_machines() {
    local job
    trap '' HUP INT TERM
    # Each job is `timeout`, and its child takes the test's namespaces with it.
    for job in $(jobs -pr); do kill -KILL "$(pgrep --parent "$job" || echo "$job")" || true; done
    wait 2>/dev/null
    remove_cgroup "$MACHINES_CGROUP"
}

if [ -z "${MACHINES_CGROUP:-}" ]; then
    [ -x "${1:-}" ] || { echo "usage: $0 path/to/cmr-gateway" >&2; exit 2; }
    [ "$(id -u)" = 0 ] || { echo "$0 needs root, to boot machines" >&2; exit 1; }
    build_image
    export MACHINES_CGROUP=cmr-machines-$$
    trap end_machines EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    # This shell stays outside, because the cgroup can be removed only after the namespaces have gone.
    # shellcheck source=tests/system/netns/lib.sh
    source "$system_tests/netns/lib.sh" &
    wait $!
    exit
fi

# shellcheck source=tests/system/netns/lib.sh
source "$system_tests/netns/lib.sh"
need systemd-nspawn nsenter
umask 022
mkdir -p /run/systemd
mount -t tmpfs -o mode=755 none /run/systemd

# root_of NAME: the machine's disk, once it has booted. Its /run and /tmp are not there; use `inside` for those.
root_of() { echo "$machines/$1/root"; }

# inside NAME COMMAND...: runs it as root, in /, with none of the test's environment.
inside() {
    nsenter --target "$(init_of "$1")" --all --root --wd env -i HOME=/root LANG=C.UTF-8 \
        PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "${@:2}"
}

# boot NAME: returns when systemd has finished starting. The links, addresses and routes that the host has at its
# first boot are the machine's network configuration, which every later boot restores.
boot() {
    local name=$1 hierarchy
    [ -d "$machines/$name" ] || create_machine "$name"
    (
        for hierarchy in $(tracking_hierarchies); do
            mkdir -p "$hierarchy/$MACHINES_CGROUP/$name"
            echo "$BASHPID" >"$hierarchy/$MACHINES_CGROUP/$name/cgroup.procs"
        done
        # Of all sysctls, only the network's are the machine's own.
        export SYSTEMD_NSPAWN_API_VFS_WRITABLE=network
        exec systemd-nspawn --boot --quiet --directory "$(root_of "$name")" --machine "$name" --register=no --keep-unit \
            "--network-namespace-path=/run/netns/$name" --resolv-conf=off --timezone=off --link-journal=no \
            --console=read-only --capability=CAP_NET_ADMIN
    ) </dev/null >>"$scratch/$name-console.log" 2>&1 &
    echo $! >"$machines/$name/nspawn.pid"
    disown
    within 60 has_booted "$name" || { echo "$name did not boot:"; tail "$scratch/$name-console.log"; return 1; } >&2
}

# power_off NAME: shuts it down in order. It loses all that the kernel held for it: rules, links, routes and sysctls.
power_off() {
    kill -s RTMIN+4 "$(init_of "$1")"
    within 60 is_off "$1" || { echo "$1 did not shut down" >&2; return 1; }
    remove_cgroup "$MACHINES_CGROUP/$1"
    renew_network "$1"
}

reboot_machine() { power_off "$1" && boot "$1"; }

create_machine() {
    local name=$1 folder=$machines/$1 root
    root=$(root_of "$name")
    mkdir -p "$folder"/{changes,work,root}
    mount -t overlay -o "lowerdir=$image,upperdir=$folder/changes,workdir=$folder/work" overlay "$root"
    echo "$name" >"$root/etc/hostname"
    printf '127.0.0.1 localhost\n::1 localhost\n127.0.1.1 %s\n' "$name" >"$root/etc/hosts"
    tr -d - </proc/sys/kernel/random/uuid >"$root/etc/machine-id"
    ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
    # No timer of Debian's may take apt's lock in the middle of a test.
    rm -r "$root/etc/systemd/system/timers.target.wants"
    ip -n "$name" -brief link show type veth | cut -d @ -f 1 >"$folder/links"
    ip -n "$name" address save >"$folder/addresses"
    ip -n "$name" -4 route save >"$folder/routes-4"
    ip -n "$name" -6 route save >"$folder/routes-6"
}

renew_network() {
    local name=$1 folder=$machines/$1 link saved
    touch "/run/netns/$name-old"
    mount --bind "/run/netns/$name" "/run/netns/$name-old"
    ip netns delete "$name"
    host "$name"
    while read -r link; do
        ip -n "$name-old" link set "$link" netns "$name" up
    done <"$folder/links"
    ip netns delete "$name-old"
    # These succeed, but complain of each entry that the kernel has already made by itself.
    ip -n "$name" address restore <"$folder/addresses" 2>/dev/null
    for saved in "$folder"/routes-*; do ip -n "$name" route restore <"$saved" 2>/dev/null; done
}

init_of() { pgrep --parent "$(cat "$machines/$1/nspawn.pid")" --exact systemd; }

is_off() { ! kill -0 "$(cat "$machines/$1/nspawn.pid")" 2>/dev/null; }

# A failed unit is for the test to judge.
has_booted() { [[ $(inside "$1" systemctl is-system-running 2>/dev/null) =~ ^(running|degraded)$ ]]; }
