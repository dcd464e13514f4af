# shellcheck shell=bash disable=SC2154 # clusters.sh sets the variables.
# A controller's gateway in west and a site in east, between simulated controllers.

controller_gateway=west/cmr-gateway

# Also writes the store of a Juju client that is logged in to the controller.
start_controller() {
    local folder=$scratch/prod address=${public[gateway]}:17170
    spawn prod gateway "$binary" sim offerer --dir "$folder" --listen "$address" --interval 500ms --quiet
    await 30 prod test -e "$folder/pg.offer"
    mkdir "$scratch/juju"
    jq --null-input --arg uuid "$(cat "$folder/controller-uuid")" --rawfile ca "$folder/ca.pem" --arg address "$address" \
        '{controllers: {prod: {$uuid, "ca-cert": $ca, "api-endpoints": [$address]}}}' >"$scratch/juju/controllers.yaml"
    jq --null-input --arg password "$(cat "$folder/admin-password")" \
        '{controllers: {prod: {user: "admin", $password}}}' >"$scratch/juju/accounts.yaml"
}

deploy_controller_gateway() (
    enter_copy controller west
    follow "A controller's gateway" 1
    balance $controller_gateway
)

deploy_site() (
    enter_copy site east
    mkdir site/files
    "$binary" invite east --output site/files/public.invite --config ../machine/cmr-gateway.toml
    follow "A site" 1
)

# consume LABEL ROUTE...: relates to the offer in LABEL.offer, from a machine of another cloud.
consume() { spawn "$1" gateway "$binary" sim consumer "$PWD/$1.offer" --interval 500ms "${@:2}"; }

received() { grep -c ^received "$scratch/$1.log" || true; }
has_received_over() { [ "$(received "$1")" -gt "$2" ]; }

# data_flows LABEL: its consumer gets several more changes.
data_flows() { await 60 "$1" has_received_over "$1" $(($(received "$1") + 3)); }

relation_through_site() {
    enter_copy site east
    cp ../prod/admin-password password
    follow "A controller's gateway" 2 's/-n cmr-gateway/-n cmr-site/; s/shop/branch/g'
    consume branch --route "${public[gateway]}:17070"
    data_flows branch
    in_gateway east/cmr-site status
    signal TERM branch
}

relations_through_gateway() {
    local label node routes=()
    enter_copy controller west
    cp ../prod/admin-password password
    for node in ${nodes[west]}; do routes+=(--route "${public[west-1]}:17070=${public[$node]}:17070"); done
    for label in shop kept first second spare; do follow "A controller's gateway" 2 "s/shop/$label/g"; done
    for label in shop kept; do
        consume $label "${routes[@]}"
        data_flows $label
    done
}

# carries POD LABEL
carries() {
    { in_pod "$controller_gateway/$1" cmr-gateway status --json --admin 127.0.0.1:17080 || true; } |
        jq --exit-status --arg wanted "$2" 'any(.gateways[0].status.controllers[0].traffic.consumers[]; .label == $wanted)'
}

# The kept relation is the clock: while it gets changes, the revoked one gets none.
shop_is_cut() {
    local before
    before=$(received shop)
    await 60 shop shows $controller_gateway 'any(.[].refusal_counts[]; .reason == "revoked_grant")'
    data_flows kept
    [ "$(received shop)" = "$before" ]
}

revoke_in_other_pod() {
    local carrier other started enforced
    enter_copy controller west
    read -r carrier other <<<"$(pods_of $controller_gateway)"
    carries "$carrier" shop || read -r other carrier <<<"$carrier $other"
    carries "$carrier" shop
    started=$(now_ms)
    follow "A controller's gateway" 3 "s|deploy/cmr-gateway|$other|"
    enforced=$(gateway_kube $controller_gateway logs "$carrier" | jq --raw-output --raw-input \
        'fromjson? | select((.fields // .).message == "revoked") | .timestamp' | grep .)
    enforced=$(($(date --date "$enforced" +%s%3N) - started))
    figure "from kubectl exec to the revocation in the other pod: $enforced ms"
    [ "$enforced" -le 2000 ]
    await 30 shop grep '^status.*revoked' "$scratch/shop.log"
    shop_is_cut
}

# revoked_are LABEL...: exactly these, in the order of the alphabet, of the five grants on record.
revoked_are() {
    in_gateway $controller_gateway credentials --json | jq --exit-status --arg wanted "$*" \
        '.credentials | map(select(.kind != "admitted")) | debug
        | length == 5 and (map(select(.revoked) | .label) | sort | join(" ") == $wanted)'
}

two_revokes_at_once() {
    local pods
    read -ra pods <<<"$(pods_of $controller_gateway)"
    side_by_side "in_pod $controller_gateway/${pods[0]} cmr-gateway revoke --label first" \
        "in_pod $controller_gateway/${pods[1]} cmr-gateway revoke --label second"
    revoked_are first second shop
}

revoke_from_outside() {
    enter_copy controller west
    kubectl config set-context --current --namespace cmr-gateway
    refused 'recorded, but not in force' cmr-gateway revoke --label spare
    await 10 west-api revoked_are first second shop spare
    in_gateway $controller_gateway revoke --undo --label spare
    revoked_are first second shop
}

unconfirmed_commands_fail() {
    enter_copy controller west
    sed '/^replicas/d' cmr-gateway.toml >unlisted.toml
    refused 'recorded, but may not be in force' cmr-gateway revoke --label shop --config unlisted.toml
    # This context's namespace has no state.
    enter_copy databases east
    refused 'nothing was issued' cmr-gateway invite --export db --output lost.invite --config exporter/cmr-gateway.toml
    [ ! -e lost.invite ]
}

has_all_state_objects() {
    [ "$(gateway_kube $controller_gateway get configmaps --selector cmr-gateway/state --output name | wc -l)" = 16 ]
}

deleted_state_returns() {
    gateway_kube $controller_gateway delete configmaps --selector cmr-gateway/state --wait=false | grep deleted
    await 30 west-api has_all_state_objects
    await 30 west-api revoked_are first second shop
    await 30 west-api shows $controller_gateway 'all(.access.problems == [])'
}

revocations_outlast_pods() {
    local before
    before=$(received shop)
    replace_pods $controller_gateway scale deployment/cmr-gateway --replicas 0
    gateway_kube $controller_gateway scale deployment/cmr-gateway --replicas 2
    rolled_out west cmr-gateway deployment/cmr-gateway
    shop_is_cut
    [ "$(received shop)" = "$before" ]
    revoked_are first second shop
    grep ^counts "$scratch/kept.log" | tail -n 1 | grep 'suspensions=0 terminations=0 losses=0'
}

admit_macaroon() {
    local uuid=c0c0c0c0-0000-4000-8000-000000000001
    in_gateway $controller_gateway admit 9c1185a5c5e9fc54612808977ee8f548 --label old --controller prod \
        --model $uuid --offer $uuid --user bob
}

admit_in_pod() {
    local said
    await 30 west-api shows $controller_gateway true
    said=$(admit_macaroon)
    [[ $said == *"is now admitted in the cluster's"*"in force at 2 gateways"* ]]
    in_gateway $controller_gateway credentials --json |
        jq --exit-status '[.credentials[] | select(.kind == "admitted") | .label] == ["old"]'
}

saved_state_is_restored() {
    enter_copy controller west
    follow "A controller's gateway" 4
    [ "$(grep -c '^  kind: ConfigMap' state.yaml)" = 16 ]
    signal TERM shop
    signal TERM kept
    replace_pods $controller_gateway scale deployment/cmr-gateway --replicas 0
    gateway_kube $controller_gateway delete configmaps --selector cmr-gateway/state --wait=false
    gateway_kube $controller_gateway scale deployment/cmr-gateway --replicas 2
    rolled_out west cmr-gateway deployment/cmr-gateway
    in_gateway $controller_gateway credentials --json | jq --exit-status '.credentials == []'
    follow "A controller's gateway" 5
    await 30 west-api revoked_are first second shop
    [[ $(in_gateway $controller_gateway revoke --label shop) == *"is already revoked"*"in force at 2 gateways"* ]]
    [[ $(admit_macaroon) == *"is already admitted"*"in force at 2 gateways"* ]]
    await 30 west-api shows $controller_gateway 'all(.access.problems == [])'
}
