"""Brings the unit into line with its options, secrets and peers. Every hook does the same, so their order is free."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial

import ops

import access
import configuration
import cos
import ledger
from configuration import ACCESS, Files, Setup
from folders import CHARM
from juju_secrets import read_secret
from machine import TOO_OLD, Machine
from problems import Pending, Problem, noting
from program import Record
from replicas import Replicas
from rollout import Rollout
from status import Status, unit_status


class Deployment:
    def __init__(self, model: ops.Model, machine: Machine) -> None:
        self.model, self.machine = model, machine
        self.unit = f"{model.uuid} {model.unit.name}"
        # Whether the last `reconcile` gave the gateway the whole ledger, and left it serving with the newest keys.
        self.has_ledger = self.is_serving = False

    def reconcile(self, changes: Mapping[str, str] | None = None) -> list[Problem]:
        """Makes an action's changes to the ledger, if any, and returns what stands in the unit's way."""
        rollout = Rollout(self.model, self.machine)
        problems = rollout.run(partial(self._converge, changes or {}, rollout))
        status = self.machine.program.status() if self.machine.belongs_to(self.unit) else None
        if status:
            self.model.unit.set_ports(*(ops.Port(protocol, port) for protocol, port in status.ports))
            self.model.unit.set_workload_version(status.version)
        self._describe_to_cos(status)
        self.model.unit.status = unit_status(problems, status)
        return problems

    def _converge(self, changes: Mapping[str, str], rollout: Rollout, problems: list[Problem]) -> None:
        self.has_ledger = self.is_serving = False
        if rival := self.machine.rival_of(self.unit):
            raise Problem(f"this machine has another gateway's files: {rival}; remove it, and /etc/cmr-gateway")
        self.machine.claim(self.unit)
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
            rollout.upgrade([setup for setup in (wanted, installed) if setup], entries)
        if not machine.program.binary.exists():
            return
        if rollout.is_waiting:
            # It may be meant for the new binary.
            wanted = None
        if not machine.program.fits_charm():
            if rollout.is_waiting:
                return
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
        self.machine.note_keys_copied(replicas.others_have(setup.keys))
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
        peers = model.get_relation("replicas")
        units = sorted(unit.name for unit in (model.unit, *(peers.units if peers else ())))
        for relation in model.relations["cos-agent"]:
            bag = relation.data[model.unit]
            # A gateway that is down keeps its scrape job, which is what raises the alert.
            target = status.scrape_target if status else cos.target_in(bag)
            alerts, dashboard = (CHARM / "alerts.yml").read_text(), (CHARM / "cmr-gateway.json").read_bytes()
            jobs = [cos.scrape_job(target, topology, model.unit.name)] if target else []
            bag.update(cos.databag(jobs, cos.alert_rules(alerts, topology, units), dashboard))


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
