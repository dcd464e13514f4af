# shellcheck shell=bash disable=SC2154 # clusters.sh sets the variables.
# Exports and imports between the two clusters and the machine cloud.

primary=pg-primary.db.svc.cluster.local
member=pg-0.pg-endpoints.db.svc.cluster.local
# Turns the guide's blocks round, for west's metrics.
swap='s/context east/context west/; t; s/context west/context east/; s/\bdb\b/metrics/g'

# The machine cloud's gateway exports its database, and is a hub.
start_machine_gateway() {
    mkdir "$scratch/machine"
    cd "$scratch/machine" || return
    cat >cmr-gateway.toml <<TOML
[dns]
servers = ["127.0.0.1"]
[hub]
listen = "0.0.0.0:443"
advertise = ["${public[gateway]}:443"]
sites.east.ports.prod = "0.0.0.0:17070"
[exports.machines]
hosts = ["10.64.140.0/24"]
ports = [5432]
listen = "0.0.0.0:17071"
advertise = ["${public[gateway]}:17071"]
TOML
    "$binary" init
    spawn machine gateway "$binary" run
    await 30 machine on gateway "$binary" status --ready
}

export_from_east() (
    enter_copy databases east
    block Export 1 | configure exporter
    follow Export 2
    balance east/cmr-exporter
)

import_into_west() (
    enter_copy databases west
    "$binary" invite --export machines --output importer/files/machines.invite --config ../machine/cmr-gateway.toml
    { block Import 1 && block "Literal IPs" 1; } | sed '/^allow_from/s|]|, "10.0.0.0/24"]|' | configure importer
    # A later client-side apply would take away what this one gives.
    kubectl apply --filename - <<<'{apiVersion: v1, kind: Namespace, metadata: {name: app, labels: {team: shop}}}'
    kubectl get namespace app --output yaml >"$scratch/app.yaml"
    follow Import 2
)

namespace_is_untouched() {
    grep 'team: shop' "$scratch/app.yaml"
    kube west get namespace app --output yaml | diff "$scratch/app.yaml" -
}

connect_databases() {
    export_from_east
    import_into_west
}

connect_metrics() (
    enter_copy metrics west
    configure exporter <<TOML
[exports.metrics]
hosts = ["*.app.svc.cluster.local"]
ports = [9100]
listen = "0.0.0.0:17071"
advertise = ["${public[west-1]}:17071", "${public[west-2]}:17071"]
TOML
    follow Export 2 "$swap"
    balance west/cmr-exporter
    block Import 1 | sed "/^short_names_in/d; $swap" | configure importer
    follow Import 2 "$swap"
)

guide_query() {
    enter_copy databases west
    await 30 west-1 psql_verified west/app/client-0 $primary
    follow Query 1 | grep 'hello from east'
}

postgres_imported() {
    local client
    for client in west/app/client-{0,1}; do
        psql_verified "$client" $primary
        psql_verified "$client" $member
    done
}

replicas_are_healthy() {
    local gateway
    enter_copy databases west
    await 30 west-1 follow Query 2
    for gateway in {east,west}/cmr-{exporter,importer}; do
        await 30 west-1 in_gateway "$gateway" status
        shows "$gateway" true
    done
    in_gateway west/cmr-importer doctor --target $primary:5432
    in_gateway east/cmr-exporter doctor --target $primary:5432
}

# metrics_of GATEWAY: of each replica.
metrics_of() {
    local pod
    for pod in $(pods_of "$1"); do gateway_kube "$1" get --raw "/api/v1/namespaces/${1#*/}/pods/$pod:17080/proxy/metrics"; done
}

alerts_have_their_metrics() {
    local name names
    { metrics_of west/cmr-importer && metrics_of east/cmr-exporter; } >"$scratch/metrics.txt"
    names=$(sed -n '/name: cmr-gateway-kubernetes/,$p' "$checkout/deploy/prometheus/alerts.yml" | grep -o 'cmr_gateway_[a-z_]*')
    for name in $names; do
        if [ "$name" = cmr_gateway_export_service_unready ]; then
            # It has a series only for such a Service, as in taken_name.
            grep "^# TYPE $name " "$scratch/metrics.txt"
            [ "$(grep -c "^$name" "$scratch/metrics.txt")" = 0 ]
        else
            [ "$(grep -cE "^$name(\{.*\})? 0$" "$scratch/metrics.txt")" = 2 ]
        fi
    done
}

literal_ip() {
    local client
    for client in west/app/client-{0,1}; do psql_verified "$client" 10.64.140.10; done
    [ "$(lost_connections west/app/client-0 cmr-gateway-10-64-140-10.cmr-importer.svc.cluster.local 5 0)" = "0 of 5" ]
}

# machine_queries SERVER: from a machine whose DNS server is its cloud's gateway.
machine_queries() {
    echo "nameserver 10.64.140.2" >"$scratch/resolv.conf"
    (
        # `on` gives each command a mount namespace of its own.
        # shellcheck disable=SC2016,SC2317 # For the inner shell, and called by psql_verified.
        on() { ip netns exec "$1" sh -c 'mount --bind "$0" /etc/resolv.conf && exec "$@"' "$scratch/resolv.conf" "${@:2}"; }
        psql_verified database "$1"
    )
}

import_on_machine() {
    cd "$scratch/machine" || return
    in_gateway east/cmr-exporter invite --export db --output - >db.invite
    cat >>cmr-gateway.toml <<TOML
[importer]
listen = "0.0.0.0:17072"
dns_listen = "10.64.140.2:53"
allow_from = ["10.64.140.0/24"]
[imports.db]
invitation = "db.invite"
TOML
    "$binary" routes --format nft | on gateway nft -f -
    ip -n database route add 198.18.0.0/16 via 10.64.140.2
    await 30 machine machine_queries $primary
    machine_queries $member
}

resolves() { in_pod west/app/client-1 getent hosts "$1"; }
# getent exits with 2 for a name that does not exist.
is_unknown() { refused 'exit code 2' resolves "$1"; }

names_come_and_go() {
    local name=client-endpoints.db.svc.cluster.local
    is_unknown client-1.$name
    kube east --namespace db apply --filename - <<YAML
{apiVersion: v1, kind: Service, metadata: {name: client-endpoints},
 spec: {clusterIP: None, selector: {app.kubernetes.io/name: client}}}
YAML
    timed "a pod's name came" 5 resolves client-1.$name
    resolves $name
    kube east --namespace db scale statefulset/client --replicas 1
    timed "a pod's name went" 5 is_unknown client-1.$name
    resolves client-0.$name
    kube east --namespace db delete service client-endpoints
    timed "a Service's name went" 5 is_unknown $name
}

deleted_objects_return() {
    local owned=(--selector cmr-gateway/imported-by=cmr-importer.cmr-gateway)
    kube west --namespace db delete service pg-primary --wait=false
    await 15 west-1 psql_verified west/app/client-0 $primary
    kube west --namespace cmr-importer delete services,configmaps "${owned[@]}" --wait=false | grep deleted
    kube west --namespace db delete endpoints,endpointslices "${owned[@]}" --wait=false | grep deleted
    await 30 west-1 psql_verified west/app/client-0 $member
    await 30 west-1 psql_verified west/app/client-1 $primary
    await 30 west-1 in_gateway west/cmr-importer status
}

# status_names GATEWAY PATTERN: `status` fails, and says this.
status_names() { refused "$2" in_gateway "$1" status; }

taken_name() {
    local before west=(kube west --namespace db)
    before=$("${west[@]}" create service clusterip cache --tcp 6379 --output yaml)
    kube east --namespace db create service clusterip cache --tcp 5432
    await 15 west-1 status_names west/cmr-importer 'db/cache is taken'
    await 15 east-1 shows east/cmr-exporter 'all(.exports[0].cluster.warnings | any(test("db/cache leads nowhere")))'
    [ "$(metrics_of east/cmr-exporter | grep -cxF 'cmr_gateway_export_service_unready{export="db",service="db/cache"} 1')" = 2 ]
    kube east --namespace db delete service cache
    await 15 west-1 in_gateway west/cmr-importer status
    [ "$("${west[@]}" get service cache --output yaml)" = "$before" ]
}

missing_permission() {
    local account=system:serviceaccount:cmr-importer:cmr-gateway
    # The watches stay allowed, or one that is resumed meanwhile would report its own refusal instead.
    kube west --namespace db patch role cmr-importer-cmr-gateway-import --type json \
        --patch '[{"op": "replace", "path": "/rules", "value": [{"apiGroups": ["", "discovery.k8s.io"],
            "resources": ["services", "endpoints", "endpointslices"], "verbs": ["list", "watch"]}]}]'
    await 15 west-api refused no kube west --namespace db auth can-i create services --as $account
    kube west --namespace db delete service pg-primary
    await 30 west-1 status_names west/cmr-importer 'cannot create resource "services"'
    metrics_of west/cmr-importer | grep '^cmr_gateway_importer_problems [1-9]'
    refused 'cannot create resource "services"' in_gateway west/cmr-importer doctor
    psql_verified west/app/client-0 $member
    enter_copy databases west
    follow Import 2
    await 60 west-1 psql_verified west/app/client-0 $primary
    await 60 west-1 in_gateway west/cmr-importer status
}

# rollout_loses_no_connection GATEWAY: connections are opened from before the rollout until its last old pod has gone.
rollout_loses_no_connection() {
    local client=west/app/client-0 marker=/tmp/rollout-${1%/*} counter lost made
    lost_connections $client $primary 1000 30 "$marker" >"$scratch/lost" &
    counter=$!
    # After a failure, the connections would go on through the later checks.
    # shellcheck disable=SC2064 # The variables are gone by then.
    trap "in_pod $client rm -f $marker" EXIT
    await 30 west-1 in_pod $client test -e "$marker"
    replace_pods "$1" rollout restart deployment/cmr-gateway
    in_pod $client rm "$marker"
    wait $counter
    read -r lost _ made <"$scratch/lost"
    figure "connections lost through a rollout of $1: $lost of $made"
    [ "$made" -ge 1000 ]
    [ "$lost" -le 1 ]
}

# owned_by CLUSTER OWNER JSONPATH: a line for each of that importer's objects.
owned_by() {
    kube "$1" get services,endpoints,endpointslices,configmaps --all-namespaces \
        --selector "cmr-gateway/imported-by=$2" --output "jsonpath={range .items[*]}{$3}{'\n'}{end}"
}

# It also gets short names in its own namespace, where Kubernetes copies its label to addresses.
rename_importer() {
    local old before
    enter_copy metrics east
    read -ra old <<<"$(pods_of east/cmr-importer)"
    sed -i '/^\[importer\]/a name = "renamed"' importer/cmr-gateway.toml
    echo 'short_names_in = ["cmr-importer"]' >>importer/cmr-gateway.toml
    sed -i 's|cmr-gateway/importer: .*|cmr-gateway/importer: renamed|' importer/kustomization.yaml
    follow Import 2 "$swap"
    gateway_kube east/cmr-importer wait --for delete --timeout 180s "${old[@]/#/pod/}"
    await 30 east-1 shows east/cmr-importer "all(.kubernetes_importer.problems | any(contains(\"$(block Import 3)\")))"
    await 60 east-1 targets_are east down
    follow Import 3
    await 60 east-1 targets_are east up
    await 30 east-1 in_gateway east/cmr-importer status
    [ -z "$(owned_by east cmr-importer.cmr-gateway .kind)" ]
    before=$(owned_by east cmr-importer.renamed .metadata.uid | grep .)
    # Several passes of the importer, in which nothing may be deleted.
    sleep 3
    [ "$(owned_by east cmr-importer.renamed .metadata.uid)" = "$before" ]
}

exporters_api_server_away() {
    signal KILL east-api
    await 10 east-api refused 'was refused' kube east get namespace db
    postgres_imported
}

# kubectl cannot reach a pod meanwhile, so a node asks. East's API server starts during the wait.
importers_api_server_hangs() {
    local service pod
    enter_copy databases west
    service=$(kubectl --namespace db get endpoints pg-primary --output 'jsonpath={.subsets[0].addresses[0].ip}')
    pod=$(gateway_kube west/cmr-importer get pods --output 'jsonpath={.items[0].status.podIP}')
    trap 'signal CONT west-api' EXIT
    signal STOP west-api
    start_api_server east
    kube east --namespace db expose service pg-primary --name later
    await 60 west-1 refused 'the API server took too long to list' \
        on west-1 "$binary" status --admin "$pod:17080" --config importer/cmr-gateway.toml
    psql_verified west-1 $primary "hostaddr=$service"
}

api_servers_are_back() {
    await 90 east-api resolves later.db.svc.cluster.local
    postgres_imported
    await 60 west-api in_gateway west/cmr-importer status
}

only_the_machines_service_is_left() {
    [ "$(owned_by west cmr-importer.cmr-gateway .metadata.name | grep -v '^cmr-gateway-10-64-140-10')" = cmr-gateway-imports ]
}

remove_import() {
    enter_copy databases west
    sed -i '/^\[imports.db\]/,/^short_names_in/d' importer/cmr-gateway.toml
    follow Import 2
    # The kubelet updates the files of a pod that has changed at once, and of others within a minute or two.
    gateway_kube west/cmr-importer annotate pods --all edited=yes
    await 150 west-1 only_the_machines_service_is_left
    await 30 west-1 is_unknown $primary
    kube west --namespace db get service cache
    literal_ip
    await 30 west-1 in_gateway west/cmr-importer status
}
