"""Every unit comes to enforce the same revocations, and only an undo lifts one."""

import json
from pathlib import Path

import ledger
import pytest
from conftest import BINARY, eventually, fails, is_blocked, refusals, script
from ops import testing

ACTIVE = testing.ActiveStatus()
HERE = Path(__file__).parent
A, B, C = "ab" * 16, "cd" * 16, "ef" * 16


def enforces(unit, **subject):
    query = "&".join(f"{key}={value}" for key, value in subject.items())
    answer = unit.systemd.run(["curl", "--silent", "--noproxy", "*", f"http://127.0.0.1:17080/v1/access?{query}"], "")
    return bool(json.loads(answer.stdout)["revocations"])


def agree(app, revoked=(), free=()):
    """Also that further hooks change nothing, and that no unit has a problem."""
    app.settle()
    for _ in range(2):
        for unit in app.units:
            eventually(lambda unit=unit: all(enforces(unit, id=id) == (id in revoked) for id in (*revoked, *free)))
        app.everywhere("update_status")
    assert len({unit.gateway()["trust"]["revocations_digest"] for unit in app.units}) == 1
    assert [unit.machine.program.status().problems for unit in app.units] == [[]] * len(app.units)
    return True


def test_an_undo_reaches_every_unit_and_the_audit_trail_names_the_action(app, unit, grant):
    other = app.add_unit(1)
    id = grant(unit, label="shop")[0]["id"]
    reloads = unit.systemd.reloads
    results = app.action(unit, "revoke", label="shop")
    assert enforces(unit, id=id) and not enforces(other, id=id)
    assert results["unconfirmed"] == "cmr-gateway/1" and "Not confirmed on cmr-gateway/1" in results["message"]
    assert agree(app, revoked=[id]) and unit.systemd.reloads == reloads

    app.action(other, "revoke", label="shop", undo=True)
    assert not enforces(other, id=id) and agree(app, free=[id])
    for each in app.units:
        assert each.audited("revoked", id, r"revoke action \d+ on cmr-gateway/0") == 1
        assert each.audited("revocation lifted", id, r"revoke action \d+ on cmr-gateway/1") == 1
    assert json.loads(other.file(f"issued/{id}.json"))["issuer"].startswith("grant action ")


def test_a_unit_that_was_down_and_a_new_one_catch_up_under_a_new_leader(app, unit):
    other = app.add_unit(1)
    for id in (A, B):
        app.action(unit, "revoke", id=id)
    app.settle()
    other.systemd.stop()
    for params in ({"id": A, "undo": True}, {"id": B, "undo": True}, {"id": B}, {"id": C}):
        app.action(unit, "revoke", **params)

    # It boots from its stale files, and leads before it has heard anything.
    other.systemd.start()
    eventually(other.machine.program.status)
    assert enforces(other, id=A) and not enforces(other, id=C)
    app.lose(unit)
    assert other.status == ACTIVE
    app.add_unit(2)
    assert agree(app, revoked=[B, C], free=[A])


def test_a_stale_or_lost_access_file_changes_nothing(app, unit):
    file = unit.machine.folder / "access.toml"
    app.action(unit, "revoke", id=A)
    revoking = file.read_text()
    app.action(unit, "revoke", id=A, undo=True)
    lifting = file.read_text()
    file.write_text(revoking)
    eventually(lambda: enforces(unit, id=A))
    app.everywhere("update_status")
    assert agree(app, free=[A])

    app.action(unit, "revoke", id=A)
    for stale in (lifting, "version = 1\n"):
        file.write_text(stale)
        eventually(lambda: unit.gateway()["access"]["missing"])
        app.everywhere("update_status")
        assert unit.status == ACTIVE and enforces(unit, id=A)


def test_what_only_one_gateway_remembers_is_shared_and_can_be_undone_elsewhere(app, unit):
    other = app.add_unit(1)
    other.machine.program.must("revoke", f"--id={A}")
    (other.machine.folder / "access.toml").write_text(f'revoked_ids = ["{B}", "not an id"]')
    eventually(lambda: B in other.file("state/access.json"))
    (other.machine.folder / "access.toml").unlink()
    app.everywhere("update_status")
    assert agree(app, revoked=[A, B])
    for id in (A, B):
        app.action(unit, "revoke", id=id, undo=True)
    assert agree(app, free=[A, B])


def test_a_revocation_in_config_holds_beside_a_mistake_and_until_it_is_undone(app, unit, world):
    listing = f'revoked_ids = ["{A}"]\n'
    app.configure(config=listing + world.config(more="auht = 1"))
    assert is_blocked(unit, "auht") and agree(app, revoked=[A])
    app.configure(config=listing + world.config())
    with fails("config revokes that too"):
        app.action(unit, "revoke", id=A, undo=True)
    app.action(unit, "revoke", id=B)
    app.action(unit, "revoke", id=B, undo=True)

    app.configure(config=world.config())
    other = app.add_unit(1)
    assert agree(app, revoked=[A], free=[B])

    # The other unit still has the configuration that lists it when it hears of the undo.
    app.configure(config=listing + world.config())
    app.config = {"config": world.config()}
    app.action(unit, "revoke", id=A, undo=True)
    assert agree(app, free=[A]) and other.status == ACTIVE
    app.configure(config=listing + world.config())
    assert agree(app, revoked=[A])


def test_a_revocation_needs_no_configuration_that_loads(app, unit, world):
    inline = world.config()
    files = app.add_secret({"ca-pem": (world.prod / "ca.pem").read_text()})
    app.configure(config=inline[: inline.index("ca_cert")] + 'ca_cert = "files/ca.pem"\n', files=files)
    (unit.machine.folder / "files/ca.pem").unlink()
    app.configure(config="[unfinished")
    app.action(unit, "revoke", id=A)
    assert enforces(unit, id=A) and is_blocked(unit, "not TOML")
    app.action(unit, "revoke", id=A, undo=True)
    assert not enforces(unit, id=A)


def test_a_revoked_user_goes_with_the_controller_and_not_with_its_name(app, unit, world):
    ours, theirs = world.uuid, "0ffe0ffe-0000-4000-8000-00000000000b"
    app.action(unit, "revoke", user="bob", controller="prod")
    app.configure(config=world.config().replace(ours, theirs))
    assert enforces(unit, user="bob", controller=ours) and unit.gateway()["access"]["missing"] == 0
    app.configure(config=world.config())
    assert agree(app) and not enforces(unit, user="bob", controller=theirs)


def test_replace_revokes_the_last_grant_of_those_terms(app, unit, world, grant):
    other = app.add_unit(1)
    old, old_offer = grant(unit, label="shop")
    app.settle()
    for params in ({}, {"label": "shop", "user": "admin"}):
        with fails("no grant has this label"):
            grant(other, replace=True, **params)
    new, offer = grant(other, label="shop", replace=True)
    assert (new["revoked"], new["unconfirmed"]) == (old["id"], "cmr-gateway/0")
    assert agree(app, revoked=[old["id"]], free=[new["id"]]) and grant(unit, label="shop")[0]["id"] == new["id"]
    world.consume(offer, unit).receives()
    world.consume(old_offer, unit)
    eventually(lambda: refusals(unit, "revoked_grant"))


@pytest.fixture
def released(app, unit, world):
    """A unit as the charm of release 0.1 left it, with a stale file. `ledger-1.txt` is what that charm wrote."""
    unit.systemd.stop()
    (unit.machine.folder / "state/access.json").unlink(missing_ok=True)
    (unit.machine.folder / "access.toml").write_text(f'version = 1\nrevoked_ids = ["{A}", "{B}"]\n')
    app.bag["ledger"] = (HERE / "ledger-1.txt").read_text().strip()
    return ledger.unpack(app.bag["ledger"])


def test_what_the_last_release_stored_opens_whole(app, unit, world, released, capsys):
    stored, keys = app.bag["ledger"], app.reveal(app.bag["keys-secret"])
    uuid = next(key.split("/")[1] for key in released["entries"] if key.startswith("user/"))
    second = world.config(port=17071, name="old").replace(world.uuid, uuid).replace("gw.test", "old.test")
    app.config = {"config": world.config(more=second[second.index("[controllers") :])}
    app.everywhere("upgrade_charm")
    assert released["version"] == 1 and (app.bag["ledger"], app.reveal(app.bag["keys-secret"])) == (stored, keys)
    assert [enforces(unit, id=id) for id in (A, B, C)] == [True, False, True]
    assert [enforces(unit, user=user, controller=uuid) for user in ("bob", "eve")] == [True, False]
    app.action(unit, "credentials", json=True)
    assert {row["label"] for row in json.loads(capsys.readouterr().out)["credentials"]} == {"shop", "old shop"}

    app.action(unit, "revoke", id=A, undo=True)
    app.action(unit, "revoke", id=B)
    upgraded = ledger.unpack(app.bag["ledger"])
    kept = {key: entry for key, entry in released["entries"].items() if not key.startswith(("id/", "user/"))}
    assert upgraded["version"] == 2 and len(kept) == 4 and kept.items() <= upgraded["entries"].items()

    app.configure(config=world.config())
    other = app.add_unit(1)
    assert agree(app, revoked=[B, C], free=[A]) and enforces(other, user="bob", controller=uuid)


def test_a_binary_from_before_undo_keeps_its_files_and_blocks_the_unit(app, unit, released, folder):
    old = script(folder / "old", f'[ "$2" = --help ] || exec {BINARY} "$@"')
    unit.machine.program.binary.write_bytes(old.read_bytes())
    before = unit.file("access.toml")
    app.attach(old)
    assert is_blocked(unit, "needs cmr-gateway 0.2.0") and unit.file("access.toml") == before
    with fails("needs cmr-gateway 0.2.0"):
        app.action(unit, "revoke", id=B)

    app.attach(BINARY)
    assert agree(app, revoked=[A, C], free=[B])
    app.attach(old)
    assert is_blocked(unit, "the new resource is not in use")
    app.action(unit, "revoke", id=B)
    assert enforces(unit, id=B)
