# shellcheck shell=bash
# Sourced by .ci/run. Installs what is missing, and puts it on PATH.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/cmr-gateway-ci
mkdir -p "$tools/bin"
export PATH=$tools/bin:$tools/python/bin:$PATH:/usr/sbin:/sbin

debian_packages=(
    bind9-dnsutils binutils bubblewrap ca-certificates chromium curl dnsmasq-base dpkg-dev fonts-dejavu-core haproxy
    iproute2 jq man-db nftables openssl postgresql procps prometheus python3-yaml shellcheck socat systemd unzip
)
conda_packages=(cargo-deny cargo-machete docker-compose etcd kubernetes-client kubernetes-server)
cloud_packages=(coredns mongodb=8.0)
cluster_packages=(busybox-static catatonit conntrack containerd containernetworking-plugins iptables runc)
systemd_packages=(debootstrap systemd-container)
vault_packages=(vault)
python_linters=(ruff==0.17.8 mypy==2.5.0)
cargo_deb_version=3.8.0

# install_from_debian PACKAGE...
install_from_debian() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300) package missing=()
    for package in "$@"; do
        [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>&1)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

install_debian_packages() {
    install_from_debian "${debian_packages[@]}"
    command -v docker-compose >/dev/null || install_from_debian docker-compose
}

# Only these programs are linked, so that conda's libraries and its Compose do not hide the system's.
install_conda_packages() {
    [ "$(cat "$tools/conda/installed" 2>&1)" != "${conda_packages[*]}" ] || return 0
    command -v micromamba >/dev/null || { echo "install micromamba, which fetches from conda-forge" >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$tools/conda" --channel conda-forge "${conda_packages[@]}"
    ln -sf ../conda/bin/docker-compose "$tools/bin/current-compose"
    ln -sf ../conda/bin/{cargo-deny,cargo-machete,etcd,kubectl,kube-apiserver} "$tools/bin"
    echo "${conda_packages[*]}" >"$tools/conda/installed"
}

# install_apart PREFIX PROGRAMS PACKAGE...: in a prefix of their own, so that their libraries constrain nothing else.
install_apart() {
    local prefix=$1 programs=$2 packages=("${@:3}") program
    [ "$(cat "$tools/$prefix/installed" 2>&1)" != "${packages[*]}" ] || return 0
    micromamba create --quiet --yes --prefix "$tools/$prefix" --channel conda-forge "${packages[@]}"
    for program in $programs; do
        ln -sf "../$prefix/bin/$program" "$tools/bin"
    done
    echo "${packages[*]}" >"$tools/$prefix/installed"
}

install_cloud_packages() { install_apart clouds "coredns mongod" "${cloud_packages[@]}"; }
install_vault() { install_apart vault vault "${vault_packages[@]}"; }
install_systemd_packages() { install_from_debian "${systemd_packages[@]}"; }

install_cluster_packages() {
    local package packages=()
    for package in "${cluster_packages[@]}"; do
        # Docker's own packages bring containerd and runc, and apt would remove them to make room for Debian's.
        [[ $package =~ ^(containerd|runc)$ ]] && command -v "$package" >/dev/null || packages+=("$package")
    done
    install_from_debian "${packages[@]}"
    install_cloud_packages
    ln -sf ../conda/bin/{kube-controller-manager,kube-proxy,kube-scheduler,kubelet} "$tools/bin"
}

install_python_packages() {
    [ -x "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check "${python_linters[@]}" \
        --requirement tests/system/python/requirements.txt --requirement tests/system/charm/requirements.txt
}

install_cargo_deb() {
    [ -x "$tools/bin/cargo-deb" ] || cargo install --quiet --debug --locked --root "$tools" "cargo-deb@$cargo_deb_version"
}

start_docker() {
    local attempt
    docker info &>/dev/null && return
    setsid dockerd &>"$tools/dockerd.log" &
    for attempt in {1..60}; do
        docker info &>/dev/null && return
        sleep 1
    done
    echo "Docker did not start in $attempt s; see $tools/dockerd.log" >&2
    return 1
}

install_debian_packages
install_conda_packages
install_python_packages
