# shellcheck shell=bash
# Sourced first, after `set -euo pipefail`, by a test whose first argument is the gateway's binary. The test restarts
# itself in namespaces of its own, and has the functions of netns/lib.sh. `start_clusters` then makes these hosts:
#
#   host       on the WAN      private        runs
#   east-1     198.51.100.11   10.0.0.1       east's control plane, and pods in 10.42.1.0/24
#   west-1     198.51.100.21   10.0.0.1       west's control plane, and pods in 10.42.1.0/24
#   west-2     198.51.100.22   10.0.0.2       pods in 10.42.2.0/24
#   gateway    198.51.100.30   10.64.140.2    nothing yet: the machine cloud's gateway belongs here
#   database                   10.64.140.10   see start_machine_database
#
# Both clusters have Services in 10.43.0.0/16. The test itself is at 198.51.100.1, and forwards nothing.

here=$(realpath "$(dirname "${BASH_SOURCE[0]}")")
bed=/run/clusters
# shellcheck source=tests/system/kubernetes/isolation.sh
source "$here/isolation.sh"

if [ -z "${CLUSTERS_CGROUP:-}" ]; then
    [ -x "${1:-}" ] || { echo "usage: $0 path/to/cmr-gateway" >&2; exit 2; }
    [ "$(id -u)" = 0 ] || { echo "$0 needs root, to make network namespaces" >&2; exit 1; }
    run_isolated "$0" "$@"
elif [ $# -gt 0 ]; then
    [ ! -e "$bed" ] || { echo "$0 starts clusters of its own; run it outside these" >&2; exit 2; }
    mount -t tmpfs -o mode=755 none /run
    umask 022
    mkdir "$bed"
    export TMPDIR=$bed
    unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    # shellcheck source=tests/system/netns/lib.sh
    NETNS_TEST_ISOLATED=1 source "$here/../netns/lib.sh"
    need busybox catatonit conntrack containerd coredns ctr etcd iptables jq kube-{apiserver,controller-manager} \
        kube-{proxy,scheduler} kubectl kubelet mongod openssl prometheus runc /usr/lib/cni/bridge
fi

# shellcheck source=tests/system/kubernetes/images.sh
source "$here/images.sh"
# shellcheck source=tests/system/kubernetes/workloads.sh
source "$here/workloads.sh"

declare -A nodes=([east]="east-1" [west]="west-1 west-2")
declare -A public=([east-1]=198.51.100.11 [west-1]=198.51.100.21 [west-2]=198.51.100.22 [gateway]=198.51.100.30)
controllers=(
    clusterrole-aggregation deployment disruption endpoint endpointslice endpointslicemirroring garbagecollector job
    namespace replicaset root-ca-cert-publisher serviceaccount serviceaccount-token statefulset
)

# kube CLUSTER ARGUMENT...: kubectl, as the cluster's administrator.
kube() { kubectl --kubeconfig "$bed/$1/kubeconfig" --cache-dir "$bed/$1/cache" "${@:2}"; }

# side_by_side COMMAND...: each command is one string of words. Fails if any fails.
side_by_side() {
    local command job started=() status=0
    for command in "$@"; do
        $command &
        started+=($!)
    done
    for job in "${started[@]}"; do wait "$job" || status=$?; done
    return "$status"
}

# await SECONDS LOG COMMAND...: like `within`, for a costly command. On failure it shows the end of LOG.log.
await() {
    local deadline=$((SECONDS + $1)) output
    until output=$("${@:3}" 2>&1); do
        if [ "$SECONDS" -ge "$deadline" ]; then
            printf 'gave up waiting for: %s\n%s\n' "${*:3}" "$output" >&2
            tail -n 20 "$scratch/$2.log" >&2
            return 1
        fi
        sleep 0.5
    done
}

# certificate PATH SUBJECT_ALT_NAMES: writes PATH.key and PATH.crt, signed by the ca.key beside them.
certificate() {
    local authority=${1%/*}/ca
    local request=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)
    [ -e "$authority.crt" ] || "${request[@]}" -subj /CN=ca -keyout "$authority.key" -out "$authority.crt" 2>/dev/null
    "${request[@]}" -subj "/CN=${1##*/}" -keyout "$1.key" -out "$1.crt" -CA "$authority.crt" -CAkey "$authority.key" \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=$2" 2>/dev/null
}

# connect_node CLUSTER NODE: from the WAN, only the node's public address answers, NodePorts included.
connect_node() {
    local node=$2 peer
    host "$node" "wan=${public[$node]}/24" "$1=10.0.0.${node#*-}/24"
    on "$node" sysctl -qw net.ipv4.ip_forward=1
    on "$node" sysctl -qw net.bridge.bridge-nf-call-iptables=1 ||
        { echo "kube-proxy needs a kernel module: modprobe br_netfilter" >&2; return 1; }
    ip -n "$node" route add default via 198.51.100.1
    for peer in ${nodes[$1]}; do
        [ "$peer" = "$node" ] || ip -n "$node" route add "10.42.${peer#*-}.0/24" via "10.0.0.${peer#*-}"
    done
    on "$node" nft -f - <<NFT
table ip cloud {
    chain inbound { type filter hook prerouting priority raw; iifname wan ip daddr != ${public[$node]} drop; }
    chain outbound { type nat hook postrouting priority srcnat; oifname wan masquerade; }
}
NFT
}

connect_hosts() {
    local node
    sysctl -qw net.ipv4.ip_forward=0
    ip link set lo up
    for node in ${nodes[east]} ${nodes[west]}; do connect_node "${node%-*}" "$node"; done
    host gateway "wan=${public[gateway]}/24" cloud=10.64.140.2/24
    host database cloud=10.64.140.10/24
    on gateway sysctl -qw net.ipv4.ip_forward=0
    ip -n gateway route add default via 198.51.100.1
    ip address add 198.51.100.1/24 dev wan
}

write_credentials() {
    local folder=$bed/$1 address=${public[$1-1]} token
    mkdir "$folder"
    certificate "$folder/api" "IP:$address,IP:10.0.0.1,IP:10.43.0.1,DNS:kubernetes.default.svc"
    openssl ecparam -name prime256v1 -genkey -noout -out "$folder/accounts.key"
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >"$folder/tokens.csv"
    cat >"$folder/kubeconfig" <<YAML
apiVersion: v1
kind: Config
clusters: [{name: $1, cluster: {server: "https://$address:6443", certificate-authority: $folder/ca.crt}}]
users: [{name: $1, user: {token: "$token"}}]
contexts: [{name: $1, context: {cluster: $1, user: $1}}]
current-context: $1
YAML
}

# start_api_server CLUSTER: also brings it back after `signal KILL CLUSTER-api`.
start_api_server() {
    local folder=$bed/$1
    # This etcd is too old for WatchList. No controller runs that would lift a new node's taint.
    spawn "$1-api" "$1-1" env GOGC=300 kube-apiserver --etcd-servers http://127.0.0.1:2379 \
        --advertise-address 10.0.0.1 --service-cluster-ip-range 10.43.0.0/16 \
        --tls-cert-file "$folder/api.crt" --tls-private-key-file "$folder/api.key" \
        --token-auth-file "$folder/tokens.csv" --authorization-mode RBAC \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$folder/accounts.key" --service-account-signing-key-file "$folder/accounts.key" \
        --admission-control-config-file "$here/admission.yaml" --kubelet-preferred-address-types InternalIP \
        --feature-gates WatchList=false --disable-admission-plugins TaintNodesByCondition
    await 180 "$1-api" curl --fail --silent --show-error --max-time 5 --cacert "$folder/ca.crt" \
        "https://${public[$1-1]}:6443/readyz"
}

# start_node NODE: with its images, but its kubelet waits for the API server.
start_node() {
    mkdir "$bed/$1"
    create_cgroup "$CLUSTERS_CGROUP/$1"
    # `ip netns exec` would mount a /sys that has no cgroups.
    nsenter "--net=/run/netns/$1" unshare --mount --uts --ipc "$here/node" "$1" "$bed" "$scratch" \
        >"$scratch/$1.log" 2>&1 &
    disown
    await 60 "$1" test -S "$bed/$1/containerd.sock"
    import_image "$1" pause
    import_image "$1" tools
}

start_cluster() {
    local folder=$bed/$1 node
    local shared=(--kubeconfig "$folder/kubeconfig" --leader-elect=false --secure-port 0)
    write_credentials "$1"
    spawn "$1-etcd" "$1-1" etcd --data-dir "$folder/etcd"
    start_api_server "$1"
    touch "$folder/serving"
    spawn "$1-controllers" "$1-1" kube-controller-manager "${shared[@]}" --root-ca-file "$folder/ca.crt" \
        --service-account-private-key-file "$folder/accounts.key" --controllers "$(IFS=,; echo "${controllers[*]}")"
    spawn "$1-scheduler" "$1-1" kube-scheduler "${shared[@]}"
    kube "$1" create --filename "$here/system.yaml" >/dev/null
    for node in ${nodes[$1]}; do
        await 120 "$node-kubelet" kube "$1" wait --for condition=Ready --timeout 60s "node/$node"
    done
    rolled_out "$1" kube-system deployment/coredns
}

start_nodes() {
    local node
    build_pause_image
    build_tools_image
    for node in ${nodes[east]} ${nodes[west]}; do start_node "$node"; done
    load_gateway "$binary"
}

start_clusters() {
    connect_hosts
    side_by_side start_nodes "start_cluster east" "start_cluster west"
}

# rolled_out CLUSTER NAMESPACE KIND/NAME: waits for its pods, and shows the namespace's events if they do not come.
rolled_out() {
    kube "$1" --namespace "$2" rollout status --timeout 180s "$3" >/dev/null && return
    kube "$1" --namespace "$2" get pods,events >&2
    return 1
}
