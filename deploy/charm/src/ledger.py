"""Revocations, admissions and records, in a form that any unit can add to.

A key is never removed, and its higher revision wins. So units agree whatever the order in which they hear of changes.

    id/ID               a revoked credential
    user/UUID/NAME      a revoked user of the controller with that UUID, which outlasts the controller's name
    admitted/UUID/ID    an entry of `admitted`, as JSON
    issued/FILE         a file of `issued_dir`
    secret/DIGEST       where the credential with those terms is, as JSON
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import tomli_w
from problems import Problem

VERSION = 1


class Entry(NamedTuple):
    revision: int
    # None once a revocation is lifted.
    value: str | None


Ledger = Mapping[str, Entry]


def merge(*ledgers: Ledger) -> Ledger:
    def rank(entry: Entry) -> tuple[int, bool, str]:
        return entry.revision, entry.value is not None, entry.value or ""

    merged: dict[str, Entry] = {}
    for ledger in ledgers:
        for key, entry in ledger.items():
            merged[key] = max(entry, merged.get(key, entry), key=rank)
    return merged


def beyond(ledger: Ledger, known: Ledger) -> Ledger:
    return {key: entry for key, entry in ledger.items() if known.get(key) != entry}


def change(ledger: Ledger, values: Mapping[str, str | None]) -> Ledger:
    changed = dict(ledger)
    for key, value in values.items():
        old = ledger.get(key, Entry(0, None))
        if old.value != value:
            changed[key] = Entry(old.revision + 1, value)
    return changed


def adopt(ledger: Ledger, values: Mapping[str, str]) -> Ledger:
    """Takes only new keys, because a file may still hold a revocation that has been lifted elsewhere."""
    return change(ledger, {key: value for key, value in values.items() if key not in ledger})


def under(ledger: Ledger, prefix: str) -> dict[str, str]:
    live = ((key, entry.value) for key, entry in sorted(ledger.items()) if key.startswith(prefix))
    return {key.removeprefix(prefix): value for key, value in live if value is not None}


def encode(ledger: Ledger) -> str:
    text = json.dumps({"version": VERSION, "entries": ledger}, sort_keys=True)
    return base64.b64encode(zlib.compress(text.encode())).decode() if ledger else ""


def decode(text: str) -> Ledger:
    if not text:
        return {}
    try:
        document = json.loads(zlib.decompress(base64.b64decode(text)))
        if document["version"] != VERSION:
            raise Problem("the revocations in the peer relation are from a newer charm; refresh to it")
        return {key: Entry(*entry) for key, entry in document["entries"].items()}
    except (ValueError, KeyError, TypeError, zlib.error):
        raise Problem("`ledger` in the peer relation is damaged; unset it, and the units restore it") from None


def access_file(ledger: Ledger, controllers: Mapping[str, str]) -> str:
    tables = {}
    for name, uuid in controllers.items():
        users = list(under(ledger, f"user/{uuid}/"))
        admitted = [json.loads(entry) for entry in under(ledger, f"admitted/{uuid}/").values()]
        if users or admitted:
            tables[name] = {"revoked_users": users, "admitted": admitted}
    document = {"version": 1, "revoked_ids": list(under(ledger, "id/"))}
    return tomli_w.dumps(document | ({"controllers": tables} if tables else {}))


def access_values(access: Mapping[str, Any], controllers: Mapping[str, str]) -> dict[str, str]:
    """The reverse of `access_file`, for a file that `check` accepts."""
    values = {f"id/{id.strip().lower()}": "" for id in _listed(access.get("revoked_ids"))}
    for name, table in access.get("controllers", {}).items():
        if name not in controllers:
            raise Problem(f"the access file names the controller {name}, which is not in config; add or rename it")
        for user in _listed(table.get("revoked_users")):
            values[user_key(controllers[name], user)] = ""
        for entry in _listed(table.get("admitted")):
            fingerprint = entry["fingerprint"].strip().lower()
            values[f"admitted/{controllers[name]}/{fingerprint}"] = json.dumps(entry, sort_keys=True)
    return values


def user_key(controller_uuid: str, user: str) -> str:
    return f"user/{controller_uuid}/{user.strip().lower().removesuffix('@local')}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
