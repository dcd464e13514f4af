# shellcheck shell=bash disable=SC2154 # clusters.sh sets the variables.
# Workloads as Juju makes them, and checks on them. A POD is CLUSTER/NAMESPACE/NAME, such as west/app/client-0.

mongo_client=(python3 /opt/tests/netns/clouds_mongo.py)

# in_pod POD COMMAND...
in_pod() {
    local cluster namespace name
    IFS=/ read -r cluster namespace name <<<"$1"
    kube "$cluster" --namespace "$namespace" exec "$name" -- "${@:2}"
}

# ensure CLUSTER NAMESPACE ARGUMENT...: `kubectl create`, of an object that may exist.
ensure() {
    kube "$1" --namespace "$2" create "${@:3}" --dry-run=client --output yaml |
        kube "$1" apply --server-side --filename - >/dev/null
}

# deploy_workload CLUSTER NAMESPACE FILE STATEFUL_SET
deploy_workload() {
    kube "$1" --namespace "$2" apply --server-side --filename "$here/workloads/$3.yaml" >/dev/null
    rolled_out "$1" "$2" "statefulset/$4"
}

# One authority signs for both databases, and every client pod trusts it. The lock is for workloads that start together.
database_certificates() (
    flock 9
    [ ! -d "$bed/tls" ] || return 0
    mkdir "$bed/tls"
    certificate "$bed/tls/pg" "DNS:pg-primary.db.svc.cluster.local,DNS:*.pg-endpoints.db.svc.cluster.local"
    certificate "$bed/tls/machine" IP:10.64.140.10
) 9>"$bed/tls.lock"

# start_clients CLUSTER NAMESPACE: client-0 and client-1, on different nodes if there are two.
start_clients() {
    database_certificates
    ensure "$1" "$2" namespace "$2"
    ensure "$1" "$2" configmap database-ca --from-file "$bed/tls/ca.crt"
    deploy_workload "$1" "$2" clients client
}

start_postgres() {
    database_certificates
    ensure east db namespace db
    ensure east db secret tls pg-tls --cert "$bed/tls/pg.crt" --key "$bed/tls/pg.key"
    deploy_workload east db postgres pg
}

start_mongodb() {
    local member members=(mongo-{0,1,2}.mongo-endpoints)
    ensure east db namespace db
    deploy_workload east db mongodb mongo
    for member in "${members[@]}"; do await 60 east-1 in_pod east/db/mongo-0 getent hosts "$member"; done
    in_pod east/db/mongo-0 "${mongo_client[@]}" initiate "${members[@]}"
}

start_metrics() {
    ensure west app namespace app
    deploy_workload west app metrics metrics
}

# start_prometheus CLUSTER: in the namespace cos. Its targets are the pods of start_metrics.
start_prometheus() {
    ensure "$1" cos namespace cos
    deploy_workload "$1" cos prometheus prometheus
}

start_machine_database() {
    local folder=$bed/database
    database_certificates
    install -d -o nobody "$folder"
    install -o nobody -m 600 "$bed/tls/machine.key" "$folder/tls.key"
    install -m 644 "$bed/tls/machine.crt" "$folder/tls.crt"
    # The script is passed as text, because nobody but root may be able to read the checkout.
    spawn database database unshare --ipc setpriv --reuid nobody --regid nogroup --clear-groups \
        env --chdir "$folder" "PATH=$postgres_programs:/usr/bin" \
        sh -c "$(cat "$here/workloads/postgres")" postgres "$folder/data" "$folder"
    await 60 database on database pg_isready --host 10.64.140.10
}

start_workloads() {
    side_by_side start_postgres start_mongodb start_metrics start_machine_database "start_clients west app" \
        "start_clients east db" "start_prometheus east"
}

# psql_verified POD|HOST SERVER [SETTING...]: a query, over TLS with a certificate that names SERVER.
psql_verified() {
    local answer runner=(in_pod "$1")
    [[ $1 == */* ]] || runner=(on "$1" env "PGSSLROOTCERT=$bed/tls/ca.crt")
    answer=$("${runner[@]}" psql "host=$2 user=postgres sslmode=verify-full connect_timeout=5 ${*:3}" -XAtc \
        'SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()') && [ "$answer" = t ]
}

# mongo_answers POD MEMBER
mongo_answers() { in_pod "$1" "${mongo_client[@]}" ping "$2"; }

# mongo_follows POD: one client writes through a change of primary, then reads from an added member. Once for each set.
mongo_follows() {
    kube east --namespace db scale statefulset/mongo --replicas 4 &&
        rolled_out east db statefulset/mongo &&
        in_pod "$1" "${mongo_client[@]}" follow mongo-{0,3}.mongo-endpoints
}

# targets_are CLUSTER up|down: the result of the last scrape of both targets by the cluster's Prometheus.
targets_are() {
    in_pod "$1/cos/prometheus-0" busybox wget -qO- http://127.0.0.1:9090/api/v1/targets |
        jq --exit-status --arg health "$2" '.data.activeTargets | map({health, lastError}) | debug
            | map(.health) == [$health, $health]'
}

# lost_connections POD SERVER COUNT SECONDS [MARKER]: prints `LOST of MADE`, as connections.py explains.
lost_connections() { in_pod "$1" python3 /opt/tests/kubernetes/workloads/connections.py "${@:2}"; }

# refused PATTERN COMMAND...: the command must fail, and for the reason that the pattern matches.
refused() {
    local output
    if output=$("${@:2}" 2>&1); then echo "did not fail: ${*:2}" >&2; return 1; fi
    echo "$output"
    grep -qE "$1" <<<"$output"
}
