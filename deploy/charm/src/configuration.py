"""From the charm's options to the gateway's files."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import tomli

from problems import Problem

CONFIG = "cmr-gateway.toml"
ACCESS = "access.toml"
# Where the charm keeps these. `init` writes the same, so its file can be given as it is.
MANAGED = {"keys_dir": "keys", "state_dir": "state", "issued_dir": "issued", "access_file": ACCESS}
ADDED_LINE = f'access_file = "{ACCESS}" # added by the charm\n'
GENERATED_LINE = "# written by the charm\n"

Files = Mapping[str, str]


@dataclass(frozen=True)
class Setup:
    """A configuration, with the contents of its `files` and `keys` folders."""

    config: str
    files: Files = field(default_factory=dict, repr=False)
    keys: Files = field(default_factory=dict, repr=False)


def parse(text: str, name: str = "config") -> dict[str, Any]:
    try:
        return tomli.loads(text.lstrip("\ufeff"))
    except tomli.TOMLDecodeError as error:
        raise Problem(f"{name} line {error.lineno}: this is not TOML: {error.msg}") from None


def document(text: str) -> dict[str, Any]:
    """Empty if it is not TOML, which `render` or the gateway reports."""
    try:
        return parse(text)
    except Problem:
        return {}


def render(option: str) -> str:
    """The file for the `config` option."""
    text = option.lstrip("\ufeff")
    if not text.strip():
        raise Problem("config is empty; set it with `juju config APP config=@cmr-gateway.toml`")
    if "\n" not in text.strip() and text.strip().endswith(".toml"):
        raise Problem("config holds a file's name; put @ in front of it")
    parsed = parse(text)
    for key, value in MANAGED.items():
        if parsed.get(key, value) != value:
            raise Problem(f"config sets {key}, which the charm manages; remove that line")
    admin = parsed.get("admin")
    if isinstance(admin, dict) and str(admin.get("listen")).strip().endswith(":0"):
        raise Problem("config has port 0 in admin.listen, where the charm cannot find it; choose a port")
    # Commands would wait for the other units, which hear of a change only once its action has ended.
    if isinstance(admin, dict) and admin.get("replicas"):
        raise Problem("config sets admin.replicas, but the charm keeps its units in step itself; remove that line")
    return text if "access_file" in parsed else ADDED_LINE + text


def controller_tables(parsed: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    tables = parsed.get("controllers")
    named = tables.items() if isinstance(tables, dict) else ()
    return {name: table for name, table in named if isinstance(table, dict)}


def controllers(config: str) -> dict[str, str]:
    """Each controller's UUID by its name. Mistakes are left for `check` to find."""
    tables = controller_tables(document(config))
    return {name: uuid for name, table in tables.items() if (uuid := uuid_of(table.get("uuid")))}


def has_importer(config: str) -> bool:
    return "importer" in document(config)


def uuid_of(value: object) -> str:
    """Empty if it is none."""
    try:
        return str(UUID(str(value).strip()))
    except ValueError:
        return ""


def first_mistake(config: str, errors: list[dict[str, Any]]) -> str:
    """Words for the errors of `check --json`, with the line as it is in the option."""
    # A misspelt key also counts as missing, and so may cause the errors that come before it.
    error = min(errors, key=lambda error: not error["message"].startswith("unknown key"))
    place, line = str(error["file"]).rpartition("/")[2], error.get("line")
    if place == CONFIG:
        place, line = "config", line and line - config.startswith(ADDED_LINE)
    if config.startswith(GENERATED_LINE):
        place, line = "", None
    words = [f"{place} line {line}" if line else place, error.get("key"), error["message"]]
    remedy = error.get("remedy")
    if error["message"] == "there is no such file":
        # The gateway does not repeat the value, which may be a secret pasted in place of a path.
        named = re.search(r"\bfiles/([\w.-]+)", config.split("\n")[(error.get("line") or 1) - 1])
        words[2] = f"no file {named[1]}" if named else "no such file"
        remedy = "put it in the `files` secret as NAME-EXT, and name it as files/NAME.EXT"
    more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
    return ": ".join(filter(None, words)) + (f"; {remedy}" if remedy else "") + more


def files_of(secret: Mapping[str, str]) -> dict[str, str]:
    """Juju allows no dot in a secret's key, so the last hyphen stands for one."""
    return {".".join(key.rsplit("-", 1)): text for key, text in secret.items()}


def secret_of(files: Files) -> dict[str, str]:
    return {name.replace(".", "-"): text for name, text in files.items()}


def only_keys(files: Files) -> dict[str, str]:
    return {n: text for n, text in files.items() if re.fullmatch(r"ca\.(pem|key)|keys\.json|signing-\d+\.key", n)}


def keeps_signing_key(old: Files, new: Files) -> bool:
    """Keys that lack it are another gateway's, or a copy from before a rotation."""
    active = f"signing-{json.loads(old['keys.json'])['active']}.key"
    return old[active].split() == new.get(active, "").split()


def keeps_retirements(old: Files, new: Files) -> bool:
    """A copy from before a retirement would bring the key back, or end the grants that outlive it."""
    before, after = (json.loads(keys["keys.json"]).get("changes", []) for keys in (old, new))
    return all(change in after for change in before if "kept" in change)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
