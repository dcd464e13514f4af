"""Stands in for a controller and its agents: it runs packed charms' `dispatch` on the machines of machines.sh.

Each public method of `Model` is a command. A value that starts with @ is read from that file. The model is kept in the
current folder. After a command, the hooks that it caused are run, unless HOLD is set.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import yaml

STATE = Path("model.json")
TOOLS = (
    "action-fail action-get action-set application-version-set close-port config-get goal-state is-leader open-port "
    "opened-ports relation-get relation-ids relation-list relation-set resource-get secret-add secret-get status-set"
)
ENVIRONMENT = {
    "JUJU_MODEL_NAME": "edge",
    "JUJU_MODEL_UUID": "0ffe0ffe-0000-4000-8000-00000000000a",
    "JUJU_VERSION": "3.6.28",
    "PATH": "/var/lib/juju/tools:/usr/sbin:/usr/bin:/sbin:/bin",
}


def shell(*command: str) -> list[str]:
    """For a function of machines.sh, which the test has exported."""
    return ["bash", "-c", '"$@"', "juju", *command]


def values(pairs: tuple[str, ...]) -> dict[str, str]:
    split = (pair.split("=", 1) for pair in pairs)
    return {key: Path(value[1:]).read_text() if value.startswith("@") else value for key, value in split}


def agent_folder(unit: str) -> str:
    return f"/var/lib/juju/agents/unit-{unit.replace('/', '-')}"


class Model:
    def __init__(self, state: Any) -> None:
        self.apps, self.secrets, self.queue = state["apps"], state["secrets"], state["queue"]

    def deploy(self, name: str, charm: str, binary: str, *options: str) -> None:
        declared = yaml.safe_load(zipfile.ZipFile(charm).read("config.yaml"))["options"]
        config = {key: it["default"] for key, it in declared.items() if "default" in it} | values(options)
        self.apps[name] = {"charm": charm, "binary": binary, "config": config, "bag": {}, "units": {}, "leader": None}

    def add_unit(self, name: str, machine: str) -> None:
        app = self._app(name)
        root = subprocess.check_output(shell("root_of", machine), text=True).strip()
        unit = {"machine": machine, "root": root, "has_peers": False, "is_dying": False}
        app["units"][name] = unit | {"bag": {}, "tracked": {}, "ports": []}
        app["leader"] = app["leader"] or name
        self._install_tools(Path(root, "var/lib/juju/tools"))
        self._unpack(name)
        self._hook(name, "install")
        app["units"][name]["has_peers"] = True
        for hook in ("replicas-relation-created", "config-changed", "start"):
            self._hook(name, hook)

    def remove_unit(self, *names: str) -> None:
        for name in names:
            self._unit(name)["is_dying"] = True
        for name in names:
            app, others = self._app(name), sorted(self._app(name)["units"].keys() - {name})
            for other in others:
                self._hook(name, "replicas-relation-departed", other, name)
            self._unit(name)["has_peers"] = False
            self._hook(name, "stop")
            self._hook(name, "remove")
            shutil.rmtree(app["units"].pop(name)["root"] + agent_folder(name))
            self.queue += [[other, "replicas-relation-departed", name, name] for other in others]
            if app["leader"] == name:
                app["leader"] = others[0] if others else None
                self.queue += [[other, "leader-elected"] for other in others[:1]]

    def config(self, name: str, *options: str) -> None:
        """An empty value resets a secret."""
        app = self.apps[name]
        app["config"] = {key: it for key, it in (app["config"] | values(options)).items() if it or key == "config"}
        self.queue += [[unit, "config-changed"] for unit in app["units"]]

    def refresh(self, name: str, charm: str, binary: str) -> None:
        """The leader is the last to hear of it."""
        app = self.apps[name]
        app.update(charm=charm, binary=binary)
        for unit in sorted(app["units"], key=lambda unit: unit == app["leader"]):
            self._unpack(unit)
            self._hook(unit, "upgrade-charm")

    def set_secret(self, id: str, *content: str) -> None:
        """Adds a revision to secret:ID, which every application may read, and removes the older ones."""
        self.secrets[id] = [None] * len(self.secrets.get(id, [])) + [values(content)]
        for app in self.apps.values():
            self.queue += [[name, "secret-changed", id] for name, it in app["units"].items() if id in it["tracked"]]

    def reveal(self, uri: str, key: str) -> None:
        print(self.secrets[uri.removeprefix("secret:")][-1][key], end="")

    def run(self, unit: str, action: str, *params: str) -> None:
        context = self._dispatch(unit, f"actions/{action}", {"JUJU_ACTION_NAME": action}, values(params))
        if "failure" in context:
            sys.exit(context["failure"])
        print(json.dumps(context["results"]))

    def hook(self, unit: str, name: str) -> None:
        self._hook(unit, name)

    def status(self, unit: str) -> None:
        print(self._unit(unit)["status"])

    def ports(self, unit: str) -> None:
        print(*sorted(self._unit(unit)["ports"]))

    def settle(self) -> None:
        for _ in range(50):
            if not self.queue:
                return
            due = self.queue.pop(0)
            # Juju merges changes that a unit has yet to hear of.
            if due not in self.queue and due[0] in self._app(due[0])["units"]:
                self._hook(*due)
        sys.exit("the units keep waking each other")

    def _app(self, unit: str) -> Any:
        return self.apps[unit.partition("/")[0]]

    def _unit(self, unit: str) -> Any:
        return self._app(unit)["units"][unit]

    def _install_tools(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("hook_tool.py"), folder)
        scripts = {tool: f'exec python3 -IS "${{0%/*}}/hook_tool.py" {tool} "$@"' for tool in TOOLS.split()}
        for tool, line in (scripts | {"juju-log": 'echo "$@" >>/var/lib/juju/log'}).items():
            (folder / tool).write_text(f"#!/bin/sh\n{line}\n")
            (folder / tool).chmod(0o755)

    def _unpack(self, unit: str) -> None:
        folder = Path(self._unit(unit)["root"] + agent_folder(unit))
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["unzip", "-qo", self._app(unit)["charm"], "-d", folder / "charm"], check=True)
        shutil.copy(self._app(unit)["binary"], folder / "binary")

    def _hook(self, unit: str, name: str, subject: str = "", departing: str = "") -> None:
        environment = {"JUJU_HOOK_NAME": name}
        if name == "secret-changed":
            environment["JUJU_SECRET_ID"] = f"secret:{subject}"
        if name.startswith("replicas-"):
            environment |= {"JUJU_RELATION": "replicas", "JUJU_RELATION_ID": "replicas:1"}
            environment |= {"JUJU_REMOTE_APP": unit.partition("/")[0], "JUJU_REMOTE_UNIT": subject}
            environment["JUJU_DEPARTING_UNIT"] = departing
        self._dispatch(unit, f"hooks/{name}", environment, {})

    def _dispatch(self, unit: str, path: str, environment: dict[str, str], params: dict[str, str]) -> Any:
        app, charm = self._app(unit), f"{agent_folder(unit)}/charm"
        file = Path(self._unit(unit)["root"], "var/lib/juju/context.json")
        file.write_text(json.dumps({"app": app, "secrets": self.secrets, "params": params, "results": {}}))
        environment |= ENVIRONMENT | {"JUJU_UNIT_NAME": unit, "JUJU_CHARM_DIR": charm, "JUJU_DISPATCH_PATH": path}
        if path.startswith("actions/"):
            environment["JUJU_ACTION_UUID"] = "1"
        settings = [f"{key}={value}" for key, value in environment.items() if value]
        command = shell("inside", self._unit(unit)["machine"], "env", f"--chdir={charm}", *settings, "./dispatch")
        # An action's output goes with its results.
        done = subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        context = json.loads(file.read_text())
        context["results"]["stdout"] = done.stdout
        before = app["bag"], self._unit(unit)["bag"]
        app["bag"] = context["app"]["bag"]
        self._unit(unit).update(context["app"]["units"][unit])
        self.secrets.update(context["secrets"])
        print(f"{unit} {path}: {self._unit(unit).get('status')}", file=sys.stderr)
        if before != (app["bag"], self._unit(unit)["bag"]):
            self.queue += [[other, "replicas-relation-changed", unit] for other in app["units"] if other != unit]
        return context


def main() -> None:
    state = json.loads(STATE.read_text()) if STATE.exists() else {"apps": {}, "secrets": {}, "queue": []}
    model = Model(state)
    try:
        getattr(model, sys.argv[1].replace("-", "_"))(*sys.argv[2:])
        if not os.environ.get("HOLD"):
            model.settle()
    finally:
        STATE.write_text(json.dumps(state))


main()
