"""Two units, with relations running through both."""

import json
import shutil
import subprocess

import ledger
import pytest
from conftest import BINARY, eventually, fails, refusals
from ops import testing

import access

ACTIVE = testing.ActiveStatus()


def listed(app, unit, capsys):
    capsys.readouterr()
    app.action(unit, "credentials", json=True)
    return {row["label"]: row["revoked"] for row in json.loads(capsys.readouterr().out)["credentials"]}


def test_from_install_to_a_new_leader(app, world, grant, capsys):
    first, second = app.add_unit(0), app.add_unit(1)
    assert all("config is empty" in unit.status.message for unit in app.units)

    misspelt = world.config(more='auht = "enforce"')
    mistake = testing.BlockedStatus("config line 10: controllers.prod.auht: unknown key; did you mean `auth`?")
    app.configure(config=misspelt)
    assert first.status == mistake
    assert not first.systemd.is_active() and not second.systemd.is_active()

    app.configure(config=world.config())
    assert [(unit.status, unit.ports) for unit in app.units] == [(ACTIVE, {("tcp", 17070)})] * 2
    assert first.gateway()["gateway_id"] == second.gateway()["gateway_id"]

    # Each unit's grant works on the other.
    (shop_results, shop_offer), (_, billing_offer) = grant(first, label="shop"), grant(second, label="billing")
    app.settle()
    shop, billing = world.consume(shop_offer, second), world.consume(billing_offer, first)
    shop.receives()
    billing.receives()
    assert listed(app, first, capsys) == listed(app, second, capsys) == {"shop": False, "billing": False}
    shop_logins = shop.counts()["logins"]

    before = [(unit.systemd.reloads, dict(unit.bag)) for unit in app.units], dict(app.bag), len(app.secrets)
    app.configure(config=world.config())
    app.attach(app.resource)
    assert grant(second, label="shop")[0] == shop_results
    assert ([(unit.systemd.reloads, unit.bag) for unit in app.units], app.bag, len(app.secrets)) == before

    # The old configuration serves on, and takes a revocation from the unit that does not lead.
    app.configure(config=misspelt)
    assert [unit.status for unit in app.units] == [mistake] * 2
    billing.receives()
    app.action(second, "revoke", label="billing")
    app.settle()
    eventually(lambda: refusals(first, "revoked_grant"))
    assert "ledger" not in second.bag

    app.configure(config=world.config(more="user_logins = true"))
    assert [unit.status for unit in app.units] == [ACTIVE] * 2
    app.lose(first)
    replacement = app.add_unit(2)
    assert (app.leader, replacement.status) == (second, ACTIVE)
    assert listed(app, replacement, capsys) == {"shop": False, "billing": True}
    eventually(lambda: refusals(replacement, "revoked_grant"))
    world.consume(shop_offer, replacement).receives()
    assert grant(second, label="shop")[0] == shop_results

    shop.receives()
    assert (shop.counts()["logins"], shop.counts()["restarts"], second.systemd.starts) == (shop_logins, 0, 1)
    assert billing.counts()["terminations"] == billing.counts()["losses"] == 0

    commands = [word for unit in (first, second) for command in unit.systemd.commands for word in command]
    public = "\n".join([*app.visible, *commands, str(ledger.decode(app.bag["ledger"])), *app.bag.values()])
    macaroon = json.loads(shop_offer)["macaroon"]
    for secret in ("admin-password", "PRIVATE KEY", macaroon.get("s64") or macaroon["signature"], "eyJ"):
        assert secret not in public


def test_a_revocation_outlives_its_unit_and_a_leader_that_never_heard_of_it(app, unit):
    other, id = app.add_unit(1), "ab" * 16
    app.leader = None
    app.action(other, "revoke", id=id)
    app.settle()
    assert id in unit.file("access.toml") and "ledger" not in app.bag

    app.lose(other)
    app.leader = unit
    app.hook(unit, "leader_elected")
    assert access.revoked(access.changes_in(ledger.under(ledger.decode(app.bag["ledger"])))) == {access.Subject(id)}


def test_revocations_at_once_on_both_units_are_both_kept(app, unit):
    other = app.add_unit(1)
    shared, app.bag = app.bag, dict(app.bag)
    app.action(unit, "revoke", id="ab" * 16)
    # The other unit's action began before the leader's ended.
    written, app.bag = app.bag, shared
    app.action(other, "revoke", user="bob", controller="prod")
    app.bag = written
    app.settle()
    assert unit.file("access.toml") == other.file("access.toml")
    assert "ab" * 16 in other.file("access.toml") and '"bob"' in unit.file("access.toml")


def test_a_key_signs_only_once_every_unit_has_it(app, unit, world, grant):
    other = app.add_unit(1)
    _, old_offer = grant(unit)
    with pytest.raises(testing.ActionFailed, match="run this on cmr-gateway/leader"):
        app.action(other, "rotate-key")

    assert app.action(unit, "rotate-key")["message"].startswith("Added a key")
    assert app.action(unit, "rotate-key")["message"].startswith("A key is already waiting")
    with pytest.raises(testing.ActionFailed, match="has not reached cmr-gateway/1"):
        app.action(unit, "rotate-key", activate=True)
    app.settle()
    results = app.action(unit, "rotate-key", activate=True)
    assert results["message"].startswith("The newest key now signs.") and results["unconfirmed"] == "cmr-gateway/1"

    # The other unit has yet to hear of the second step.
    world.consume(grant(unit)[1], other).receives()
    app.settle()
    world.consume(old_offer, other).receives()
    assert json.loads(other.file("keys/keys.json"))["active"] == 2


def test_a_retired_key_keeps_the_grants_that_any_unit_knows(app, unit, world, grant, folder, capsys, monkeypatch):
    other = app.add_unit(1)
    (shop, shop_offer), (gone, _) = grant(unit, label="shop"), grant(unit, label="gone")
    app.action(unit, "revoke", label="gone")
    # Two grants that no action made, of which the other unit sees one.
    shutil.copytree(unit.machine.folder, folder / "elsewhere", ignore=shutil.ignore_patterns("state"))
    login = ["--login=admin", f"--password-file={world.prod}/admin-password"]
    for name in ("seen", "unknown"):
        command = [BINARY, "grant", "prod:admin/db.pg", "-o", name, f"--label={name}", *login]
        subprocess.run(command, cwd=folder / "elsewhere", check=True, capture_output=True)
    seen_offer, unknown_offer = ((folder / "elsewhere" / name).read_text() for name in ("seen", "unknown"))
    world.consume(seen_offer, other).receives()
    unit.machine.program.must("token", "--label=scraper")

    with fails("signing-1.key .* signs"):
        app.action(unit, "rotate-key", retire=1, confirm=True)
    app.action(unit, "rotate-key")
    app.settle()
    app.action(unit, "rotate-key", activate=True)
    with fails("has not reached cmr-gateway/1"):
        app.action(unit, "rotate-key", retire=1, confirm=True)
    app.settle()

    keys = app.reveal(app.bag["keys-secret"])
    for words, params in {
        "has no signing-7.key": {"retire": 7, "confirm": True},
        "give one of": {"retire": 1, "activate": True},
        "confirm goes with retire": {"confirm": True},
        "pass confirm=true": {"retire": 1},
    }.items():
        with fails(words):
            app.action(unit, "rotate-key", **params)
    listing = capsys.readouterr().out
    assert f"Keeps working: grant {shop['id']}" in listing and "Stops: admin token" in listing
    assert "2 grants will keep working" in listing and gone["id"] not in listing
    with monkeypatch.context() as patch, fails("a Juju secret holds"):
        patch.setattr("replicas.MAX_SECRET_BYTES", sum(len(text) for text in keys.values()) * 4 // 3 + 20)
        app.action(unit, "rotate-key", retire=1, confirm=True)
    assert app.reveal(app.bag["keys-secret"]) == keys

    assert app.action(unit, "rotate-key", retire=1, confirm=True)["unconfirmed"] == "cmr-gateway/1"
    app.settle()
    assert app.action(unit, "rotate-key", retire=1) == {"message": "Key 1 is already retired."}
    for each in app.units:
        assert each.status == ACTIVE and len(each.gateway()["trust"]["key_ids"]) == 1 and "seen" not in each.bag
        assert each.audited("key retired", r"rotate-key action \d+ on cmr-gateway/0") == 1
    world.consume(shop_offer, other).receives()
    world.consume(seen_offer, unit).receives()
    assert not unit.gateway()["refusal_counts"]
    refused = world.consume(unknown_offer, unit)
    eventually(lambda: unit.gateway()["refusal_counts"])
    assert not refused.lines("received")


def test_an_admission_reaches_the_other_unit(app, unit, world, capsys):
    other = app.add_unit(1)
    app.configure(config=world.config(more='auth = "observe"\nallow_from = ["10.20.0.0/24"]'))
    offer = json.loads((world.prod / "pg.offer").read_text())
    offer["external-controller"] |= {"addrs": ["gw.test:17070"], "ca-cert": unit.file("keys/ca.pem")}
    world.consume(json.dumps(offer), other).receives()
    fingerprint = other.gateway()["controllers"][0]["traffic"]["unadmitted"][0]["fingerprint"]
    app.action(other, "doctor")
    assert fingerprint in capsys.readouterr().out

    with pytest.raises(testing.ActionFailed, match="no gateway lists"):
        app.action(unit, "admit", fingerprints=fingerprint)
    app.action(other, "admit", fingerprints=fingerprint, label="old shop")
    app.configure(config=world.config())
    world.consume(json.dumps(offer), unit).receives()
    assert listed(app, unit, capsys) == {"old shop": False}


def test_a_removed_unit_takes_its_keys_off_the_machine(app, unit):
    other = app.add_unit(1)
    app.remove(other)
    assert not other.machine.folder.exists() and not (other.machine.root / "var/lib/cmr-gateway").exists()
    assert unit.status == ACTIVE
    app.remove(unit)
    assert "PRIVATE KEY" in unit.file("keys/ca.key")


def test_the_keys_stay_when_the_application_goes(app, unit):
    other = app.add_unit(1)
    app.remove(unit, other)
    assert all("PRIVATE KEY" in each.file("keys/ca.key") for each in (unit, other))


def test_the_keys_stay_if_no_other_unit_has_them_yet(app, unit):
    app.resource = None
    keyless = app.add_unit(1)
    app.remove(unit)
    assert "PRIVATE KEY" in unit.file("keys/ca.key") and keyless.machine.program.keys() == {}
