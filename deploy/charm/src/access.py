"""Between the ledger's values and the gateway's access file.

The units share the gateway's own records of `access_changes`, and follow its rule: a revocation is known by its subject
and its time, and stands until the record of an undo names that time.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tomli_w

import configuration

Values = Mapping[str, str]
Document = Mapping[str, Any]
MEMORY_VERSION = 1
# No control character, and none that reorders text.
LABEL = r"[^\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]{1,100}"


class Subject(NamedTuple):
    # An id, or a user if there is a controller's UUID.
    name: str
    controller: str = ""


class Change(NamedTuple):
    action: str
    subject: Subject
    by: str
    at: str
    lifts: tuple[str, ...] = ()

    def table(self) -> dict[str, Any]:
        name, controller = self.subject
        subject = {"user": name, "controller": controller} if controller else {"id": name}
        lifts = {"lifts": list(self.lifts)} if self.lifts else {}
        return {"action": self.action, **subject, "by": self.by, "at": self.at, **lifts}


def changes_in(values: Values) -> list[Change]:
    changes = (_change(json.loads(value)) for key, value in values.items() if key.startswith("change/"))
    return sorted(filter(None, changes), key=lambda change: (change.at, change))


def values_of(changes: Iterable[Change]) -> dict[str, str]:
    return {f"change/{configuration.digest([it.action, it.subject, it.at])}": json.dumps(it.table()) for it in changes}


def revoked(changes: list[Change]) -> set[Subject]:
    lifted = _lifted(changes)
    return {it.subject for it in changes if it.action == "revoked" and (it.subject, it.at) not in lifted}


def listed(document: Document, controllers: Mapping[str, str]) -> set[Subject]:
    """What the `revoked_ids` and `revoked_users` of a configuration or an access file revoke."""
    subjects = {_subject({"id": id}) for id in _items(document.get("revoked_ids"))}
    for uuid, table in _tables(document, controllers):
        entries = (entry for entry in _items(table.get("revoked_users")) if isinstance(entry, str))
        users = (user for entry in entries for user in _users(entry))
        subjects |= {_subject({"user": user, "controller": uuid}) for user in users}
    return set(filter(None, subjects))


def listed_in_config(config: str) -> set[Subject]:
    return listed(configuration.document(config), configuration.controllers(config))


def render(values: Values, config: str, previous: str = "") -> str:
    """The access file for `config`, which is also safe to read beside the `previous` one that it replaces."""
    controllers, earlier = configuration.controllers(config), configuration.controllers(previous)
    changes = changes_in(values)
    # The gateway takes an entry beside the record of its undo for a new revocation, so the undo waits for it to go.
    held = (listed_in_config(config) | listed_in_config(previous)) - revoked(changes)
    changes = [it for it in changes if it.action != "lifted" or it.subject not in held]
    subjects, tables = sorted(revoked(changes)), {}
    for name, uuid in controllers.items():
        # While a name may mean either of two controllers, the records alone keep its users out.
        users = [it.name for it in subjects if it.controller == uuid == earlier.get(name, uuid)]
        users = [f"{user}@local" if len(_users(user)) > 1 and "@" not in user else user for user in users]
        admitted = [json.loads(value) for key, value in sorted(values.items()) if key.startswith(f"admitted/{uuid}/")]
        if users or admitted:
            tables[name] = {"revoked_users": users, "admitted": admitted}
    document = {
        "revoked_ids": [it.name for it in subjects if not it.controller],
        "access_changes": [it.table() for it in changes],
        "controllers": tables,
    }
    return tomli_w.dumps({"version": 1} | {key: value for key, value in document.items() if value})


def from_file(values: Values, document: Document, controllers: Mapping[str, str], by: str, now: str) -> Values:
    """The file's records, and a new one for each revocation that it lists without. The file may be a stale one."""
    own, known = records(document), changes_in(values)
    undos = {(it.subject, it.at) for it in own if it.action == "lifted"}
    lifted_since = {it.subject for it in known if it.action == "lifted" and (it.subject, it.at) not in undos}
    new = listed(document, controllers) - revoked(known + own) - lifted_since
    return values_of(own + [Change("revoked", subject, by, now) for subject in new])


def from_option(values: Values, option: str, by: str, now: str) -> Values:
    """The `config` option is never stale, so all that it lists is revoked, whatever else is wrong with it."""
    own = records(configuration.document(option))
    new = listed_in_config(option) - revoked(changes_in(values) + own)
    return values_of(own + [Change("revoked", subject, by, now) for subject in new])


def from_memory(values: Values, text: str, by: str, now: str) -> Values:
    """Records for what a gateway remembers and the ledger lacks. No undo on another unit could name it otherwise."""
    try:
        memory = json.loads(text)
        pairs = memory["revoked"] if memory["version"] == MEMORY_VERSION else []
        remembered = [(subject, at) for table, times in pairs if (subject := _subject(table)) for at in times]
    except (ValueError, KeyError, TypeError, AttributeError):
        # There is none yet, or the gateway's status reports it.
        return {}
    known = changes_in(values)
    lifted, recorded = _lifted(known), {it.subject for it in known if it.action != "admitted"}
    new = [(subject, at) for subject, at in remembered if _is_label(at) and (subject, at) not in lifted]
    # An entry that had no record has no time, and any undo lifts it.
    new += [(subject, now) for subject, at in remembered if at == "" and subject not in recorded]
    return values_of(Change("revoked", subject, by, at) for subject, at in new)


def admissions(document: Document, controllers: Mapping[str, str]) -> Values:
    values = {}
    for uuid, table in _tables(document, controllers):
        for entry in (entry for entry in _items(table.get("admitted")) if isinstance(entry, dict)):
            claims = {
                "fingerprint": _matching(r"[0-9a-f]{32}", str(entry.get("fingerprint")).lower()),
                "model": configuration.uuid_of(entry.get("model")),
                "offer": configuration.uuid_of(entry.get("offer")),
                "user": _user(entry.get("user")),
            }
            if all(claims.values()):
                label = {"label": entry["label"]} if _is_label(entry.get("label")) else {}
                values[f"admitted/{uuid}/{claims['fingerprint']}"] = json.dumps(claims | label, sort_keys=True)
    return values


def from_version_1(key: str, revision: int, is_revoked: bool) -> Values:
    """Version 1 had `id/ID` and `user/UUID/NAME`, with no time. The revision stands in, so that all units agree."""
    kind, _, rest = key.partition("/")
    uuid, _, entry = rest.partition("/")
    tables = [{"id": rest}] if kind == "id" else [{"user": user, "controller": uuid} for user in _users(entry)]
    changes = []
    for index, subject in enumerate(filter(None, map(_subject, tables))):
        # The index keeps an undo of `user-bob` from lifting the entry `bob`.
        *earlier, at = (f"1970-01-01T00:00:0{index}.{number:06}Z" for number in range(1, revision + 1))
        action, lifts = ("revoked", ()) if is_revoked else ("lifted", tuple(earlier))
        changes.append(Change(action, subject, "unknown (an earlier charm)", at, lifts))
    return values_of(changes)


def _lifted(changes: list[Change]) -> set[tuple[Subject, str]]:
    return {(it.subject, at) for it in changes if it.action == "lifted" for at in it.lifts}


def records(document: Document) -> list[Change]:
    tables = (table for table in _items(document.get("access_changes")) if isinstance(table, dict))
    return list(filter(None, map(_change, tables)))


def _change(table: Document) -> Change | None:
    """None if the gateway would refuse it. The ledger drops nothing, so a mistake must never get in."""
    subject, texts = _subject(table), [table.get("by"), table.get("at"), *_items(table.get("lifts"))]
    if subject and table.get("action") in ("revoked", "lifted", "admitted") and all(map(_is_label, texts)):
        by, at, *lifts = (str(text).strip() for text in texts)
        return Change(table["action"], subject, by, at, tuple(lifts))
    return None


def _subject(table: Document) -> Subject | None:
    if "id" in table:
        id = _matching(r"[A-Za-z0-9_-]{1,128}", table["id"])
        return Subject(_matching(r"[0-9a-f-]+", id.lower()) or id) if id else None
    user, controller = _user(table.get("user")), configuration.uuid_of(table.get("controller"))
    return Subject(user, controller) if user and controller else None


def _users(entry: str) -> list[str]:
    """`user-bob` is Juju's tag for bob, and a valid name too."""
    entry = entry.strip().lower()
    is_tag = entry.startswith("user-") and not entry.endswith("@local")
    return [entry, entry.removeprefix("user-")] if is_tag else [entry]


def _user(value: object) -> str:
    return _matching(r"[A-Za-z0-9.+_@-]{1,255}", value).lower().removesuffix("@local")


def _matching(pattern: str, value: object) -> str:
    return value.strip() if isinstance(value, str) and re.fullmatch(pattern, value.strip()) else ""


def _is_label(value: object) -> bool:
    return bool(_matching(LABEL, value))


def _tables(document: Document, controllers: Mapping[str, str]) -> Iterator[tuple[str, Document]]:
    tables = configuration.controller_tables(document)
    return ((controllers[name], table) for name, table in tables.items() if name in controllers)


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
