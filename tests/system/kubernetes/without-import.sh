# shellcheck shell=bash disable=SC2154 # clusters.sh and imports.sh set the variables.
# With no gateway running, each workload works in its own cloud and is out of reach of the others.

unknown='Name or service not known'

# field POD JSONPATH
field() {
    local cluster namespace name
    IFS=/ read -r cluster namespace name <<<"$1"
    kube "$cluster" --namespace "$namespace" get pod "$name" --output "jsonpath={$2}"
}

policy() {
    local cluster
    for cluster in east west; do
        refused 'forbidden: violates PodSecurity "restricted' kube $cluster run root --image tools:test
    done
}

two_nodes() {
    local client target
    [ "$(field west/app/client-0 .spec.nodeName)" != "$(field west/app/client-1 .spec.nodeName)" ]
    for client in west/app/client-{0,1}; do
        for target in metrics-{0,1}.metrics-endpoints; do
            in_pod "$client" busybox wget -qO- "http://$target:9100/metrics" | grep workload_running
        done
    done
}

postgres_inside() {
    local address
    address=$(field east/db/pg-0 .status.podIP)
    psql_verified east/db/client-0 "$member"
    psql_verified east/db/client-0 "$primary" "hostaddr=$address"
    refused 'does not match host name' psql_verified east/db/client-0 other.db.svc.cluster.local "hostaddr=$address"
    refused 'timeout expired' psql_verified east/db/client-0 "$primary" connect_timeout=2
}

postgres_outside() {
    local client
    for client in west/app/client-{0,1}; do
        refused "$unknown" psql_verified "$client" "$primary"
        refused "$unknown" psql_verified "$client" "$member"
    done
    refused 'refused|No route|timeout expired' psql_verified west/app/client-0 "$(field east/db/pg-0 .status.podIP)"
    refused 'could not translate host name' machine_queries "$primary"
}

machine_database() {
    psql_verified gateway 10.64.140.10
    refused 'timeout expired' psql_verified west/app/client-0 10.64.140.10 connect_timeout=2
}

mongodb_outside() {
    mongo_answers east/db/client-0 mongo-0.mongo-endpoints
    refused "$unknown" mongo_answers west/app/client-0 mongo-0.mongo-endpoints
}

connections_outside() {
    [ "$(lost_connections east/db/client-0 "$member" 50 1)" = "0 of 50" ]
    [ "$(lost_connections west/app/client-0 "$member" 20 1)" = "20 of 20" ]
}
