"""Brings the unit into line with its options, secrets and peers. Every hook does the same, so their order is free."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import ops

import access
import configuration
import cos
import ledger
from configuration import ACCESS, Files, Setup
from machine import TOO_OLD, Machine
from problems import Pending, Problem, noting
from program import Record
from replicas import Replicas, read_secret
from status import Status

# The pack script puts the project's service, alert rules and dashboard here.
CHARM = Path(__file__).parent.parent

logger = logging.getLogger(__name__)


class Deployment:
    def __init__(self, model: ops.Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        self.unit = f"{model.uuid} {model.unit.name}"
        # Whether the last `reconcile` gave the gateway the whole ledger, and left it serving with the newest keys.
        self.has_ledger = self.is_serving = False

    def reconcile(self, changes: Mapping[str, str] | None = None) -> list[Problem]:
        """Makes an action's changes to the ledger, if any, and returns what stands in the unit's way."""
        problems: list[Problem] = []
        self.has_ledger = self.is_serving = False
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

    def _converge(self, changes: Mapping[str, str], problems: list[Problem]) -> None:
        machine, replicas, option = self.machine, Replicas(self.model), str(self.model.config["config"])
        unit, now = self.model.unit.name, _now()
        entries = machine.adopt(ledger.change(replicas.ledger(), changes), f"unknown (found on {unit})", now)
        in_option = access.from_option(ledger.under(entries), option, f"config option on {unit}", now)
        entries = ledger.adopt(entries, in_option)
        replicas.publish(entries)

        wanted, installed, keys = None, machine.installed(), None
        with noting(problems):
            wanted = Setup(configuration.render(option), self._secret_files("files"))
        with noting(problems):
            self._install_binary([setup for setup in (wanted, installed) if setup], entries)
        if not machine.program.binary.exists():
            return
        if not machine.program.can_undo():
            raise Problem(f"no change reaches the gateway, because {TOO_OLD}")
        if installed:
            machine.write_access(entries)
            self.has_ledger = True
        with noting(problems):
            if wanted and self.model.unit.is_leader():
                self._provide_keys(replicas, wanted)
        with noting(problems):
            keys = replicas.keys()
        if not keys and installed:
            keys = installed.keys
        if not keys:
            raise Pending("waiting for the leader's keys")

        entries = replicas.ledger()
        with noting(problems):
            if wanted:
                self._serve(replicas, replace(wanted, keys=keys), entries)
        # New keys need a reload, and a restart needs a configuration that works, so the old one is put back.
        if installed and not self.is_serving and replace(installed, keys={}) != wanted:
            self._serve(replicas, replace(installed, keys=keys), entries)

    def _serve(self, replicas: Replicas, setup: Setup, entries: ledger.Ledger) -> None:
        self.machine.serve(setup, entries)
        self.has_ledger = self.is_serving = True
        can_retire = sum(name.startswith("signing-") for name in setup.keys) > 1
        replicas.report_keys(setup.keys, self._seen(entries) if can_retire else None)

    def _seen(self, entries: ledger.Ledger) -> list[Record]:
        """What the leader needs to retire a key: grants that users fetched here, and the digests of old ones."""
        program, issued = self.machine.program, ledger.under(entries, "issued/")
        if (status := program.status()) is None:
            raise Problem("the gateway does not answer")

        def is_news(record: Record) -> bool:
            shared = issued.get(f"{record['id']}.json")
            return record["key"] != status.active_key_id and (shared is None or (record["key"] or "") not in shared)

        records = sorted(filter(is_news, program.credentials()), key=lambda record: record["id"])
        # A time of use would wake the other units at every hook.
        return [{key: it[key] for key in it.keys() - {"last_used", "revoked"} if it[key]} for it in records]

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
        keys, file = configuration.only_keys(given), given.get(ACCESS)
        try:
            program.check_keys(keys)
        except Problem as problem:
            raise Problem(f"the `keys` secret: {str(problem).split('; ')[0]}; add the whole keys folder") from None
        if current and not configuration.keeps_signing_key(current, keys):
            raise Problem("the `keys` secret lacks the key that signs now; reset `keys`, or deploy anew with it")
        if current and not configuration.keeps_retirements(current, keys):
            raise Problem("the `keys` secret is from before a key was retired; reset `keys`")
        if not current and file is None and not wanted.config.startswith(configuration.ADDED_LINE):
            raise Problem("config names an access_file; add it to the `keys` secret as access-toml")
        if file is not None:
            program.check(replace(wanted, keys=keys), file)
            document, controllers = configuration.parse(file), configuration.controllers(wanted.config)
            if unknown := sorted(configuration.controller_tables(document).keys() - controllers.keys()):
                raise Problem(
                    f"the access file names the controller {unknown[0]}, which is not in config; add or rename it"
                )
            entries, by = replicas.ledger(), f"keys option on {self.model.unit.name}"
            records = access.from_file(ledger.under(entries), document, controllers, by, _now())
            replicas.publish(ledger.adopt(entries, {**records, **access.admissions(document, controllers)}))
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


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
