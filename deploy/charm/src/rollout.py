"""Replaces the binary and the systemd files: one unit at a time, and only with ones that start."""

import filecmp
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import ops

import configuration
from configuration import Setup
from folders import CHARM, read_file, write_file
from ledger import Ledger
from machine import Machine
from problems import Pending, Problem, noting
from service import Release
from turns import Turns

SYSTEMD = CHARM / "systemd"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WayBack:
    release: Release
    setup: Setup
    # The digest of what replaced them.
    attempt: str


class Rollout:
    """Lasts for one hook."""

    def __init__(self, model: ops.Model, machine: Machine) -> None:
        self.model, self.machine, self.service, self.turns = model, machine, machine.service, Turns(model)
        self.is_waiting = False
        self._way_back: WayBack | None = None
        self._failure_file = machine.folder / ".failed-release"

    def run(self, converge: Callable[[list[Problem]], None]) -> list[Problem]:
        """`converge` calls `upgrade`, and then serves. However it ends, this unit holds up no other."""
        problems: list[Problem] = []
        with noting(problems):
            converge(problems)
        if self._way_back and not self.service.is_active():
            problems = []
            with noting(problems):
                self._go_back(self._way_back)
                converge(problems)
        if not self.is_waiting:
            self.turns.give_up()
        self.turns.pass_on()
        return problems

    def upgrade(self, setups: Sequence[Setup], entries: Ledger) -> None:
        """Installs only a binary that accepts one of these setups, of which the first is the wanted one."""
        service, resource = self.service, self._resource()
        if not (service.binary.exists() and filecmp.cmp(resource, service.binary)):
            self.machine.check_binary(resource, setups, entries)
        elif service.has_files_of(SYSTEMD) or not self.machine.program.fits_charm():
            service.finish_install()
            return
        release = service.release_of(resource, SYSTEMD)
        if service.is_active():
            self._await_turn(_digest(release, setups))
        found = resource.stat()
        service.install(release)
        # With the resource's time, later hooks need not read either file to compare them.
        os.utime(service.binary, ns=(found.st_atime_ns, found.st_mtime_ns))

    def _await_turn(self, attempt: str) -> None:
        # Each new try would interrupt the gateway, and wake the other units for theirs.
        failed, _, cause = read_file(self._failure_file).partition(" ")
        if failed == attempt:
            raise Problem(f"the new resource is not in use, because it does not start: {cause}")
        if not self.turns.ask():
            self.is_waiting = True
            raise Pending("waiting for its turn to restart")
        # An older binary could not read the files that the new one is given.
        if (setup := self.machine.installed()) and self.machine.program.fits_charm():
            self._way_back = WayBack(self.service.installed_release(), setup, attempt)

    def _go_back(self, way_back: WayBack) -> None:
        write_file(self._failure_file, f"{way_back.attempt} {self.service.last_error()}".encode())
        self.service.install(way_back.release)
        self.machine.write(way_back.setup)
        self.service.restart()

    def _resource(self) -> Path:
        try:
            return self.model.resources.fetch("binary")
        except (ops.ModelError, NameError) as error:
            if not self.service.binary.exists():
                raise Problem("there is no resource; run `juju attach-resource APP binary=FILE`") from None
            logger.warning("keeping the binary, because the resource cannot be fetched: %s", error)
            return self.service.binary


def _digest(release: Release, setups: Sequence[Setup]) -> str:
    contents = [hashlib.sha256(content).hexdigest() for content in release.values()]
    return configuration.digest([contents, [(setup.config, dict(setup.files)) for setup in setups[:1]]])
