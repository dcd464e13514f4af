"""The subordinate units that share a machine's one importer, and the configuration that serves them all."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w

import configuration
from configuration import GENERATED_LINE, Files, Setup
from folders import read_file, write_file
from problems import Problem

VERSION = 1
# As `init --import` writes it. With no allow_from, only this machine is served.
IMPORTER = {"listen": "127.0.0.1:17072", "dns_listen": "127.0.0.1:17053"}
# The others would serve other machines, with keys that no replica or backup has.
TABLES = ("imports", "importer", "dns", "limits")


@dataclass(frozen=True)
class Wish:
    """What one application imports: its `config` option, and the invitations by the import's name."""

    config: str = ""
    invitations: Files = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Tenant:
    charm_dir: str
    wish: Wish = Wish()


# By unit, in the order in which they came.
Tenants = Mapping[str, Tenant]


def wish_of(option: str, secret: Files) -> Wish:
    # A secret's key needs three characters, so `db` alone could not be one.
    invitations = {key.removesuffix("-invite"): text for key, text in secret.items()}
    if len(invitations) < len(secret):
        raise Problem("two keys of the `invitations` secret name one import; end each key with -invite")
    parsed = configuration.parse(option)
    if other := [key for key in parsed if key not in TABLES or not isinstance(parsed[key], dict)]:
        raise Problem(f"config sets {other[0]}; here it may have only the tables {', '.join(TABLES)}")
    for name, table in parsed.get("imports", {}).items():
        if name not in invitations:
            raise Problem(f"config has imports.{name}, but the `invitations` secret has no key {name}-invite")
        if not isinstance(table, dict) or "invitation" in table:
            raise Problem(f"config must have imports.{name} as a table without `invitation`, which the charm sets")
    return Wish(option, invitations)


def with_wish(tenants: Tenants, unit: str, wish: Wish) -> Tenants:
    """An application's units hear of a change one by one, so the first speaks for them all."""
    application = unit.partition("/")[0]
    return {name: replace(it, wish=wish) if name.startswith(f"{application}/") else it for name, it in tenants.items()}


def setup_of(tenants: Tenants) -> Setup | None:
    """None if nobody imports anything."""
    document: dict[str, Any] = {}
    files: dict[str, str] = {}
    for tenant in tenants.values():
        for name, text in tenant.wish.invitations.items():
            if files.setdefault(f"{name}.invite", text) != text:
                raise Problem(f"another application on this machine has an import {name}; rename the secret's key")
            _merge(document, {"imports": {name: {"invitation": f"files/{name}.invite"}}})
        _merge(document, configuration.parse(tenant.wish.config))
    document["importer"] = IMPORTER | document.get("importer", {})
    return Setup(GENERATED_LINE + tomli_w.dumps(document), files) if files else None


def load(file: Path) -> Tenants:
    """Without those whose charm has gone, as it does when a unit is removed by force, and runs no hook."""
    try:
        document = json.loads(read_file(file))
        if document["version"] > VERSION:
            raise Problem("a newer charm shares this machine's importer; refresh this one too")
        tenants = {unit: Tenant(it["charm_dir"], Wish(**it["wish"])) for unit, it in document["units"].items()}
    except (ValueError, KeyError, TypeError):
        # Each unit enters itself again at its next hook.
        return {}
    return {unit: tenant for unit, tenant in tenants.items() if Path(tenant.charm_dir).exists()}


def save(file: Path, tenants: Tenants) -> None:
    units = {unit: asdict(tenant) for unit, tenant in tenants.items()}
    write_file(file, json.dumps({"version": VERSION, "units": units}).encode())


def _merge(into: dict[str, Any], table: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in table.items():
        if isinstance(value, dict) and isinstance(into.setdefault(key, {}), dict):
            _merge(into[key], value, f"{prefix}{key}.")
        elif into.setdefault(key, value) != value:
            raise Problem(f"another application on this machine sets {prefix}{key} otherwise; make them agree")
