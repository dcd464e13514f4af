"""Brings the unit into line with its options, secrets and peers. Every hook does the same, so their order is free."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import configuration
import cos
import ledger
import ops
from configuration import ACCESS, Files, Setup
from machine import Machine
from problems import Pending, Problem, noting
from replicas import Replicas, read_secret

from status import Status

# The pack script puts the project's service, alert rules and dashboard here.
CHARM = Path(__file__).parent.parent

logger = logging.getLogger(__name__)


class Deployment:
    def __init__(self, model: ops.Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        self.unit = f"{model.uuid} {model.unit.name}"
        # Whether the last `reconcile` left the gateway serving, with every revocation in force.
        self.is_serving = False

    def reconcile(self, changes: Mapping[str, str | None] | None = None) -> list[Problem]:
        """Makes an action's changes to the ledger, if any, and returns what stands in the unit's way."""
        problems: list[Problem] = []
        self.is_serving = False
        with noting(problems):
            self.machine.prepare(self.unit, CHARM / "systemd")
            self._converge(changes or {}, problems)
        status = self.machine.program.status() if self.machine.belongs_to(self.unit) else None
        if status:
            self.model.unit.set_ports(*(ops.Port(protocol, port) for protocol, port in status.ports))
            self.model.unit.set_workload_version(status.version)
        self._describe_to_cos(status)
        self.model.unit.status = unit_status(problems, status)
        return problems

    def _converge(self, changes: Mapping[str, str | None], problems: list[Problem]) -> None:
        machine, replicas = self.machine, Replicas(self.model)
        known = replicas.ledger()
        entries = ledger.adopt(ledger.change(known, changes), machine.entries(known))
        replicas.publish(entries)

        wanted, installed, keys = None, machine.installed(), None
        with noting(problems):
            wanted = Setup(configuration.render(str(self.model.config["config"])), self._secret_files("files"))
        with noting(problems):
            self._install_binary([setup for setup in (wanted, installed) if setup], entries)
        if not machine.program.binary.exists():
            return
        with noting(problems):
            if wanted and self.model.unit.is_leader():
                self._provide_keys(replicas, wanted)
        with noting(problems):
            keys = replicas.keys()
        if not keys and installed:
            keys = installed.keys
        if not keys:
            raise Pending("waiting for the leader's keys")

        # A bad option must hold up neither a revocation nor a new key, so they go with the old setup then.
        entries = replicas.ledger()
        for setup in (wanted, installed if installed and not _is_same(installed, wanted) else None):
            with noting(problems):
                if setup and not self.is_serving:
                    machine.serve(replace(setup, keys=keys), entries)
                    replicas.report_keys(keys)
                    self.is_serving = True

    def _secret_files(self, option: str) -> Files:
        uri = self.model.config.get(option)
        return configuration.files_of(read_secret(self.model, str(uri), f"`{option}`")) if uri else {}

    def _install_binary(self, setups: list[Setup], entries: ledger.Ledger) -> None:
        try:
            resource = self.model.resources.fetch("binary")
        except (ops.ModelError, NameError) as error:
            if not self.machine.program.binary.exists():
                raise Problem("there is no resource; run `juju attach-resource APP binary=FILE`") from None
            logger.warning("keeping the binary, because the resource cannot be fetched: %s", error)
        else:
            self.machine.install_binary(resource, setups, entries)

    def _provide_keys(self, replicas: Replicas, wanted: Setup) -> None:
        program, current, given = self.machine.program, replicas.keys(), self._secret_files("keys")
        if not given and current is None:
            # Not before there is something to serve, so that `keys` can still be set after `juju deploy`.
            self.machine.check(wanted, replicas.ledger())
            replicas.store_keys(program.on_keys({}, "init"))
        # Once for each content, so that the option does not undo a later rotation.
        if not given or replicas.shared.get("keys-option") == configuration.digest(given):
            return
        keys, access = configuration.only_keys(given), given.get(ACCESS)
        try:
            program.check_keys(keys)
        except Problem as problem:
            raise Problem(f"the `keys` secret: {str(problem).split('; ')[0]}; add the whole keys folder") from None
        if current and not configuration.keeps_signing_key(current, keys):
            raise Problem("the `keys` secret lacks the key that signs now; reset `keys`, or deploy anew with it")
        if not current and access is None and not wanted.config.startswith(configuration.ADDED_LINE):
            raise Problem("config names an access_file; add it to the `keys` secret as access-toml")
        if access is not None:
            program.check(replace(wanted, keys=keys), access)
            values = ledger.access_values(configuration.parse(access), configuration.controllers(wanted.config))
            replicas.publish(ledger.adopt(replicas.ledger(), values))
        replicas.store_keys(keys)
        replicas.shared["keys-option"] = configuration.digest(given)

    def _describe_to_cos(self, status: Status | None) -> None:
        model = self.model
        topology = {"juju_model": model.name, "juju_model_uuid": model.uuid, "juju_application": model.app.name}
        for relation in model.relations["cos-agent"]:
            # A gateway that is down keeps its scrape job, which is what raises the alert.
            if status or "config" not in relation.data[model.unit]:
                alerts, dashboard = (CHARM / "alerts.yml").read_text(), (CHARM / "cmr-gateway.json").read_bytes()
                target = status.scrape_target if status else None
                relation.data[model.unit].update(cos.databag(target, alerts, dashboard, topology))


def unit_status(problems: list[Problem], status: Status | None) -> ops.StatusBase:
    """What the operator must mend comes before what will come by itself."""
    blocking = [str(problem) for problem in problems if not isinstance(problem, Pending)]
    if blocking := blocking + (status.problems if status else []):
        return ops.BlockedStatus(" ".join(blocking[0].split()))
    if problems:
        return ops.WaitingStatus(str(problems[0]))
    return ops.ActiveStatus() if status else ops.BlockedStatus("the gateway does not answer")


def _is_same(installed: Setup, wanted: Setup | None) -> bool:
    return replace(installed, keys={}) == wanted
