"""A simulated offering controller, its consumers, and an application. `run` beside this file makes the hosts."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from application import Application
from ops import testing

BINARY = Path(os.environ["GATEWAY_UNDER_TEST"])
ADVERTISED = "gw.test:17070"


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def fails(words):
    return pytest.raises(testing.ActionFailed, match=words)


def is_blocked(unit, words):
    assert unit.status.name == "blocked" and words in unit.status.message, unit.status
    return True


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Process:
    def __init__(self, log, *command):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)

    def lines(self, start):
        return [line for line in self.log.read_text().splitlines() if line.startswith(start)]

    def stop(self):
        self.process.kill()
        self.process.wait()


class Consumer(Process):
    def receives(self):
        """Waits for relation data that is newer than now."""
        before = len(self.lines("received"))
        eventually(lambda: len(self.lines("received")) > before + 1)

    def counts(self):
        return {key: int(value) for key, value in (word.split("=") for word in self.lines("counts")[-1].split()[1:])}


class World:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self.prod = folder / "prod"
        offerer = self.spawn(
            BINARY, "sim", "offerer", "--dir", self.prod, "--listen=10.20.0.1:17070", "--interval=100ms", "--quiet"
        )
        eventually(lambda: offerer.lines("listening"))
        self.uuid = (self.prod / "controller-uuid").read_text().strip()

    def spawn(self, *command, kind=Process):
        self.processes.append(kind(self.folder / f"{len(self.processes)}.log", *command))
        return self.processes[-1]

    def config(self, port=17070, name="prod", more=""):
        return f"""dns.servers = ["127.0.0.1"]
limits.drain_timeout = "0s"
health.interval = "250ms"
[controllers.{name}]
uuid = "{self.uuid}"
addresses = ["10.20.0.1:17070"]
advertise = ["{ADVERTISED}"]
listen = "0.0.0.0:{port}"
ca_cert = '''{"".join((self.prod / "ca.pem").read_text().splitlines())}'''
{more}"""

    def consume(self, offer, unit, port=17070):
        """A consuming controller that reaches only this unit."""
        file = self.folder / f"{len(self.processes)}.offer"
        file.write_text(offer)
        route = f"--route={ADVERTISED}={unit.address}:{port}"
        return self.spawn(
            BINARY, "sim", "consumer", file, route, "--interval=100ms", "--restart-delay=200ms", kind=Consumer
        )


def refusals(unit, reason):
    return sum(row["count"] for row in unit.gateway()["refusal_counts"] if row["reason"] == reason)


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def world(folder):
    world = World(folder)
    yield world
    for process in world.processes:
        process.stop()


@pytest.fixture
def app(folder):
    app = Application(folder, BINARY)
    yield app
    for unit in app.units:
        unit.systemd.stop()


@pytest.fixture
def unit(app, world):
    """The leader, serving."""
    app.config = {"config": world.config()}
    unit = app.add_unit(0)
    assert unit.status.name == "active", unit.status
    return unit


@pytest.fixture
def grant(app):
    """Runs the action, and gives its results with the offer file."""
    login = app.add_secret({"username": "admin", "password": "admin-password"})

    def grant(unit, **params):
        results = app.action(unit, "grant", **{"offer": "prod:admin/db.pg", "login": login, "user": "alice"} | params)
        return results, app.reveal(results["secret"])["credential"]

    return grant
