"""Each action, on one unit. Those that need a second are in test_two_units.py."""

import json

from conftest import eventually, fails, is_blocked, refusals
from ops import testing

HUB = """
[hub]
listen = "0.0.0.0:17443"
advertise = ["10.20.0.10:17443"]
sites.dc1.ports = { staging = "0.0.0.0:17073" }

[exports.db]
hosts = ["10.20.0.1"]
ports = [5432]
advertise = ["10.20.0.10:17071"]
listen = "0.0.0.0:17071"
"""


def test_actions_fail_while_there_is_no_gateway(app):
    unit = app.add_unit(0)
    for name in ("invite", "revoke", "credentials", "doctor", "rotate-key"):
        with fails("this unit is not serving: config is empty"):
            app.action(unit, name)


def test_a_labelled_grant_is_issued_again_only_if_forced_or_revoked(app, unit, grant):
    first, offer = grant(unit, label="--shop")
    assert first.keys() == {"id", "secret"} and json.loads(offer)["external-controller"]["addrs"] == ["gw.test:17070"]
    assert grant(unit, label="--shop")[0] == first
    forced = grant(unit, label="--shop", force=True)[0]
    app.action(unit, "revoke", id=forced["id"][:12])
    ids = [first["id"], forced["id"], *(grant(unit, **params)[0]["id"] for params in ({"label": "--shop"}, {}, {}))]
    assert len(set(ids)) == 5


def test_a_failed_grant_makes_no_secret(app, unit, grant):
    logins = {
        "cannot read the `login` secret": "secret:" + "0" * 20,
        "needs the keys username and password": app.add_secret({"password": "admin-password"}),
        "refused the login of admin.*; check the `login` secret$": app.add_secret(
            {"username": "admin", "password": "mistyped"}
        ),
        "must each be one line": app.add_secret({"username": "admin", "password": "one\ntwo"}),
        "for the `login` secret's username": app.add_secret({"username": "two words", "password": "mistyped"}),
    }
    secrets = set(app.secrets)
    for words, login in logins.items():
        with fails(words):
            grant(unit, login=login)
    with fails("has no endpoint"):
        grant(unit, endpoints="absent, other")
    assert set(app.secrets) == secrets and "mistyped" not in "".join(app.visible)


def test_invitations_for_a_site_and_an_export(app, unit, world, monkeypatch):
    # The site never links, so there is no health to wait for.
    monkeypatch.setattr("machine.HEALTH_SECONDS", 0)
    app.configure(config=world.config(more=HUB))
    assert unit.ports == {("tcp", port) for port in (17070, 17071, 17073, 17443)}
    site = app.action(unit, "invite", site="dc1", label="dc1")
    assert json.loads(app.reveal(site["secret"])["credential"])["site"] == "dc1"
    assert app.action(unit, "invite", site="dc1", label="dc1") == site
    with fails("has no site dc2"):
        app.action(unit, "invite", site="dc2")
    with fails("give one of site and export"):
        app.action(unit, "invite")

    invitation = app.reveal(app.action(unit, "invite", export="db")["secret"])["credential"]
    importer = """
[importer]
listen = "0.0.0.0:17072"
allow_from = ["10.20.0.0/24"]
dns_listen = "10.20.0.10:5353"
[imports.db]
invitation = "files/db.invite"
"""
    unit.systemd.has_mirror = False
    app.configure(config=world.config(more=HUB + importer), files=app.add_secret({"db-invite": invitation}))
    assert is_blocked(unit, "an importer needs nftables and iproute2, which apt cannot install: E: Unable")
    unit.systemd.has_mirror, unit.systemd.has_routes = True, False
    app.everywhere("update_status")
    assert {("tcp", 5353), ("udp", 5353)} < unit.ports, unit.status
    assert unit.systemd.has_routes and (unit.machine.root / "usr/bin/nft").exists()


def test_a_revoked_user_stays_out_of_a_renamed_controller_until_it_is_undone(app, unit, world, grant):
    _, offer = grant(unit)
    app.action(unit, "revoke", user="Alice", controller="prod")
    app.configure(config=world.config(name="east"))
    consumer = world.consume(offer, unit)
    eventually(lambda: refusals(unit, "revoked_user"))

    app.action(unit, "revoke", user="alice", controller="east", undo=True)
    consumer.receives()
    app.action(unit, "revoke", user="alice@local", controller="east")
    assert '"alice"' in unit.file("access.toml")


def test_a_revocation_that_does_nothing_fails(app, unit):
    for words, params in {
        "give one of": {},
        "give the user's controller": {"user": "bob"},
        "no credential has that label": {"label": "shop"},
        "`id` takes .* hexadecimal digits": {"id": "xy"},
        "is not revoked": {"id": "ab" * 16, "undo": True},
    }.items():
        with fails(words):
            app.action(unit, "revoke", **params)
    assert "ledger" not in app.bag


def test_admit_takes_the_claims_of_a_macaroon_that_was_never_seen(app, unit, world):
    claims = {
        name: (world.prod / file).read_text().strip()
        for name, file in (("model", "pg.model-uuid"), ("offer", "pg.uuid"))
    }
    app.action(unit, "admit", fingerprints="cd" * 16, controller="prod", user="alice", **claims)
    (unit.machine.folder / "access.toml").unlink()
    app.everywhere("update_status")
    assert "cd" * 16 in unit.file("access.toml") and unit.status == testing.ActiveStatus()


def test_doctor_prints_its_findings_and_fails_on_a_problem(app, unit, world, capsys):
    app.action(unit, "doctor", json=True)
    assert json.loads(capsys.readouterr().out)["healthy"] is True
    world.processes[0].stop()
    with fails("doctor found a problem"):
        app.action(unit, "doctor")
    assert "10.20.0.1:17070" in capsys.readouterr().out
