"""The gateway's binary, user and systemd units on this machine."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from folders import holds, remove, write_file
from problems import Problem
from program import Result, Runner, failure

SERVICE = "cmr-gateway.service"
ROUTES = "cmr-gateway-routes.service"
USER = "cmr-gateway"
SYSTEMD_FILES = {
    SERVICE: f"etc/systemd/system/{SERVICE}",
    ROUTES: f"etc/systemd/system/{ROUTES}",
    "cmr-gateway.sysusers": "etc/sysusers.d/cmr-gateway.conf",
    "cmr-gateway.tmpfiles": "etc/tmpfiles.d/cmr-gateway.conf",
}
# What the routes unit runs, and the package that has it.
ROUTE_PROGRAMS = {"nft": "nftables", "ip": "iproute2"}

# Contents by path. The systemd files work only with a binary of their own release, so they are installed together.
Release = Mapping[Path, bytes]


class Service:
    def __init__(self, root: Path, runner: Runner) -> None:
        self.root, self.runner = root, runner
        self.binary = root / "usr/bin/cmr-gateway"
        self._files = {name: root / target for name, target in SYSTEMD_FILES.items()}
        # On disk, so that a hook that is cut short and repeated still restarts.
        self._restart_file = root / "etc/cmr-gateway/.restart"

    def has_files_of(self, systemd: Path) -> bool:
        return all(holds(path, (systemd / name).read_bytes()) for name, path in self._files.items())

    def release_of(self, binary: Path, systemd: Path) -> Release:
        files = {path: (systemd / name).read_bytes() for name, path in self._files.items()}
        return {self.binary: binary.read_bytes(), **files}

    def installed_release(self) -> Release:
        return {path: path.read_bytes() for path in (self.binary, *self._files.values()) if path.exists()}

    def install(self, release: Release) -> None:
        """As the Debian package does. It takes effect at the next `restart`."""
        write_file(self._restart_file, b"")
        for path, content in release.items():
            write_file(path, content, mode=0o755 if path == self.binary else 0o644)
        self._create_user_and_folders()

    def finish_install(self) -> None:
        """For a hook that was cut short after the files were written."""
        if self._restart_file.exists():
            self._create_user_and_folders()

    def install_route_programs(self) -> None:
        path = ":".join(str(self.root / folder) for folder in ("usr/sbin", "usr/bin", "sbin", "bin"))
        if not (missing := [package for name, package in ROUTE_PROGRAMS.items() if not shutil.which(name, path=path)]):
            return
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--option=DPkg::Lock::Timeout=120"]
        # One dead mirror fails the update, and may not matter.
        self.runner([*apt, "update"], "")
        if (result := self.runner([*apt, "install", "--yes", "--no-install-recommends", *missing], "")).returncode != 0:
            raise Problem(f"an importer needs {' and '.join(missing)}, which apt cannot install: {failure(result)}")

    def is_active(self) -> bool:
        return self._systemctl("is-active", SERVICE).returncode == 0

    def needs_restart(self) -> bool:
        return self._restart_file.exists() or not self.is_active()

    def restart(self) -> None:
        """Returns once the gateway listens."""
        self._must("systemctl", "daemon-reload")
        self._must("systemctl", "enable", SERVICE)
        # If it fails, the gateway still serves, and its status names the missing rule.
        self._systemctl("try-restart", ROUTES)
        result = self._systemctl("restart", SERVICE)
        self._restart_file.unlink(missing_ok=True)
        if result.returncode != 0:
            raise Problem(f"the gateway does not start: {self.last_error()}")

    def reload(self) -> bool:
        """Returns whether the files are in force."""
        return self._systemctl("reload", SERVICE).returncode == 0

    def has_routes(self) -> bool:
        return self._systemctl("is-active", ROUTES).returncode == 0

    def start_routes(self) -> None:
        if self._systemctl("start", ROUTES).returncode != 0:
            raise Problem(f"the imports are not set up: {self.last_error(ROUTES)}")

    def last_error(self, unit: str = SERVICE) -> str:
        log = self.runner(["journalctl", f"--unit={unit}", "--lines=20", "--output=cat"], "").stdout
        errors = [line.removeprefix("error: ") for line in log.splitlines() if line.startswith("error: ")]
        return errors[-1] if errors else f"see `journalctl -u {unit.removesuffix('.service')}`"

    def stop(self) -> None:
        if self._files[SERVICE].exists():
            self._must("systemctl", "disable", "--now", SERVICE)
        # systemd would stop it too, but perhaps after the binary that takes the rule away has gone.
        if self._files[ROUTES].exists():
            self._must("systemctl", "stop", ROUTES)

    def remove(self) -> None:
        self.stop()
        remove(self.binary, *self._files.values())
        self._must("systemctl", "daemon-reload")
        # Or one that had failed stays on systemd's list.
        self._systemctl("reset-failed", SERVICE, ROUTES)

    def remove_user_and_state(self) -> None:
        remove(*(self.root / folder / "cmr-gateway" for folder in ("var/lib", "var/cache", "run")))
        # There is none if no binary was ever installed.
        self.runner(["userdel", USER], "")

    def _create_user_and_folders(self) -> None:
        self._must("systemd-sysusers", "cmr-gateway.conf")
        self._must("systemd-tmpfiles", "--create", "cmr-gateway.conf")

    def _systemctl(self, *arguments: str) -> Result:
        return self.runner(["systemctl", *arguments], "")

    def _must(self, *command: str) -> None:
        if (result := self.runner(command, "")).returncode != 0:
            raise failure(result)
