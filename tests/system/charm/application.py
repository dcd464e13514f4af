"""Stands in for a controller: runs each hook through `ops.testing`, and carries its effects to the other units."""

import copy
import dataclasses
import json
import re
import uuid
from contextlib import nullcontext
from unittest import mock

import ops
import yaml
from charm import GatewayCharm
from folders import CHARM
from machine import Machine
from ops import testing
from supervisor import Supervisor

MODEL = testing.Model(name="edge", uuid="0ffe0ffe-0000-4000-8000-00000000000a", type="lxd")
SPECIFICATION = {
    part: yaml.safe_load((CHARM / f"{file}.yaml").read_text())
    for part, file in {"meta": "metadata", "config": "config", "actions": "actions"}.items()
}


class Unit:
    def __init__(self, number, folder):
        # There are two network namespaces, so unit 2 takes the place of unit 0.
        self.number, self.address = number, f"10.20.0.{10 + number % 2}"
        root = folder / f"unit{number}"
        (root / "etc").mkdir(parents=True)
        self.systemd = Supervisor(root, f"unit{number % 2}")
        self.machine = Machine(root, self.systemd.run)
        self.state = testing.State()
        self.bag, self.cos, self.tracked = {}, None, {}
        self.has_peers = False
        # A dead machine's unit stays in the peer relation, and runs no hook.
        self.is_dead = False

    @property
    def status(self):
        return self.state.unit_status

    @property
    def ports(self):
        return {(port.protocol, port.port) for port in self.state.opened_ports}

    def gateway(self):
        """Its status document."""
        return json.loads(self.machine.program.run("status", "--json").stdout)["gateways"][0]["status"]

    def audited(self, *patterns):
        """How many lines of its audit trail match all of these."""
        lines = self.systemd.log.read_text().splitlines()
        return sum(all(re.search(pattern, line) for pattern in ("audit", *patterns)) for line in lines)

    def file(self, name):
        return (self.machine.folder / name).read_text()


class Application:
    def __init__(self, folder, resource):
        self.folder, self.resource = folder, resource
        self.config, self.bag, self.units, self.leader = {}, {}, [], None
        # By id: the secret with its newest content, and the unit that owns it, if one does.
        self.secrets = {}
        self.dying = set()
        # The hooks that are due, each with its unit.
        self.queue = []
        # All that a reader of `juju debug-log` and `juju show-task` could see.
        self.visible = []

    def add_unit(self, number):
        unit = Unit(number, self.folder)
        self.units.append(unit)
        self.leader = self.leader or unit
        self.hook(unit, "install")
        unit.has_peers = True
        self.hook(unit, "relation_created")
        for name in ["leader_elected"] * (unit is self.leader) + ["config_changed", "start"]:
            self.hook(unit, name)
        self.settle()
        return unit

    def lose(self, unit):
        """Its machine is gone, with no hook run."""
        unit.systemd.stop()
        self.units.remove(unit)
        self.secrets = {id: entry for id, entry in self.secrets.items() if entry[1] is not unit}
        self.queue = [due for due in self.queue if due[0] is not unit]
        if self.leader is unit:
            self.leader = self.units[0]
            self.hook(self.leader, "leader_elected")

    def remove(self, *units):
        """All of them are dying before the first hears of it, as when the application is removed."""
        self.dying = set(units)
        for unit in units:
            for other in (other for other in self.units if other is not unit):
                self.hook(unit, "relation_departed", (other.number, unit.number))
            unit.has_peers = False
            for name in ("stop", "remove"):
                self.hook(unit, name)
            self.units.remove(unit)
            self.queue = [due for due in self.queue if due[0] is not unit]
            self.queue += [(other, "relation_departed", (unit.number, unit.number)) for other in self.units]
        self.settle()

    def configure(self, **options):
        self.config = {name: value for name, value in (self.config | options).items() if value is not None}
        self.everywhere("config_changed")

    def attach(self, resource):
        self.resource = resource
        self.everywhere("upgrade_charm")

    def everywhere(self, name):
        self.queue += [(unit, name, None) for unit in self.units]
        self.settle()

    def add_secret(self, content):
        """A user's secret, granted to the application."""
        id = f"secret:{uuid.uuid4().hex[:20]}"
        self.secrets[id] = (testing.Secret(content, id=id), None)
        return id

    def update_secret(self, id, content):
        self._store(testing.Secret(content, id=id), None, None)
        self.settle()

    def reveal(self, id):
        return self.secrets[id][0].latest_content

    def settle(self):
        for _ in range(50):
            if not self.queue:
                return
            if not (due := self.queue.pop(0))[0].is_dead:
                self.hook(*due)
        raise AssertionError("the units keep waking each other")

    def action(self, unit, name, **params):
        """Its results. The other units hear of it at the next `settle`."""
        return self.hook(unit, "action", (name, params)).action_results

    def hook(self, unit, name, subject=None):
        context = testing.Context(GatewayCharm, **SPECIFICATION, unit_id=unit.number, juju_version="3.6.28")
        others = {other.number: other.bag for other in self.units if other is not unit and other.has_peers}
        peers = testing.PeerRelation(
            "replicas", id=1, local_app_data=self.bag, local_unit_data=unit.bag, peers_data=others
        )
        secrets = {
            id: _tracking(secret, unit.tracked.get(id, secret.latest_content))
            for id, (secret, owner) in self.secrets.items()
            if owner in (None, unit)
        }
        state = dataclasses.replace(
            unit.state,
            model=MODEL,
            leader=unit is self.leader,
            config=self.config,
            planned_units=len(set(self.units) - self.dying),
            secrets=secrets.values(),
            relations=[peers] * unit.has_peers + [unit.cos] * bool(unit.cos),
            resources=[testing.Resource(name="binary", path=self.resource)] if self.resource else [],
        )
        missing = mock.patch.object(ops.Resources, "fetch", side_effect=ops.ModelError("resource not found"))
        with mock.patch("charm.Machine", lambda: unit.machine), nullcontext() if self.resource else missing:
            try:
                self._commit(unit, context.run(_event(context.on, name, subject, peers, unit.cos, secrets), state))
            except testing.ActionFailed as failed:
                # Juju commits what a failed action did, if its process ended well.
                self._commit(unit, failed.state)
                self.visible.append(failed.message)
                raise
            finally:
                self.visible += [str(context.action_results), *(line.message for line in context.juju_log)]
        return context

    def _commit(self, unit, state):
        unit.state = state
        self.visible.append(unit.status.message)
        unit.cos = unit.cos and state.get_relation(unit.cos.id)
        for secret in state.secrets:
            if secret.id not in self.secrets or secret.tracked_content == secret.latest_content:
                unit.tracked[secret.id] = secret.tracked_content
            self._store(secret, unit if secret.owner == "unit" else None, unit)
        if unit.has_peers:
            peers = state.get_relation(1)
            if (peers.local_app_data, peers.local_unit_data) != (self.bag, unit.bag):
                self.queue += [(other, "relation_changed", unit.number) for other in self.units if other is not unit]
            self.bag, unit.bag = dict(peers.local_app_data), dict(peers.local_unit_data)

    def _store(self, secret, owner, writer):
        old, _ = self.secrets.get(secret.id, (secret, None))
        self.secrets[secret.id] = (secret, owner)
        # `ops.testing` allows no secret-changed for the application's own secret, so peers go without.
        if old.latest_content != secret.latest_content and secret.owner is None:
            self.queue += [(unit, "secret_changed", secret.id) for unit in self.units if unit is not writer]


def _tracking(secret, content):
    """`dataclasses.replace` would forget the secret's revision."""
    secret = copy.copy(secret)
    object.__setattr__(secret, "tracked_content", content)
    return secret


def _event(on, name, subject, peers, cos, secrets):
    match name:
        case "action":
            return on.action(subject[0], params=subject[1])
        case "relation_created":
            return on.relation_created(peers)
        case "relation_changed":
            return on.relation_changed(peers, remote_unit=subject if subject in peers.peers_data else None)
        case "relation_departed":
            return on.relation_departed(peers, remote_unit=subject[0], departing_unit=subject[1])
        case "relation_joined":
            return on.relation_joined(cos, remote_unit=0)
        case "secret_changed":
            return on.secret_changed(secrets[subject])
        case "secret_remove":
            return on.secret_remove(secrets[subject[0]], revision=subject[1])
    return getattr(on, name)()
