# shellcheck shell=bash disable=SC2154 # clusters.sh sets the variables.
# Acts as the reader of docs/guide/kubernetes.md. A GATEWAY is CLUSTER/NAMESPACE, such as west/cmr-importer.

checkout=$(realpath "$here/../../..")

# block HEADING NUMBER: that fenced block of the guide's section. Nodes stand in for its load balancers.
block() {
    awk -v heading="## $1" -v wanted="$2" '
        /^## / { here = $0 == heading }
        here && /^```/ { fences++; next }
        here && fences == 2 * wanted - 1' "$checkout/docs/guide/kubernetes.md" |
        sed "s/db-gw.example.com/${public[east-1]}/; s/ gw.example.com/ ${public[west-1]}/" | grep .
}

# enter_copy NAME CLUSTER: goes to that copy of deploy/kubernetes, with a kubeconfig of its own for both clusters.
enter_copy() {
    local copy=$scratch/$1
    if [ ! -d "$copy" ]; then
        mkdir -p "$copy/bin"
        cp -r "$checkout/deploy/kubernetes/." "$copy"
        ln -s "$binary" "$copy/bin/cmr-gateway"
        KUBECONFIG=$bed/east/kubeconfig:$bed/west/kubeconfig kubectl config view --flatten >"$copy/kubeconfig"
    fi
    export HOME=$copy KUBECONFIG=$copy/kubeconfig JUJU_DATA=$scratch/juju PATH=$copy/bin:$PATH
    cd "$copy" || return
    kubectl config use-context "$2"
}

# follow HEADING NUMBER [SED_SCRIPT]: runs that block.
follow() {
    local commands
    commands=$(block "$1" "$2" | sed "${3:-}")
    bash -exo pipefail -c "$commands"
}

# configure ROLE: standard input replaces the example tables in the role's configuration.
configure() {
    sed -i -E '/^\[(exports\.|importer\])/,$d' "$1/cmr-gateway.toml"
    cat >>"$1/cmr-gateway.toml"
}

# gateway_kube GATEWAY ARGUMENT...
gateway_kube() { kube "${1%/*}" --namespace "${1#*/}" "${@:2}"; }

# in_gateway GATEWAY ARGUMENT...: runs cmr-gateway in one of its pods.
in_gateway() { gateway_kube "$1" exec deployment/cmr-gateway -- cmr-gateway "${@:2}"; }

pods_of() { gateway_kube "$1" get pods --output 'jsonpath={.items[*].metadata.name}'; }

# shows GATEWAY FILTER: the jq filter holds for the list of both replicas' statuses.
shows() {
    { in_gateway "$1" status --json || true; } |
        jq --exit-status "[.gateways[].status | values] | length == 2 and ($2)"
}

# balance GATEWAY: as a load balancer's controller would, gives the Service the nodes' public addresses.
balance() {
    local node ingress=()
    for node in ${nodes[${1%/*}]}; do ingress+=("{\"ip\": \"${public[$node]}\"}"); done
    gateway_kube "$1" patch service cmr-gateway --subresource status \
        --patch "{\"status\": {\"loadBalancer\": {\"ingress\": [$(IFS=,; echo "${ingress[*]}")]}}}"
}

# replace_pods GATEWAY COMMAND...: runs the command, and waits until new pods are ready and the old have gone.
replace_pods() {
    local old
    read -ra old <<<"$(pods_of "$1")"
    gateway_kube "$1" "${@:2}"
    gateway_kube "$1" wait --for delete --timeout 180s "${old[@]/#/pod/}"
    rolled_out "${1%/*}" "${1#*/}" deployment/cmr-gateway
}

# timed WHAT SECONDS COMMAND...: like `within`, and keeps the time for the report.
timed() {
    local started
    started=$(now_ms)
    within "${@:2}"
    figure "$1: $(($(now_ms) - started)) ms"
}

figure() { echo "      $1" >>"$scratch/figures"; }
