"""Runs the gateway as the rendered Deployment says: its user, arguments, mounts and probes.

Usage: pod.py BINARY MANIFESTS. `run` gives it a network that has only loopback.
"""

import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

Manifest = dict[str, Any]

CONTROLLER = """
[controllers.{name}]
uuid = "c0c0c0c0-0000-4000-8000-0000000{port}"
addresses = ["127.0.0.1:1"]
ca_cert = '''{ca}'''
advertise = ["127.0.0.1:{port}"]
listen = "0.0.0.0:{port}"
"""


def main(binary: str, manifests: Path, work: Path) -> None:
    by_kind = {item["kind"]: item for item in yaml.safe_load_all(manifests.read_text())}
    pod = by_kind["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    group = pod["securityContext"]["fsGroup"]
    secret_mode = next(v["secret"]["defaultMode"] for v in pod["volumes"] if "secret" in v)

    # The operator's copy of the configuration and keys, which `apply` hands to the pod.
    config = work / "cmr-gateway.toml"
    # There is no API server here, so the state stays in files. tests/system/kubernetes has the table in force.
    config.write_text(by_kind["ConfigMap"]["data"][config.name].partition("[kubernetes]")[0])
    ca = work / "keys/ca.pem"

    def operate(*arguments: str) -> str:
        return subprocess.check_output([binary, *arguments, "--config", config], text=True).strip()

    def add_controller(name: str, port: int) -> None:
        config.write_text(config.read_text() + CONTROLLER.format(name=name, port=port, ca=ca.read_text()))

    def apply() -> None:
        project(work / "volumes/config", [config], 0o644, group)
        project(work / "volumes/keys", list((work / "keys").iterdir()), secret_mode, group)

    def get(path: str, port: str, token: str = "") -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"http://127.0.0.1:{ports[port]}{path}", headers=headers)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5).close()

    operate("init")
    add_controller("prod", ports["juju"])
    apply()
    for folder in ("config/keys", "config/files", "files", "state"):
        (work / "volumes" / folder).mkdir()
    (work / "volumes/state").chmod(0o777)

    sandbox = subprocess.Popen(command_for(pod, binary, work / "volumes"))
    try:
        for probe in (container["livenessProbe"]["httpGet"], container["readinessProbe"]["httpGet"]):
            eventually(get, probe["path"], probe["port"])
        pid = int(Path(f"/proc/{sandbox.pid}/task/{sandbox.pid}/children").read_text())
        check_confinement(pid, pod["securityContext"]["runAsUser"])
        shake_hands(ports["juju"], ca)

        add_controller("second", 17071)
        apply()
        eventually(shake_hands, 17071, ca)

        operate("rotate-key")
        apply()
        eventually(operate, "rotate-key", "--activate", "--admin", f"127.0.0.1:{ports['admin']}")
        apply()
        eventually(get, "/v1/status", "admin", operate("token"))

        os.kill(pid, signal.SIGTERM)
        assert sandbox.wait(pod["terminationGracePeriodSeconds"]) == 0
    finally:
        sandbox.kill()
        sandbox.wait()


def project(volume: Path, files: list[Path], mode: int, group: int) -> None:
    """Updates a volume as the kubelet does: each name links through `..data`, which is swapped at once."""
    volume.mkdir(parents=True, exist_ok=True)
    earlier = list(volume.glob("..2*"))
    version = volume / f"..2{time.time_ns()}"
    version.mkdir()
    for file in files:
        copy = shutil.copyfile(file, version / file.name)
        os.chown(copy, 0, group)
        os.chmod(copy, mode)
    (volume / "..data_tmp").symlink_to(version.name)
    (volume / "..data_tmp").rename(volume / "..data")
    for file in files:
        if not (volume / file.name).is_symlink():
            (volume / file.name).symlink_to(f"..data/{file.name}")
    for folder in earlier:
        shutil.rmtree(folder)


def command_for(pod: Manifest, binary: str, volumes: Path) -> list[str]:
    (container,) = pod["containers"]
    user, limits = pod["securityContext"], container["securityContext"]
    assert limits["readOnlyRootFilesystem"] and not limits["allowPrivilegeEscalation"]
    assert limits["capabilities"] == {"drop": ["ALL"]}

    command = ["bwrap", "--unshare-pid", "--as-pid-1", "--die-with-parent", "--cap-add", "ALL", "--clearenv"]
    command += ["--proc", "/proc", "--dev", "/dev", "--ro-bind", binary, "/cmr-gateway"]
    for folder in ("/usr", "/lib", "/lib64"):
        command += ["--ro-bind-try", folder, folder]
    for mount in container["volumeMounts"]:
        for parent in reversed(Path(mount["mountPath"]).parents):
            command += ["--dir", str(parent)]
        bind = "--ro-bind" if mount.get("readOnly") else "--bind"
        command += [bind, str(volumes / mount["name"]), mount["mountPath"]]
    for variable in container["env"]:
        command += ["--setenv", variable["name"], variable["value"]]
    command += ["--remount-ro", "/", "/usr/bin/setpriv", "--no-new-privs", "--pdeathsig", "keep"]
    command += ["--reuid", str(user["runAsUser"]), "--regid", str(user["runAsGroup"])]
    command += ["--groups", str(user["fsGroup"]), "--inh-caps=-all", "--bounding-set=-all"]
    return [*command, "/cmr-gateway", *container["args"]]


def check_confinement(pid: int, user: int) -> None:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    assert user != 0 and status["Uid"].split() == [str(user)] * 4, status["Uid"]
    assert int(status["CapEff"], 16) == int(status["CapBnd"], 16) == 0
    assert os.statvfs(f"/proc/{pid}/root/").f_flag & os.ST_RDONLY


def shake_hands(port: int, ca: Path) -> None:
    context = ssl.create_default_context(cafile=ca)
    with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
        context.wrap_socket(connection, server_hostname="juju-apiserver").close()


def eventually(attempt: Callable[..., object], *arguments: object) -> None:
    deadline = time.monotonic() + 30
    while True:
        try:
            attempt(*arguments)
            return
        except (OSError, subprocess.CalledProcessError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


if __name__ == "__main__":
    os.umask(0o022)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(sys.argv[2]), Path(scratch))
