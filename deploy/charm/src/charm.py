"""The charm's hooks and actions."""

import ops

from actions import Actions
from deployment import Deployment
from machine import Machine
from problems import Problem


class GatewayCharm(ops.CharmBase):
    def __init__(self, framework: ops.Framework) -> None:
        super().__init__(framework)
        self.deployment = Deployment(self.model, Machine())
        on = self.on
        for event in (
            on.install,
            on.start,
            on.config_changed,
            on.upgrade_charm,
            on.leader_elected,
            on.update_status,
            on.secret_changed,
            on["replicas"].relation_created,
            on["replicas"].relation_changed,
            on["cos-agent"].relation_joined,
        ):
            framework.observe(event, self._reconcile)
        framework.observe(on["replicas"].relation_departed, self._on_departed)
        framework.observe(on.secret_remove, self._remove_revision)
        framework.observe(on.stop, self._stop)
        framework.observe(on.remove, self._remove)
        for name in self.meta.actions:
            framework.observe(on[name].action, self._run_action)

    def _reconcile(self, _: ops.EventBase) -> None:
        self.deployment.reconcile()

    def _on_departed(self, event: ops.RelationDepartedEvent) -> None:
        # A unit that leaves sees all the others depart, and would take its keys for the last copy.
        if event.departing_unit != self.unit:
            self.deployment.reconcile()

    def _remove_revision(self, event: ops.SecretRemoveEvent) -> None:
        # The newest holds the keys, even if no unit tracks it yet.
        if event.revision < event.secret.get_info().revision:
            event.secret.remove_revision(event.revision)

    def _stop(self, _: ops.StopEvent) -> None:
        if self.deployment.machine.belongs_to(self.deployment.unit):
            self.deployment.machine.service.stop()

    def _remove(self, _: ops.RemoveEvent) -> None:
        machine = self.deployment.machine
        if machine.belongs_to(self.deployment.unit):
            machine.remove(keep_keys=not (machine.are_keys_copied() and self._has_survivors()))

    def _has_survivors(self) -> bool:
        """If not, the application may be going, and its secret with it."""
        try:
            return self.app.planned_units() > 0
        except ops.ModelError:
            return False

    def _run_action(self, event: ops.ActionEvent) -> None:
        name = event.handle.kind.removesuffix("_action")
        try:
            operator = f"{name.replace('_', '-')} action {event.id} on {self.unit.name}"
            results = Actions(self.deployment, operator).run(name, event.params)
        except Problem as problem:
            event.fail(str(problem))
        else:
            if results:
                event.set_results(results)


if __name__ == "__main__":
    ops.main(GatewayCharm)
