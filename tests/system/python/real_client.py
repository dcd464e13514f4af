"""Juju's real Python client logs in through the gateway, and pymacaroons reads what it is given.

Usage: python tests/system/python/real_client.py BINARY
Needs the packages of requirements.txt beside this file.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from juju.client import client
from juju.client.connection import Connection
from juju.controller import Controller
from juju.errors import JujuAPIError
from pymacaroons import Macaroon, Verifier  # type: ignore[import-untyped]
from pymacaroons.serializers import JsonSerializer  # type: ignore[import-untyped]

ADVERTISED = "gateway.test:17070"
OFFER_URL = "admin/db.pg"
PATIENCE_SECONDS = 60


@dataclass
class Scene:
    endpoint: str
    gateway_ca: str
    offer_uuid: str
    root_key: str

    async def log_in(self, password: str = "alice-password") -> Connection:
        return await Connection.connect(
            endpoint=self.endpoint, username="alice", password=password, cacert=self.gateway_ca, retries=1
        )

    async def consume_details(self, bakery_version: int | None) -> Any:
        connection = await self.log_in()
        try:
            urls = client.OfferURLs(offer_urls=[OFFER_URL], bakery_version=bakery_version)
            reply = await client.ApplicationOffersFacade.from_connection(connection).GetConsumeDetails(offer_urls=urls)
        finally:
            await connection.close()
        assert reply.results[0].error is None, reply.results[0].error
        return reply.results[0]


async def login_names_only_the_gateway(scene: Scene) -> None:
    connection = await scene.log_in()
    await connection.close()
    servers = [f"{server['value']}:{server['port']}" for node in connection.info["servers"] for server in node]
    assert servers == [ADVERTISED], servers
    assert connection.info["user-info"]["identity"] == "user-alice"


async def controller_connect_works_and_keeps_to_the_gateway(scene: Scene) -> None:
    """This is how `Model.consume` reaches another controller. Shown the controller model, it would switch endpoints."""
    controller = Controller()
    await controller.connect(
        endpoint=scene.endpoint, username="alice", password="alice-password", cacert=scene.gateway_ca
    )
    try:
        assert await controller.list_models() == []
        assert (controller.connection().endpoint, controller.connection().endpoints) == (scene.endpoint, None)
        details = await controller.get_consume_details(OFFER_URL)
    finally:
        await controller.disconnect()
    assert details.external_controller.addrs == [ADVERTISED]
    check_macaroon(scene, details, version=1)


async def a_wrong_password_gets_the_controllers_own_error(scene: Scene) -> None:
    try:
        await (await scene.log_in("wrong")).close()
    except JujuAPIError as error:
        assert (error.error_code, error.message) == ("unauthorized access", "invalid entity name or password")
    else:
        raise AssertionError("the login succeeded")


async def consume_details_name_the_gateway(scene: Scene) -> None:
    details = await scene.consume_details(None)
    assert details.offer.offer_uuid == scene.offer_uuid
    assert details.external_controller.addrs == [ADVERTISED]
    assert details.external_controller.ca_cert == scene.gateway_ca


async def a_v1_macaroon_holds_a_grant_and_still_verifies(scene: Scene) -> None:
    check_macaroon(scene, await scene.consume_details(None), version=1)


async def a_v2_macaroon_holds_a_grant_and_still_verifies(scene: Scene) -> None:
    check_macaroon(scene, await scene.consume_details(3), version=2)


def check_macaroon(scene: Scene, details: Any, version: int) -> None:
    macaroon = Macaroon.deserialize(json.dumps(details.macaroon.unknown_fields), JsonSerializer())
    assert macaroon.version == version
    conditions = [caveat.caveat_id_bytes.decode() for caveat in macaroon.first_party_caveats()]
    assert "declared username alice" in conditions
    declared, key, token = conditions[-1].split(" ")
    assert (declared, token.count(".")) == ("declared", 2) and key.startswith("cmr-gateway-")

    verifier = Verifier()
    verifier.satisfy_general(lambda _: True)
    assert verifier.verify(macaroon, scene.root_key)


@contextmanager
def running(*command: str | Path) -> Iterator[IO[str]]:
    """Yields a process's output. A process that hangs is killed, which ends that output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        watchdog = threading.Timer(PATIENCE_SECONDS * 10, process.kill)
        watchdog.start()
        try:
            assert process.stdout
            yield process.stdout
        finally:
            watchdog.cancel()
            process.kill()


def start(binary: str, stack: ExitStack) -> Scene:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    offerer = stack.enter_context(
        running(binary, "sim", "offerer", "--dir", folder, "--listen=127.0.0.1:0", "--lists=10.10.0.5:17070")
    )
    address = offerer.readline().removeprefix("listening ").strip()
    identity = json.loads((folder / "identity.json").read_text())
    config = folder / "cmr-gateway.toml"
    config.write_text(f"""
        [admin]
        listen = "127.0.0.2:0"

        [controllers.prod]
        uuid = "{identity["uuid"]}"
        addresses = ["{address}"]
        ca_cert = "ca.pem"
        advertise = ["{ADVERTISED}"]
        listen = "127.0.0.1:0"
        user_logins = true
    """)
    subprocess.run([binary, "init", "--config", config], check=True, stdout=subprocess.DEVNULL)
    os.environ["RUNTIME_DIRECTORY"] = str(folder)
    log = stack.enter_context(running(binary, "run", "--config", config, "--log-format", "json"))
    lines = map(json.loads, log)
    endpoint = next(line["address"] for line in lines if line.get("role") == "controller")
    # A user's login lists addresses only under a name of the gateway's, and the port is known only now.
    with config.open("a") as file:
        file.write(f'aliases = ["{endpoint}"]\n')
    next(line for line in lines if line["message"] == "ready")
    subprocess.run([binary, "reload"], check=True)
    return Scene(
        endpoint=endpoint,
        gateway_ca=(folder / "keys/ca.pem").read_text(),
        offer_uuid=(folder / "pg.uuid").read_text().strip(),
        root_key=identity["root_key"],
    )


def main(binary: str) -> int:
    tests = [
        login_names_only_the_gateway,
        controller_connect_works_and_keeps_to_the_gateway,
        a_wrong_password_gets_the_controllers_own_error,
        consume_details_name_the_gateway,
        a_v1_macaroon_holds_a_grant_and_still_verifies,
        a_v2_macaroon_holds_a_grant_and_still_verifies,
    ]
    failed = 0
    with ExitStack() as stack:
        scene = start(binary, stack)
        for test in tests:
            try:
                asyncio.run(asyncio.wait_for(test(scene), PATIENCE_SECONDS))
                print(f"ok    {test.__name__}")
            except Exception:  # noqa: BLE001 - whatever goes wrong fails this test alone
                failed += 1
                print(f"FAIL  {test.__name__}\n{traceback.format_exc()}")
    print(f"{len(tests) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
