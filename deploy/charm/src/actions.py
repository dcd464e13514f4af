"""The actions. Each runs the command of its name, and hands what that wrote to the other units."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import configuration
import ledger
from deployment import Deployment
from problems import Problem
from program import Result, failure
from replicas import Replicas, read_secret

Params = Mapping[str, Any]
Results = dict[str, str]


class Actions:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment, self.model = deployment, deployment.model
        self.machine, self.program = deployment.machine, deployment.machine.program

    def run(self, name: str, params: Params) -> Results:
        problems = self.deployment.reconcile()
        # A unit that is not in step with the others would sign with old keys, or answer from an old ledger.
        if not self.deployment.is_serving and not (name == "doctor" and self.machine.installed()):
            raise Problem(f"this unit is not serving: {problems[0]}")
        results: Results = getattr(self, name)(params)
        return results

    def grant(self, params: Params) -> Results:
        login = read_secret(self.model, params["login"], "`login`")
        if not {"username", "password"} <= login.keys():
            raise Problem("the `login` secret needs the keys username and password")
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
        if params.get("undo"):
            return self._lift(params)
        return self._edit("revoke", *_flags(params, "id", "label", "user", "controller"))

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
        replicas, activate = Replicas(self.model), params.get("activate")
        if activate and (behind := replicas.units_with_other_keys()):
            raise Problem(f"the new key has not reached {', '.join(behind)}; try again when it has")
        old = replicas.keys() or {}
        new = self.program.on_keys(old, "rotate-key", *(["--activate"] if activate else []))
        replicas.store_keys(new)
        self._share({})
        if activate:
            return {"message": "The newest key now signs." if new != old else "The newest key already signs."}
        state = "Added a key" if new != old else "A key is already waiting"
        return {"message": f"{state}. Run this with activate=true to sign with it."}

    def _issue(self, params: Params, terms: list[str], login: list[str], stdin: str) -> Results:
        replicas, key = Replicas(self.model), f"secret/{configuration.digest(terms)}"
        is_repeatable = bool(params.get("label"))
        if is_repeatable and not params.get("force") and (entry := replicas.ledger().get(key)) and entry.value:
            earlier = json.loads(entry.value)
            # A unit's secrets go with it.
            if earlier["owner"] in (self.model.app.name, *replicas.units) and self._is_live(earlier["id"]):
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
        return results | _warnings(report)

    def _is_live(self, id: str) -> bool:
        listed = json.loads(self.program.must("credentials", "--json").stdout)["credentials"]
        return any(credential["id"] == id and not credential["revoked"] for credential in listed)

    def _edit(self, *command: str) -> Results:
        known, result = Replicas(self.model).ledger(), self.program.run(*command)
        # It may fail after its edit, to say that the edit is not enough.
        self._share(self.machine.entries(known))
        if result.returncode != 0:
            raise failure(result)
        return {"message": (result.stderr + result.stdout).strip()}

    def _lift(self, params: Params) -> Results:
        key = f"id/{params.get('id', '').strip().lower()}"
        if params.get("user"):
            installed = self.machine.installed()
            uuid = configuration.controllers(installed.config if installed else "").get(params["controller"], "")
            key = ledger.user_key(uuid, params["user"])
        if key not in ledger.under(Replicas(self.model).ledger(), ""):
            raise Problem("no action has revoked that; give a whole id or a user, or remove it from config")
        self._share({key: None})
        return {"message": "The revocation is lifted, unless config holds it too."}

    def _share(self, changes: Mapping[str, str | None]) -> None:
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


def _warnings(result: Result) -> Results:
    lines = [line.removeprefix("warning: ") for line in result.stderr.splitlines() if line.startswith("warning: ")]
    return {"warning": "\n".join(lines)} if lines else {}


def _flags(params: Params, *names: str) -> list[str]:
    return [f"--{name}={params[name]}" for name in names if params.get(name)]


def _items(text: str) -> list[str]:
    return text.replace(",", " ").split()
