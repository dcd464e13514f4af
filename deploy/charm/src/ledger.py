"""Revocations, admissions and records, in a form that any unit can add to.

A key is never removed, and its higher revision wins. So units agree whatever the order in which they hear of changes.

    change/DIGEST       a record of `access_changes`, as JSON: a revocation, an undo or an admission
    admitted/UUID/ID    an entry of `admitted` of the controller with that UUID, as JSON
    issued/FILE         a file of `issued_dir`
    secret/DIGEST       where the credential with those terms is, as JSON
"""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import access
from problems import Problem

VERSION = 2


class Entry(NamedTuple):
    revision: int
    value: str


Ledger = Mapping[str, Entry]


def merge(*ledgers: Ledger) -> Ledger:
    merged: dict[str, Entry] = {}
    for ledger in ledgers:
        for key, entry in ledger.items():
            merged[key] = max(entry, merged.get(key, entry))
    return merged


def beyond(ledger: Ledger, known: Ledger) -> Ledger:
    return {key: entry for key, entry in ledger.items() if known.get(key) != entry}


def change(ledger: Ledger, values: Mapping[str, str]) -> Ledger:
    changed = dict(ledger)
    for key, value in values.items():
        old = ledger.get(key, Entry(0, ""))
        if old.value != value:
            changed[key] = Entry(old.revision + 1, value)
    return changed


def adopt(ledger: Ledger, values: Mapping[str, str]) -> Ledger:
    """Takes only new keys, because a unit's file may be older than the ledger."""
    return change(ledger, {key: value for key, value in values.items() if key not in ledger})


def under(ledger: Ledger, prefix: str = "") -> dict[str, str]:
    return {key.removeprefix(prefix): entry.value for key, entry in ledger.items() if key.startswith(prefix)}


def pack(document: Mapping[str, Any]) -> str:
    """For a databag, which Juju sends whole at every change."""
    text = json.dumps({"version": VERSION, **document}, sort_keys=True)
    return base64.b64encode(zlib.compress(text.encode())).decode()


def unpack(text: str) -> Any:
    document = json.loads(zlib.decompress(base64.b64decode(text)))
    if document["version"] > VERSION:
        raise Problem("the revocations in the peer relation are from a newer charm; refresh to it")
    return document


def encode(ledger: Ledger) -> str:
    return pack({"entries": ledger}) if ledger else ""


def decode(text: str) -> Ledger:
    if not text:
        return {}
    try:
        document = unpack(text)
        entries = document["entries"]
        return _from_version_1(entries) if document["version"] == 1 else {k: Entry(*it) for k, it in entries.items()}
    except (ValueError, KeyError, TypeError, zlib.error):
        raise Problem("`ledger` in the peer relation is damaged; unset it, and the units restore it") from None


def _from_version_1(entries: Mapping[str, Any]) -> Ledger:
    ledger = {}
    for key, (revision, value) in entries.items():
        if key.startswith(("id/", "user/")):
            records = access.from_version_1(key, revision, value is not None)
            ledger.update({name: Entry(1, record) for name, record in records.items()})
        elif value is not None:
            ledger[key] = Entry(revision, value)
    return ledger
