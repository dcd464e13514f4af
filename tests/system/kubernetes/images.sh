# shellcheck shell=bash disable=SC2154 # clusters.sh sets the variables.
# Images made from this machine's files, with no registry. Each is laid out in $images/NAME, then packed.

images=$bed/images
postgres_programs=$(pg_config --bindir)

# pack_image NAME TAG CONFIG_JSON: as `docker save` would, into $images/NAME.tar.
pack_image() {
    local parts=$images/$1.parts digest
    mkdir "$parts"
    tar --create --numeric-owner --directory "$images/$1" --file "$parts/layer.tar" .
    digest=$(openssl dgst -sha256 -r "$parts/layer.tar")
    jq --arg layer "sha256:${digest%% *}" --arg architecture "$(dpkg --print-architecture)" \
        '{os: "linux", $architecture, config: ., rootfs: {type: "layers", diff_ids: [$layer]}}' \
        <<<"$3" >"$parts/config.json"
    jq --null-input --arg tag "$1:$2" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' \
        >"$parts/manifest.json"
    tar --create --directory "$parts" --file "$images/$1.tar" manifest.json config.json layer.tar
    rm -r "$parts" "${images:?}/$1"
}

# node_images NODE ARGUMENT...
node_images() { ctr --address "$bed/$1/containerd.sock" --namespace k8s.io images "${@:2}"; }

# import_image NODE NAME
import_image() { node_images "$1" import "$images/$2.tar" >/dev/null; }

build_pause_image() {
    install -D "$(command -v catatonit)" "$images/pause/catatonit"
    pack_image pause test '{"User": "65534", "Entrypoint": ["/catatonit", "-P"]}'
}

# The image is nearly empty. The RuntimeClass `tools` mounts this machine's programs in it, read-only, which saves
# copying half a gigabyte to each node. The policy forbids a pod to ask for such mounts itself.
build_tools_image() {
    local root=$images/tools conda packages
    mkdir -p "$root/etc"
    mkdir -m 1777 "$root/tmp"
    ln -s usr/{bin,lib,lib64,sbin} "$root"
    echo "nobody:x:65534:65534::/tmp:/bin/sh" >"$root/etc/passwd"
    pack_image tools test '{
        "User": "65534:65534",
        "Entrypoint": ["catatonit", "--"],
        "Env": ["PATH='"$postgres_programs"':/usr/bin:/usr/sbin:/opt/conda/bin", "PYTHONPATH=/opt/python"]
    }'

    conda=$(dirname "$(realpath "$(command -v mongod)")")/..
    packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    ctr oci spec | jq --arg conda "$conda" --arg python "$packages" --arg tests "$here/.." '
        del(.process.rlimits) | .mounts += [
            {"/usr": "/usr", "/opt/conda": $conda, "/opt/python": $python, "/opt/tests": $tests} | to_entries[]
            | {type: "bind", source: .value, destination: .key, options: ["bind", "ro"]}
        ]' >"$images/tools-runtime.json"
}

# The last stage of the Dockerfile, under the name that deploy/kubernetes uses. A debug build gets its libraries too.
build_gateway_image() {
    local root=$images/cmr-gateway file tag variables
    install -D "$1" "$root/usr/local/bin/cmr-gateway"
    for file in /etc/ssl/certs/ca-certificates.crt $(ldd "$1" 2>/dev/null | grep -o '/[^ ]*'); do
        cp --parents --dereference "$file" "$root"
    done
    install -d -o 65532 -g 65532 "$root/tmp" "$root/var/cache/cmr-gateway"
    tag=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$here/../../../Cargo.toml")
    variables=$(sed -n 's/^ENV //p' "$here/../../../Dockerfile" | jq --raw-input --null-input '["PATH=/usr/local/bin", inputs]')
    pack_image cmr-gateway "$tag" '{
        "User": "65532:65532",
        "Entrypoint": ["cmr-gateway"],
        "Cmd": ["run"],
        "Env": '"$variables"',
        "ExposedPorts": {"17070/tcp": {}}
    }'
}

# replace_gateway_image NODE: the old image is removed by its id, or each reload would hold on to its memory.
replace_gateway_image() {
    local old ids
    old=$(node_images "$1" list | awk '/cmr-gateway:/ { print $3 }')
    import_image "$1" cmr-gateway
    mapfile -t ids < <(node_images "$1" list | awk -v old="$old" '$3 == old { print $1 }')
    [[ ${#ids[@]} = 0 || ${ids[*]} == *cmr-gateway:* ]] || node_images "$1" remove "${ids[@]}" >/dev/null
}

# load_gateway BINARY: pods that start from now on run it.
load_gateway() {
    local node imports=()
    build_gateway_image "$1"
    for node in ${nodes[east]} ${nodes[west]}; do imports+=("replace_gateway_image $node"); done
    side_by_side "${imports[@]}"
    rm "$images/cmr-gateway.tar"
}
