"""The actions. Each runs the command of its name, and hands what that wrote to the other units."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import access
import configuration
import ledger
from configuration import ACCESS, CONFIG
from deployment import Deployment
from folders import read_file
from juju_secrets import read_secret
from problems import Problem
from program import Result, failure
from replicas import Replicas, check_size

Params = Mapping[str, Any]
Results = dict[str, str]


class Actions:
    def __init__(self, deployment: Deployment, operator: str) -> None:
        self.deployment, self.model, self.machine = deployment, deployment.model, deployment.machine
        self.program = replace(self.machine.program, operator=operator)

    def run(self, name: str, params: Params) -> Results:
        problems = self.deployment.reconcile()
        # A unit that is not in step with the others would sign with old keys, or answer from an old ledger.
        is_ready = {
            "doctor": bool(self.machine.installed()),
            **dict.fromkeys(("revoke", "admit", "credentials"), self.deployment.has_ledger),
        }
        if not is_ready.get(name, self.deployment.is_serving):
            raise Problem(f"this unit is not serving: {problems[0]}")
        try:
            results: Results = getattr(self, name)(params)
        except Problem as problem:
            raise Problem(without_flags(str(problem))) from None
        return results

    def grant(self, params: Params) -> Results:
        login = read_secret(self.model, params["login"], "`login`")
        if not {"username", "password"} <= login.keys():
            raise Problem("the `login` secret needs the keys username and password")
        if not login["username"].strip() or len(login["password"].strip().splitlines()) != 1:
            raise Problem("in the `login` secret, username and password must each be one line")
        endpoints = [f"--endpoint={name}" for name in sorted(_items(params.get("endpoints", "")))]
        user = params.get("user") or login["username"].strip()
        terms = ["grant", f"--user={user}", *_flags(params, "label"), *endpoints, "--", params["offer"]]
        return self._issue(
            params, terms, [f"--login={login['username'].strip()}", "--password-file=-"], login["password"]
        )

    def invite(self, params: Params) -> Results:
        if bool(params.get("site")) == bool(params.get("export")):
            raise Problem("give one of site and export")
        site = ["--", params["site"]] if params.get("site") else []
        return self._issue(params, ["invite", *_flags(params, "export", "label"), *site], [], "")

    def revoke(self, params: Params) -> Results:
        if sum(bool(params.get(name)) for name in ("id", "label", "user")) != 1:
            raise Problem("give one of id, label and user")
        if params.get("user") and not params.get("controller"):
            raise Problem("give the user's controller too")
        flags = _flags(params, "id", "label", "user", "controller")
        if params.get("undo"):
            self._check_undo(flags)
            return self._edit("revoke", "--undo", *flags)
        return self._edit("revoke", *flags)

    def admit(self, params: Params) -> Results:
        flags = _flags(params, "label", "controller", "model", "offer", "user")
        return self._edit("admit", *flags, "--", *_items(params["fingerprints"]))

    def credentials(self, params: Params) -> Results:
        return self._print("credentials", params)

    def doctor(self, params: Params) -> Results:
        return self._print("doctor", params)

    def rotate_key(self, params: Params) -> Results:
        if not self.model.unit.is_leader():
            raise Problem(f"only the leader can change the keys; run this on {self.model.app.name}/leader")
        replicas, activate, is_retiring = Replicas(self.model), params.get("activate"), "retire" in params
        if activate and is_retiring:
            raise Problem("give one of activate and retire")
        if params.get("confirm") and not is_retiring:
            raise Problem("confirm goes with retire")
        if (activate or is_retiring) and (behind := replicas.units_with_other_keys()):
            raise Problem(f"the new key has not reached {', '.join(behind)}; try again when it has")
        if is_retiring:
            return self._retire(replicas, params["retire"], bool(params.get("confirm")))
        old = replicas.keys() or {}
        new = self.program.on_keys(old, "rotate-key", *(["--activate"] if activate else []))
        replicas.store_keys(new)
        self._share({})
        if activate:
            message = f"The newest key {'now' if new != old else 'already'} signs."
            return self._results(message, replicas.units_with_other_keys())
        state = "Added a key" if new != old else "A key is already waiting"
        return {"message": f"{state}. Run this with activate=true to sign with it."}

    def _retire(self, replicas: Replicas, number: int, is_confirmed: bool) -> Results:
        """On a copy, since the keys that count are the secret's, and with what every unit has seen."""
        old, values = replicas.keys() or {}, ledger.under(replicas.ledger())
        has_several = sum(name.startswith("signing-") for name in old) > 1
        records = self.program.credentials() + (replicas.seen_by_others() if has_several else [])
        with self.program.copy(old, read_file(self.machine.folder / CONFIG), values, records) as trial:
            # Without --yes and a terminal, the command lists what would stop, and changes nothing.
            result = trial.run("rotate-key", f"--retire={number}")
            if result.returncode != 0 and not result.stdout:
                raise failure(result)
            if result.returncode == 0:
                return self._results(f"Key {number} is already retired.", [])
            print(result.stdout, end="")
            trial.must("rotate-key", f"--retire={number}", "--yes")
            new = trial.keys()
        check_size(new)
        if not is_confirmed:
            raise Problem(f"nothing was changed; read the list, and pass confirm=true to retire key {number}")
        replicas.store_keys(new)
        self._share({})
        return self._results(f"Key {number} is retired.", replicas.units_with_other_keys()) | _warnings(result)

    def _issue(self, params: Params, terms: list[str], login: list[str], stdin: str) -> Results:
        replicas, key = Replicas(self.model), f"secret/{configuration.digest(terms)}"
        is_repeatable, entry = bool(params.get("label")), replicas.ledger().get(key)
        earlier = json.loads(entry.value) if entry else {}
        if params.get("replace") and earlier.get("id", "none") == "none":
            raise Problem(
                "nothing was changed: no grant has this label, offer, user and endpoints; "
                "grant without replace, and revoke the old one by its id"
            )
        # A unit's secrets go with it.
        is_readable = earlier.get("owner") in (self.model.app.name, *replicas.units)
        if is_readable and not params.get("force") and not params.get("replace") and self._is_live(earlier["id"]):
            return {"id": earlier["id"], "secret": earlier["secret"]}

        with tempfile.TemporaryDirectory(prefix="cmr-gateway-") as folder:
            file = Path(folder) / "credential"
            report = self.program.must(terms[0], "--json", f"--output={file}", *login, *terms[1:], stdin=stdin)
            credential = file.read_text()
        results = {"id": json.loads(report.stdout)["id"] or "none"}
        owner = self.model.app if self.model.unit.is_leader() else self.model.unit
        secret = owner.add_secret({"credential": credential}, description=f"{terms[0]} {results['id']}")
        results["secret"] = str(secret.id)
        where = {key: json.dumps(results | {"owner": owner.name})} if is_repeatable else {}
        self._share(where)
        if params.get("replace"):
            try:
                results |= self._edit("revoke", f"--id={earlier['id']}") | {"revoked": earlier["id"]}
            except Problem as problem:
                raise Problem(f"the new grant is in {secret.id}, but for the old {earlier['id']}: {problem}") from None
        return results | _warnings(report)

    def _is_live(self, id: str) -> bool:
        return any(record["id"] == id and not record["revoked"] for record in self.program.credentials())

    def _edit(self, *command: str) -> Results:
        result = self.program.run(*command)
        # It may fail after its edit, to say that the edit is not enough.
        self.deployment.reconcile()
        if result.returncode != 0:
            raise failure(result)
        return self._results((result.stderr + result.stdout).strip(), Replicas(self.model).other_units())

    def _check_undo(self, flags: list[str]) -> None:
        """The next hook would revoke again what `config` lists. Only a trial shows what a label or a prefix means."""
        config, values = read_file(self.machine.folder / CONFIG), ledger.under(Replicas(self.model).ledger())
        if not (listed := access.listed_in_config(config) | access.listed_in_config(str(self.model.config["config"]))):
            return
        with self.program.copy({}, config, values, self.program.credentials()) as trial:
            trial.run("revoke", "--undo", *flags)
            after = access.records(configuration.document(read_file(trial.folder / ACCESS)))
        if listed & (access.revoked(access.changes_in(values)) - access.revoked(after)):
            raise Problem(
                "nothing was changed: config revokes that too; remove it there, and run this once that is in force"
            )

    def _results(self, message: str, unconfirmed: list[str]) -> Results:
        """Juju tells the other units nothing until the action has ended, so it cannot wait for them."""
        if not unconfirmed:
            return {"message": message}
        units = ", ".join(unconfirmed)
        caveat = f"Not confirmed on {units}: each takes it up at its next hook, or when any action is run on it."
        return {"message": f"{message}\n{caveat}", "unconfirmed": units}

    def _share(self, changes: Mapping[str, str]) -> None:
        problems = self.deployment.reconcile(changes)
        if not self.deployment.is_serving:
            raise Problem(f"it is recorded, but not in force on this unit: {problems[0]}")

    def _print(self, command: str, params: Params) -> Results:
        result = self.program.run(command, *(["--json"] if params.get("json") else []))
        # Juju returns this as `stdout`. A result would be one argument of action-set, which holds only 128 KiB.
        print(result.stdout, end="")
        if result.returncode != 0:
            raise Problem(f"{command} found a problem") if result.stdout else failure(result)
        return _warnings(result)


def without_flags(message: str) -> str:
    """The gateway's errors name its flags, which whoever runs an action cannot give."""
    message = message.replace("--login and --password-file", "the `login` secret")
    message = re.sub(r"'--login <USER>'", "the `login` secret's username", message)
    # Clap's advice on a value that it rejects.
    message = message.partition("\n\nFor more information")[0]
    message = re.sub(r"'--([a-z-]+) <[A-Z_]+>'", r"`\1`", message)
    # A whole command in backticks stays as it is.
    return re.sub(r"(`[^`]*`)|--(id|label|user|controller|model|offer|export)\b(?!-)", _parameter, message)


def _parameter(match: re.Match[str]) -> str:
    return match[1] or f"`{match[2]}`"


def _warnings(result: Result) -> Results:
    lines = [line.removeprefix("warning: ") for line in result.stderr.splitlines() if line.startswith("warning: ")]
    return {"warning": "\n".join(lines)} if lines else {}


def _flags(params: Params, *names: str) -> list[str]:
    return [f"--{name}={params[name]}" for name in names if params.get(name)]


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()
