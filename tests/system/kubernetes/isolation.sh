# shellcheck shell=bash
# Runs a test in namespaces of its own. Its files are in a /run of its own, so only cgroups can outlive it.

# Version 2 has one hierarchy. Version 1 has one for each controller.
cgroup_hierarchies() { findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET | grep ^/sys/fs/cgroup; }

# create_cgroup PATH: with all of its parent's controllers, CPUs and memory nodes, as a kubelet demands.
create_cgroup() {
    local hierarchy parent
    for hierarchy in $(cgroup_hierarchies); do
        parent=$(dirname "$hierarchy/$1")
        mkdir "$hierarchy/$1"
        if [ "$hierarchy" = /sys/fs/cgroup ]; then
            # Version 2. The root keeps these controllers switched on, as it does after any container has run.
            sed -E 's/[^ ]+/+&/g' "$parent/cgroup.controllers" >"$parent/cgroup.subtree_control"
        elif [ -e "$parent/cpuset.mem_exclusive" ]; then
            cat "$parent/cpuset.cpus" >"$hierarchy/$1/cpuset.cpus"
            cat "$parent/cpuset.mems" >"$hierarchy/$1/cpuset.mems"
        fi
    done
}

# weigh_cgroup PATH: by default, all pods together would get the CPU time of one other process on a busy machine.
weigh_cgroup() {
    local hierarchy
    for hierarchy in $(cgroup_hierarchies); do
        [ ! -e "$hierarchy/$1/cpu.shares" ] || echo 10240 >"$hierarchy/$1/cpu.shares"
        [ ! -e "$hierarchy/$1/cpu.weight" ] || echo 1000 >"$hierarchy/$1/cpu.weight"
    done
}

# remove_cgroup PATH: a cgroup is busy until the last of its killed processes has gone.
remove_cgroup() {
    local hierarchy deadline=$((SECONDS + 60))
    for hierarchy in $(cgroup_hierarchies); do
        until [ ! -d "$hierarchy/$1" ] || find "$hierarchy/$1" -depth -type d -delete 2>/dev/null; do
            [ "$SECONDS" -lt "$deadline" ] || { echo "cannot remove the cgroup $hierarchy/$1" >&2; return 1; }
            sleep 0.1
        done
    done
}

# A run that got SIGKILL leaves empty cgroups, named after its process.
remove_abandoned_cgroups() {
    local hierarchy path
    for hierarchy in $(cgroup_hierarchies); do
        for path in "$hierarchy"/cmr-clusters-*; do
            [ ! -d "$path" ] || [ -d "/proc/${path##*-}" ] || remove_cgroup "${path##*/}"
        done
    done
}

end_isolated() {
    local job
    trap '' HUP INT TERM
    # unshare's child is the namespace's init, which ends only after every other process in it.
    for job in $(jobs -pr); do kill -KILL "$(pgrep --parent "$job" || echo "$job")" || true; done
    wait 2>/dev/null
    remove_cgroup "$CLUSTERS_CGROUP"
}

# run_isolated SCRIPT ARGUMENT...: exits with the script's status. CLUSTERS_LIFETIME limits its time.
run_isolated() {
    export CLUSTERS_CGROUP=cmr-clusters-$$
    remove_abandoned_cgroups
    trap end_isolated EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    create_cgroup "$CLUSTERS_CGROUP"
    weigh_cgroup "$CLUSTERS_CGROUP"
    # In the background, because bash runs no trap while it waits for a command in the foreground.
    setpriv --pdeathsig KILL unshare --net --mount --pid --fork --kill-child --mount-proc \
        catatonit -- timeout "${CLUSTERS_LIFETIME:-1800}" bash "$@" &
    wait $!
    exit
}
