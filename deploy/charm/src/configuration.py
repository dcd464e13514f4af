"""From the charm's options to the gateway's files."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tomli
from problems import Problem

CONFIG = "cmr-gateway.toml"
ACCESS = "access.toml"
# Where the charm keeps these. `init` writes the same, so its file can be given as it is.
MANAGED = {"keys_dir": "keys", "state_dir": "state", "issued_dir": "issued", "access_file": ACCESS}
ADDED_LINE = f'access_file = "{ACCESS}" # added by the charm\n'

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


def render(option: str) -> str:
    """The file for the `config` option."""
    text = option.lstrip("\ufeff")
    if not text.strip():
        raise Problem("config is empty; set it with `juju config APP config=@cmr-gateway.toml`")
    if "\n" not in text.strip() and text.strip().endswith(".toml"):
        raise Problem("config holds a file's name; put @ in front of it")
    document = parse(text)
    for key, value in MANAGED.items():
        if document.get(key, value) != value:
            raise Problem(f"config sets {key}, which the charm manages; remove that line")
    admin = document.get("admin")
    if isinstance(admin, dict) and str(admin.get("listen")).strip().endswith(":0"):
        raise Problem("config has port 0 in admin.listen, where the charm cannot find it; choose a port")
    return text if "access_file" in document else ADDED_LINE + text


def controllers(config: str) -> dict[str, str]:
    """Each controller's UUID by its name. Mistakes are left for `check` to find."""
    tables = parse(config).get("controllers")
    named = tables.items() if isinstance(tables, dict) else ()
    return {name: str(table.get("uuid")).strip().lower() for name, table in named if isinstance(table, dict)}


def first_mistake(config: str, errors: list[dict[str, Any]]) -> str:
    """Words for the errors of `check --json`, with the line as it is in the option."""
    error = errors[0]
    place, line = str(error["file"]).rpartition("/")[2], error.get("line")
    if place == CONFIG:
        place, line = "config", line and line - config.startswith(ADDED_LINE)
    words = [f"{place} line {line}" if line else place, error.get("key"), error["message"]]
    remedy = error.get("remedy")
    if unread := re.match(r"cannot read (?:\S*/)?([^/\s]+): No such file", error["message"]):
        words[2] = f"no file {unread[1]}"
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


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
