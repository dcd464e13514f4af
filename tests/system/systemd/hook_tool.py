"""Juju's hook tools, on a machine: hook_tool.py TOOL ARGUMENT... They work on the file that juju.py leaves for a hook."""

import json
import os
import sys
from typing import Any

CONTEXT = "/var/lib/juju/context.json"


def secret_in(context: Any, arguments: list[str]) -> tuple[str, list[dict[str, str] | None]]:
    id = next(word for word in arguments if word.startswith("secret:")).replace(":", "/").rpartition("/")[2]
    if id not in context["secrets"]:
        sys.exit(f'ERROR secret "{id}" not found')
    return id, context["secrets"][id]


def content_of(arguments: list[str]) -> dict[str, str]:
    content = {}
    for key, path in (word.split("#file=") for word in arguments if "#file=" in word):
        with open(path) as file:
            content[key] = file.read()
    return content


def call(context: Any, tool: str, arguments: list[str]) -> Any:
    app, name = context["app"], os.environ["JUJU_UNIT_NAME"]
    unit = app["units"][name]
    peers = {other: it for other, it in app["units"].items() if it["has_peers"]}
    match tool:
        case "is-leader":
            return app["leader"] == name
        case "config-get":
            return app["config"]
        case "resource-get":
            print(os.path.abspath("../binary"))
        case "goal-state":
            units = {
                other: {"status": "dying" if it["is_dying"] else "active", "since": "2026-01-01 00:00:00Z"}
                for other, it in app["units"].items()
            }
            return {"units": units, "relations": {}}
        case "status-set":
            unit["status"] = ": ".join(filter(None, [arguments[1], *arguments[3:]]))
        case "application-version-set":
            unit["version"] = arguments[-1]
        case "opened-ports":
            return unit["ports"]
        case "open-port":
            unit["ports"].append(arguments[-1])
        case "close-port":
            unit["ports"].remove(arguments[-1])
        case "relation-ids":
            return ["replicas:1"] if arguments[0] == "replicas" and unit["has_peers"] else []
        case "relation-list":
            return sorted(peers.keys() - {name})
        case "relation-get":
            return app["bag"] if "--app" in arguments else app["units"][arguments[-1]]["bag"]
        case "relation-set":
            if "--app" in arguments and app["leader"] != name:
                sys.exit("ERROR permission denied")
            owner = app if "--app" in arguments else unit
            owner["bag"] = {key: value for key, value in (owner["bag"] | json.load(sys.stdin)).items() if value}
        case "secret-add":
            id = os.urandom(10).hex()
            context["secrets"][id] = [content_of(arguments)]
            print(f"secret:{id}")
        case "secret-get":
            id, revisions = secret_in(context, arguments)
            if "--refresh" in arguments or id not in unit["tracked"]:
                unit["tracked"][id] = len(revisions) - 1
            return revisions[unit["tracked"][id]] or sys.exit("ERROR secret revision not found")
        case "action-get":
            return context["params"]
        case "action-set":
            context["results"].update(word.split("=", 1) for word in arguments)
        case "action-fail":
            context["failure"] = arguments[-1]
        case _:
            sys.exit(f"ERROR there is no stand-in for {tool}")
    return None


def main() -> None:
    with open(CONTEXT) as file:
        context = json.load(file)
    answer = call(context, sys.argv[1], sys.argv[2:])
    with open(CONTEXT, "w") as file:
        json.dump(context, file)
    if answer is not None:
        print(json.dumps(answer))


main()
