"""The subordinate charm, which gives its machine imports. It issues nothing, and opens no port."""

import logging
from dataclasses import replace
from functools import partial

import ops

import tenants
from folders import CHARM
from juju_secrets import read_secret
from machine import Machine
from problems import Problem, noting
from program import failure
from rollout import Rollout
from status import unit_status
from tenants import Tenant, Tenants, Wish

# All of this charm's units on a machine own its gateway together.
OWNER = "cmr-gateway-import"

logger = logging.getLogger(__name__)


class ImportCharm(ops.CharmBase):
    def __init__(self, framework: ops.Framework) -> None:
        super().__init__(framework)
        self.machine = Machine()
        self.tenants_file = self.machine.folder / ".juju-imports"
        on = self.on
        for event in (
            on.install,
            on.start,
            on.config_changed,
            on.upgrade_charm,
            on.leader_elected,
            on.update_status,
            on.secret_changed,
            on["replicas"].relation_changed,
        ):
            framework.observe(event, self._reconcile)
        framework.observe(on["replicas"].relation_departed, self._on_departed)
        framework.observe(on.remove, self._remove)
        framework.observe(on["doctor"].action, self._doctor)

    def _reconcile(self, _: ops.EventBase) -> None:
        rollout = Rollout(self.model, self.machine)
        problems = rollout.run(partial(self._converge, rollout))
        status = self.machine.program.status() if self.machine.belongs_to(OWNER) else None
        if status:
            self.unit.set_workload_version(status.version)
        self.unit.status = unit_status(problems, status)

    def _on_departed(self, event: ops.RelationDepartedEvent) -> None:
        if event.departing_unit != self.unit:
            self._reconcile(event)

    def _converge(self, rollout: Rollout, problems: list[Problem]) -> None:
        machine, unit = self.machine, self.unit.name
        if rival := machine.rival_of(OWNER):
            raise Problem(f"this machine has {rival}, and can run only one; add the imports to its configuration")
        machine.claim(OWNER)
        current = dict(tenants.load(self.tenants_file))
        current.setdefault(unit, Tenant(str(CHARM)))
        tenants.save(self.tenants_file, current)

        # A mistake of this unit's leaves what worked before, also for the other units.
        choices: list[Tenants] = [current]
        with noting(problems):
            wanted = tenants.with_wish(current, unit, self._wish(problems))
            tenants.setup_of(wanted)
            choices = [wanted] if wanted == current else [wanted, current]
        # With two applications' resources, each hook would otherwise replace the other's binary.
        if unit == next(iter(current)) or not machine.service.binary.exists():
            with noting(problems):
                rollout.upgrade([setup for choice in choices if (setup := tenants.setup_of(choice))], {})
        if not machine.service.binary.exists():
            return
        for choice in [current] if rollout.is_waiting else choices:
            with noting(problems):
                self._serve(choice)
                tenants.save(self.tenants_file, choice)
                return

    def _wish(self, problems: list[Problem]) -> Wish:
        if not (uri := self.config.get("invitations")):
            problems.append(Problem("`invitations` is not set; set it to a secret with a key NAME-invite per import"))
            return Wish()
        return tenants.wish_of(str(self.config["config"]), read_secret(self.model, str(uri), "`invitations`"))

    def _serve(self, units: Tenants) -> None:
        if setup := tenants.setup_of(units):
            # The gateway does not run without keys. Nobody trusts an importer's, so each machine makes its own.
            keys = self.machine.program.keys() or self.machine.program.on_keys({}, "init")
            self.machine.serve(replace(setup, keys=keys), {})
        else:
            self.machine.stop_serving()

    def _remove(self, _: ops.RemoveEvent) -> None:
        if not self.machine.belongs_to(OWNER):
            return
        try:
            others = {unit: it for unit, it in tenants.load(self.tenants_file).items() if unit != self.unit.name}
            if others:
                tenants.save(self.tenants_file, others)
                self._serve(others)
                return
        except Problem as problem:
            logger.warning("left to the units that stay on this machine: %s", problem)
            return
        self.machine.remove(keep_keys=False)

    def _doctor(self, event: ops.ActionEvent) -> None:
        if not self.machine.belongs_to(OWNER) or not self.machine.installed():
            event.fail("this unit imports nothing; see `juju status`")
            return
        target = [f"--target={event.params['target']}"] if event.params.get("target") else []
        result = self.machine.program.run("doctor", *target)
        print(result.stdout, end="")
        if result.returncode != 0:
            event.fail("doctor found a problem" if result.stdout else str(failure(result)))


if __name__ == "__main__":
    ops.main(ImportCharm)
