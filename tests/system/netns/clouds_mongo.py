"""MongoDB's part of tests/system/netns/clouds. Members are host names, on port 27017.

initiate MEMBER...   makes a replica set of them
ping MEMBER          fails unless the member answers
follow SEED NEW      uses one client through a change of primary and the addition of NEW
"""

import sys
import time
from collections.abc import Callable
from typing import Any

from pymongo import MongoClient, WriteConcern
from pymongo.errors import OperationFailure
from pymongo.read_preferences import Secondary

Client = MongoClient[dict[str, Any]]
PORT = 27017
PATIENCE = 60


def wait_for(what: str, condition: Callable[[], object]) -> None:
    """A replica set refuses commands while an election or a reconfiguration settles."""
    deadline = time.monotonic() + PATIENCE
    refusal = None
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except OperationFailure as error:
            refusal = error
        time.sleep(0.1)
    sys.exit(f"gave up waiting for {what}; the last refusal was {refusal}")


def connect(host: str, **options: Any) -> Client:
    return MongoClient(host, PORT, heartbeatFrequencyMS=500, serverSelectionTimeoutMS=PATIENCE * 1000, **options)


def add_member(client: Client, host: str) -> None:
    def reconfigure() -> object:
        config = client.admin.command("replSetGetConfig")["config"]
        config["version"] += 1
        config["members"].append({"_id": len(config["members"]), "host": f"{host}:{PORT}", "tags": {"host": host}})
        return client.admin.command("replSetReconfig", config)

    wait_for(f"{host} to be added", reconfigure)


def initiate(first: str, *others: str) -> None:
    # A set of one elects itself at once, where three would wait out an election timeout.
    members = [{"_id": 0, "host": f"{first}:{PORT}"}]
    config = {"_id": "rs", "members": members, "settings": {"heartbeatIntervalMillis": 500}}
    connect(first, directConnection=True).admin.command("replSetInitiate", config)
    client = connect(first, replicaSet="rs")
    for host in others:
        connect(host, directConnection=True).admin.command("ping")
        add_member(client, host)
    wait_for("the secondaries", lambda: len(client.secondaries) == len(others))


def ping(host: str) -> None:
    MongoClient(host, PORT, serverSelectionTimeoutMS=2000).admin.command("ping")


def follow(seed: str, new: str) -> None:
    client = connect(seed, replicaSet="rs")
    rows = client.test.get_collection("rows", write_concern=WriteConcern("majority", wtimeout=PATIENCE * 1000))
    rows.insert_one({"_id": "before"})
    wait_for("the client to learn of the other members", lambda: len(client.secondaries) == 2)

    old_primary = client.primary
    wait_for("the primary to step down", lambda: client.admin.command("replSetStepDown", PATIENCE))
    wait_for("another primary", lambda: client.primary not in (None, old_primary))
    rows.insert_one({"_id": "after"})

    add_member(client, new)
    on_new = rows.with_options(read_preference=Secondary([{"host": new}]))
    wait_for("both rows on the new member", lambda: {row["_id"] for row in on_new.find()} == {"before", "after"})
    assert (new, PORT) in client.secondaries, client.secondaries


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"initiate": initiate, "ping": ping, "follow": follow}
    commands[sys.argv[1]](*sys.argv[2:])
