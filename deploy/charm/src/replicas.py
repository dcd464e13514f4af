"""What the units share: the keys in the application's secret, and the ledger in the peer relation."""

import base64

import ops

import configuration
import ledger
from configuration import Files
from juju_secrets import newest_content
from ledger import Ledger
from problems import Pending, Problem
from program import Record

# Juju's limit on a secret's values together, in base64.
MAX_SECRET_BYTES = 1_000_000


def check_size(keys: Files) -> None:
    if (size := sum(len(base64.b64encode(text.encode())) for text in keys.values())) > MAX_SECRET_BYTES:
        raise Problem(
            f"nothing was changed: the keys would take {size:,} bytes, and a Juju secret holds {MAX_SECRET_BYTES:,}; "
            "each grant that outlives its key takes 59, so revoke those that are no longer used"
        )


class Replicas:
    def __init__(self, model: ops.Model) -> None:
        if (relation := model.get_relation("replicas")) is None:
            raise Pending("waiting for the peer relation")
        self.model = model
        self.shared = relation.data[model.app]
        self.own = relation.data[model.unit]
        self.units = {unit.name: relation.data[unit] for unit in (*relation.units, model.unit)}

    def ledger(self) -> Ledger:
        return ledger.merge(*(ledger.decode(bag.get("ledger", "")) for bag in (self.shared, *self.units.values())))

    def publish(self, entries: Ledger) -> None:
        """Only the leader may write the application's databag. Until it has, every unit that knows more says so."""
        news = ledger.beyond(entries, ledger.decode(self.shared.get("ledger", "")))
        if news and self.model.unit.is_leader():
            self.shared["ledger"], news = ledger.encode(entries), {}
        if ledger.decode(self.own.get("ledger", "")) != news:
            self.own["ledger"] = ledger.encode(news)

    def keys(self) -> Files | None:
        """None only if the application has never had any."""
        if "keys-secret" not in self.shared:
            return None
        try:
            return configuration.files_of(newest_content(self.model, self.shared["keys-secret"]))
        except ops.ModelError:
            raise Pending("cannot read the application's keys from Juju's secret backend") from None

    def store_keys(self, keys: Files) -> None:
        check_size(keys)
        content = configuration.secret_of(keys)
        if "keys-secret" not in self.shared:
            secret = self.model.app.add_secret(content, label="keys", description="The gateway's keys. Back them up.")
            self.shared["keys-secret"] = str(secret.id)
        elif keys != self.keys():
            self.model.get_secret(id=self.shared["keys-secret"]).set_content(content)
        # This wakes the other units, whether or not they track the secret yet.
        self.shared["keys"] = configuration.digest(keys)

    def report_keys(self, keys: Files, seen: list[Record] | None) -> None:
        """`seen` is what only this unit knows of the credentials of older keys. It is None if there is one key."""
        self.own["keys"] = configuration.digest(keys)
        self.own["seen"] = "" if seen is None else ledger.pack({"records": seen})

    def units_with_other_keys(self) -> list[str]:
        return sorted(name for name, bag in self.units.items() if bag.get("keys") != self.shared.get("keys"))

    def others_have(self, keys: Files) -> bool:
        return any(self.units[name].get("keys") == configuration.digest(keys) for name in self.other_units())

    def other_units(self) -> list[str]:
        return sorted(self.units.keys() - {self.model.unit.name})

    def seen_by_others(self) -> list[Record]:
        if silent := [name for name in self.other_units() if "seen" not in self.units[name]]:
            raise Problem(f"{', '.join(silent)} may know more grants, and gave no list; see `juju status`")
        return [record for name in self.other_units() for record in ledger.unpack(self.units[name]["seen"])["records"]]
