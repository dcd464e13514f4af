"""The gateway's files on this machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import access
import configuration
import ledger
from configuration import ACCESS, CONFIG, GENERATED_LINE, Setup
from folders import Owner, read_file, read_folder, remove, write_file, write_folder
from ledger import Ledger
from problems import Problem
from program import Program, Runner, run_process
from service import Service
from status import Status

TOO_OLD = "this charm needs cmr-gateway 0.2.0 or later; run `juju attach-resource APP binary=FILE`"
ANSWER_SECONDS = 15.0
# For the first health checks. Juju would otherwise show their absence until the next update-status.
HEALTH_SECONDS = 5.0
# The gateway follows its access file by itself, within 2 s.
FOLLOW_SECONDS = 3.0


class Machine:
    def __init__(self, root: Path = Path("/"), runner: Runner = run_process) -> None:
        self.root, self.folder, self.service = root, root / "etc/cmr-gateway", Service(root, runner)
        self.program = Program(self.service.binary, self.folder, runner)
        self._owner_file = self.folder / ".juju-unit"
        # On disk, because the peer relation has ended when the unit is removed.
        self._copied_file = self.folder / ".keys-copied"

    def belongs_to(self, owner: str) -> bool:
        return read_file(self._owner_file) == owner

    def rival_of(self, owner: str) -> str:
        """Words for the other gateway on this machine. Empty if there is none."""
        if self.belongs_to(owner):
            return ""
        if other := read_file(self._owner_file).split():
            return f"the gateway of {other[-1]}"
        is_used = self.service.binary.exists() or (self.folder / CONFIG).exists() or read_folder(self.folder / "keys")
        return "a gateway that was installed by hand" if is_used else ""

    def claim(self, owner: str) -> None:
        write_file(self._owner_file, owner.encode())

    def check_binary(self, resource: Path, setups: Sequence[Setup], entries: Ledger) -> None:
        """To replace a binary, it must accept one of these setups."""
        if resource.stat().st_size == 0:
            raise Problem("the resource is empty; run `juju attach-resource APP binary=FILE`")
        new = replace(self.program, binary=self.service.binary.with_name(".cmr-gateway.new"))
        write_file(new.binary, resource.read_bytes(), mode=0o755)
        try:
            if not new.is_gateway():
                raise Problem(
                    "the resource is not a cmr-gateway that runs here; attach a static build for this machine"
                )
            if not new.fits_charm():
                raise Problem(f"the new resource is not in use, because {TOO_OLD}")
            mistakes = [mistake for setup in setups if (mistake := self._mistake(new, setup, entries))]
            if self.installed() and self.service.binary.exists() and mistakes and len(mistakes) == len(setups):
                raise Problem(f"the new resource is not in use, because to it {mistakes[0]}")
        finally:
            new.binary.unlink()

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
        # The subordinate charm has no credentials to keep.
        if (config or installed).startswith(GENERATED_LINE):
            return
        text = access.render(ledger.under(entries), config or installed, installed)
        write_file(self.folder / ACCESS, text.encode(), self._owner())
        write_folder(self.folder / "issued", ledger.under(entries, "issued/"), self._owner())

    def check(self, setup: Setup, entries: Ledger) -> None:
        if mistake := self._mistake(self.program, setup, entries):
            raise mistake

    def serve(self, setup: Setup, entries: Ledger) -> None:
        """Returns once the gateway runs from this setup. Only a new binary or service file restarts it."""
        self.check(setup, entries)
        service, has_importer = self.service, configuration.has_importer(setup.config)
        if has_importer:
            service.install_route_programs()
        self.write_access(entries, setup.config)
        is_changed, is_refused = self.write(setup), False
        if service.needs_restart():
            service.restart()
            is_changed = True
        elif is_changed:
            is_refused = not service.reload()
        status = self._wait(lambda _: True, ANSWER_SECONDS) if is_changed else self._settled()
        if status is None:
            raise Problem("the gateway does not answer on admin.listen; see `journalctl -u cmr-gateway`")
        if status.reload_error or is_refused:
            raise Problem(f"config is not in force: {status.reload_error or service.last_error()}")
        if has_importer and not service.has_routes():
            service.start_routes()
            is_changed = True
        if is_changed:
            # With what had to wait until the previous configuration was gone.
            self.write_access(entries)
            self._wait(lambda now: not now.problems, HEALTH_SECONDS)
            self._settled()

    def write(self, setup: Setup) -> bool:
        """Returns whether anything changed."""
        owner = self._owner()
        changes = [
            write_folder(self.folder / "keys", setup.keys, owner),
            write_folder(self.folder / "files", setup.files, owner),
            write_file(self.folder / CONFIG, setup.config.encode(), owner),
        ]
        return any(changes)

    def stop_serving(self) -> None:
        if self.installed():
            self.service.stop()
            remove(self.folder / "files", self.folder / CONFIG)

    def note_keys_copied(self, is_copied: bool) -> None:
        if is_copied:
            write_file(self._copied_file, b"")
        else:
            remove(self._copied_file)

    def are_keys_copied(self) -> bool:
        return self._copied_file.exists()

    def remove(self, keep_keys: bool) -> None:
        """Keys stay with the configuration and the revocations, without which they cannot be used."""
        self.service.remove()
        if not (keep_keys and self.program.keys()):
            self.service.remove_user_and_state()
            remove(self.folder)

    def _owner(self) -> Owner:
        # systemd-tmpfiles gave this folder to the service's user.
        keys = (self.folder / "keys").stat()
        return keys.st_uid, keys.st_gid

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
            if not status and not self.service.is_active():
                break
            time.sleep(0.1)
        return None
