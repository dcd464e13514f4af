"""What the charm makes of `status --json`."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Literal

import ops

from problems import Pending, Problem

Port = tuple[Literal["tcp", "udp"], int]


@dataclass(frozen=True)
class Status:
    version: str
    problems: list[str]
    reloads: int
    reload_error: str | None
    missing_revocations: int
    active_key_id: str
    ports: frozenset[Port]
    scrape_target: str


def read(answer: dict[str, Any]) -> Status | None:
    """None if the gateway did not answer."""
    gateway = answer["gateways"][0]
    if (document := gateway["status"]) is None:
        return None
    listeners, reload = document["listeners"], document["reload"]
    admin = next(listener["address"] for listener in listeners if listener["role"] == "admin")
    return Status(
        version=document["version"],
        problems=gateway["problems"],
        reloads=reload["attempts_total"],
        reload_error=reload["error"],
        # A gateway that is too old for this charm has neither, and its unit must still say so.
        missing_revocations=document.get("access", {}).get("missing", 0),
        active_key_id=(document.get("trust") or {}).get("active_key_id", ""),
        ports=ports(listeners),
        scrape_target=scrape_target(admin),
    )


def unit_status(problems: list[Problem], status: Status | None) -> ops.StatusBase:
    """What the operator must mend comes before what will come by itself."""
    blocking = [str(problem) for problem in problems if not isinstance(problem, Pending)]
    if blocking := blocking + (status.problems if status else []):
        return ops.BlockedStatus(" ".join(blocking[0].split()))
    if problems:
        return ops.WaitingStatus(str(problems[0]))
    return ops.ActiveStatus() if status else ops.BlockedStatus("the gateway does not answer")


def ports(listeners: list[dict[str, str]]) -> frozenset[Port]:
    """The ports that `juju expose` should open. The admin listener speaks plain HTTP, so it is not one."""
    found: set[Port] = set()
    for listener in listeners:
        ip, port = _socket(listener["address"])
        if listener["role"] != "admin" and not ip.is_loopback:
            found.add(("tcp", port))
            if listener["role"] == "dns":
                found.add(("udp", port))
    return frozenset(found)


def scrape_target(admin: str) -> str:
    """The agent that scrapes is on the same machine."""
    ip, port = _socket(admin)
    return f"127.0.0.1:{port}" if ip.is_unspecified else admin


def _socket(address: str) -> tuple[IPv4Address | IPv6Address, int]:
    host, _, port = address.rpartition(":")
    return ip_address(host.strip("[]")), int(port)
