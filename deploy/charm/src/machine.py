"""The gateway's files and systemd service on this machine."""

import filecmp
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import access
import configuration
import ledger
from configuration import ACCESS, CONFIG, Setup
from folders import Owner, holds, read_file, read_folder, write_file, write_folder
from ledger import Ledger
from problems import Problem
from program import Program, Runner, failure, run_process
from status import Status

SERVICE = "cmr-gateway.service"
SYSTEMD_FILES = {
    SERVICE: f"etc/systemd/system/{SERVICE}",
    "cmr-gateway.sysusers": "etc/sysusers.d/cmr-gateway.conf",
    "cmr-gateway.tmpfiles": "etc/tmpfiles.d/cmr-gateway.conf",
}
TOO_OLD = "this charm needs cmr-gateway 0.2.0 or later; run `juju attach-resource APP binary=FILE`"
ANSWER_SECONDS = 15.0
# For the first health checks. Juju would otherwise show their absence until the next update-status.
HEALTH_SECONDS = 5.0
# The gateway follows its access file by itself, within 2 s.
FOLLOW_SECONDS = 3.0


class Machine:
    def __init__(self, root: Path = Path("/"), runner: Runner = run_process) -> None:
        self.root, self.runner = root, runner
        self.folder = root / "etc/cmr-gateway"
        self.program = Program(root / "usr/bin/cmr-gateway", self.folder, runner)
        self._unit_file = self.folder / ".juju-unit"
        # On disk, so that a hook that is cut short and repeated still restarts.
        self._restart_file = self.folder / ".restart"

    def belongs_to(self, unit: str) -> bool:
        return read_file(self._unit_file) == unit

    def prepare(self, unit: str, systemd: Path) -> None:
        """Sets up the user, folders and service as the Debian package does."""
        if not self.belongs_to(unit) and ((self.folder / CONFIG).exists() or read_folder(self.folder / "keys")):
            raise Problem("/etc/cmr-gateway holds another gateway's files; stop it, and move the folder away")
        files = {self.root / target: (systemd / name).read_bytes() for name, target in SYSTEMD_FILES.items()}
        if self.belongs_to(unit) and all(holds(path, content) for path, content in files.items()):
            return
        write_file(self._restart_file, b"")
        for path, content in files.items():
            write_file(path, content, mode=0o644)
        self._must("systemd-sysusers", "cmr-gateway.conf")
        self._must("systemd-tmpfiles", "--create", "cmr-gateway.conf")
        write_file(self._unit_file, unit.encode())

    def install_binary(self, resource: Path, setups: Sequence[Setup], entries: Ledger) -> None:
        """Replaces a binary only with one that accepts one of these setups."""
        found, binary = resource.stat(), self.program.binary
        if found.st_size == 0:
            raise Problem("the resource is empty; run `juju attach-resource APP binary=FILE`")
        if binary.exists() and filecmp.cmp(resource, binary):
            return
        new = replace(self.program, binary=binary.with_name(".cmr-gateway.new"))
        write_file(new.binary, resource.read_bytes(), mode=0o755)
        # With the resource's time, later hooks need not read either file to compare them.
        os.utime(new.binary, ns=(found.st_atime_ns, found.st_mtime_ns))
        try:
            if not new.is_gateway():
                raise Problem(
                    "the resource is not a cmr-gateway that runs here; attach a static build for this machine"
                )
            if not new.can_undo():
                raise Problem(f"the new resource is not in use, because {TOO_OLD}")
            mistakes = [mistake for setup in setups if (mistake := self._mistake(new, setup, entries))]
            if self.installed() and binary.exists() and len(mistakes) == len(setups):
                raise Problem(f"the new resource is not in use, because to it {mistakes[0]}")
            write_file(self._restart_file, b"")
            new.binary.replace(binary)
        finally:
            new.binary.unlink(missing_ok=True)

    def installed(self) -> Setup | None:
        if not (config := read_file(self.folder / CONFIG)):
            return None
        return Setup(config, read_folder(self.folder / "files"), read_folder(self.folder / "keys"))

    def adopt(self, entries: Ledger, by: str, now: str) -> Ledger:
        """Adds what commands or people have written here, and what the gateway remembers."""
        issued = {f"issued/{name}": text for name, text in read_folder(self.folder / "issued").items()}
        config, file = read_file(self.folder / CONFIG), configuration.document(read_file(self.folder / ACCESS))
        controllers = configuration.controllers(config)
        entries = ledger.adopt(entries, {**issued, **access.admissions(file, controllers)})
        for document in (file, configuration.document(config)):
            entries = ledger.adopt(entries, access.from_file(ledger.under(entries), document, controllers, by, now))
        memory = read_file(self.folder / "state/access.json")
        return ledger.adopt(entries, access.from_memory(ledger.under(entries), memory, by, now))

    def write_access(self, entries: Ledger, config: str | None = None) -> None:
        """Needs no check or reload. `config` is one that is about to replace the installed one."""
        installed = read_file(self.folder / CONFIG)
        text = access.render(ledger.under(entries), config or installed, installed)
        write_file(self.folder / ACCESS, text.encode(), self._owner())
        write_folder(self.folder / "issued", ledger.under(entries, "issued/"), self._owner())

    def check(self, setup: Setup, entries: Ledger) -> None:
        if mistake := self._mistake(self.program, setup, entries):
            raise mistake

    def serve(self, setup: Setup, entries: Ledger) -> None:
        """Returns once the gateway runs from this setup. Only a new binary or service file restarts it."""
        self.check(setup, entries)
        self.write_access(entries, setup.config)
        changed = self._write(setup)
        if self._restart_file.exists() or not self._is_active():
            self._must("systemctl", "daemon-reload")
            self._must("systemctl", "enable", SERVICE)
            # Or systemd refuses to start what has just failed several times.
            self.runner(["systemctl", "reset-failed", SERVICE], "")
            self._must("systemctl", "restart", SERVICE)
            self._restart_file.unlink(missing_ok=True)
            status = self._wait(lambda _: True, ANSWER_SECONDS)
        elif changed:
            before = self.program.status()
            self._must("systemctl", "reload", SERVICE)
            status = self._wait(lambda now: before is None or now.reloads > before.reloads, ANSWER_SECONDS)
        else:
            status = self._settled()
            if status and not status.reload_error:
                return
        if status is None:
            raise Problem(self._why_silent())
        if status.reload_error:
            raise Problem(f"config is not in force: {status.reload_error}")
        # With what had to wait until the previous configuration was gone.
        self.write_access(entries)
        self._wait(lambda now: not now.problems, HEALTH_SECONDS)
        self._settled()

    def stop(self) -> None:
        if (self.root / SYSTEMD_FILES[SERVICE]).exists():
            self._must("systemctl", "disable", "--now", SERVICE)

    def remove(self) -> None:
        """The folder stays: once the application is gone, it holds the last copy of the keys."""
        self.stop()
        for path in (self.program.binary, *(self.root / target for target in SYSTEMD_FILES.values())):
            path.unlink(missing_ok=True)
        self._must("systemctl", "daemon-reload")

    def _owner(self) -> Owner:
        # systemd-tmpfiles gave this folder to the service's user.
        keys = (self.folder / "keys").stat()
        return keys.st_uid, keys.st_gid

    def _write(self, setup: Setup) -> bool:
        owner = self._owner()
        changes = [
            write_folder(self.folder / "keys", setup.keys, owner),
            write_folder(self.folder / "files", setup.files, owner),
            write_file(self.folder / CONFIG, setup.config.encode(), owner),
        ]
        return any(changes)

    @staticmethod
    def _mistake(program: Program, setup: Setup, entries: Ledger) -> Problem | None:
        try:
            program.check(setup, access.render(ledger.under(entries), setup.config))
        except Problem as mistake:
            return mistake
        return None

    def _settled(self) -> Status | None:
        """The status, once the gateway has had the time to read an access file that was just mended."""
        settled = self._wait(lambda now: not now.reload_error and not now.missing_revocations, FOLLOW_SECONDS)
        return settled or self.program.status()

    def _wait(self, is_done: Callable[[Status], bool], seconds: float) -> Status | None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            status = self.program.status()
            if status and is_done(status):
                return status
            if not status and not self._is_active():
                break
            time.sleep(0.1)
        return None

    def _why_silent(self) -> str:
        log = self.runner(["journalctl", f"--unit={SERVICE}", "--lines=20", "--output=cat"], "").stdout
        errors = [line.removeprefix("error: ") for line in log.splitlines() if line.startswith("error: ")]
        if errors and not self._is_active():
            return f"the gateway does not start: {errors[-1]}"
        return "the gateway does not answer on admin.listen; see `journalctl -u cmr-gateway`"

    def _is_active(self) -> bool:
        return self.runner(["systemctl", "is-active", SERVICE], "").returncode == 0

    def _must(self, *command: str) -> None:
        if (result := self.runner(command, "")).returncode != 0:
            raise failure(result)
