"""The functions that know nothing of Juju or systemd."""

import itertools
import json
import uuid

import configuration
import cos
import ledger
import pytest
import replicas
import tenants
import turns
from problems import Problem
from tenants import Tenant
from turns import TURN_SECONDS, Turn

import access
import status
from access import Change, Subject

UUID = "0ffe0ffe-0000-4000-8000-00000000000b"


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (" \n", "config is empty"),
        ("cmr-gateway.toml", "put @ in front"),
        ("version = 1\n[admin", "config line 2: this is not TOML"),
        ('admin.listen = "127.0.0.1:0"', "port 0 in admin.listen"),
        ('admin.replicas = ["gw-1"]', "config sets admin.replicas"),
        *(
            (f'{key} = "/srv/x"', f"config sets {key}")
            for key in ("keys_dir", "state_dir", "issued_dir", "access_file")
        ),
    ],
)
def test_an_option_that_the_charm_cannot_use(option, words):
    with pytest.raises(Problem, match=words):
        configuration.render(option)


def test_the_option_is_kept_as_it_was_typed():
    text = '# Ours\r\nkeys_dir = "keys"\r\n[admin]\r\n'
    assert configuration.render("\ufeff" + text) == configuration.ADDED_LINE + text
    assert configuration.render('access_file = "access.toml"\n' + text) == 'access_file = "access.toml"\n' + text


def test_a_mistake_has_the_options_line():
    errors = [{"file": "/tmp/x/cmr-gateway.toml", "line": 3, "key": "a", "message": "bad", "remedy": "mend it"}] * 2
    assert configuration.first_mistake("", errors[:1]) == "config line 3: a: bad; mend it"
    assert (
        configuration.first_mistake(configuration.ADDED_LINE, errors) == "config line 2: a: bad; mend it (and 1 more)"
    )


def revoked(*ledgers):
    return {subject.name for subject in access.revoked(access.changes_in(ledger.under(ledger.merge(*ledgers))))}


def version_1(entries):
    return ledger.decode(ledger.pack({"version": 1, "entries": entries}))


def test_units_agree_whatever_the_order_of_changes():
    changes = [
        *(Change("revoked", Subject(id), "ann", "1") for id in "ab"),
        *(Change("lifted", Subject(id), "ann", "2", ("1",)) for id in "ab"),
        # Its unit's clock is behind.
        Change("revoked", Subject("b"), "ann", "0"),
    ]
    for order in itertools.permutations(ledger.adopt({}, access.values_of([change])) for change in changes):
        assert revoked(*order) == {"b"}


def test_units_that_are_yet_to_be_refreshed_are_understood():
    first, lifted, again = (version_1({"id/a": entry}) for entry in ([1, ""], [2, None], [3, ""]))
    assert [revoked(first), revoked(lifted, first), revoked(again, lifted, first)] == [{"a"}, set(), {"a"}]
    assert revoked(version_1({f"user/{UUID}/user-bob": [1, ""]})) == {"bob", "user-bob"}
    assert revoked(version_1({f"user/{UUID}/user-bob": [2, None], f"user/{UUID}/bob": [1, ""]})) == {"bob"}


def test_ten_thousand_revocations_take_under_a_megabyte():
    by, at = "revoke action {} on cmr-gateway/0", "2026-01-31T12:00:00.{:06}Z"
    changes = [Change("revoked", Subject(uuid.uuid4().hex), by.format(n), at.format(n)) for n in range(10_000)]
    assert len(ledger.encode(ledger.adopt({}, access.values_of(changes)))) < 1_000_000


def test_a_secret_holds_the_digests_of_sixteen_thousand_grants():
    def keys(count):
        return {"keys.json": json.dumps({"changes": [{"kept": ["0" * 32] * count}]}, indent=2), "ca.pem": "x" * 4000}

    replicas.check_size(keys(16_000))
    with pytest.raises(Problem, match="a Juju secret holds 1,000,000"):
        replicas.check_size(keys(17_100))


def test_ten_thousand_records_take_under_two_megabytes():
    values = {}
    for number in range(10_000):
        id = uuid.uuid4().hex
        record = {"version": 1, "id": id, "kind": "grant", "label": f"shop {number}", "offer": str(uuid.uuid4())}
        values[f"issued/{id}.json"] = json.dumps(record, indent=2)
        values[f"secret/{uuid.uuid4().hex}"] = json.dumps({"id": id, "secret": uuid.uuid4().hex[:20], "owner": "gw"})
    entries = ledger.change({}, values)
    assert len(ledger.encode(entries)) < 2_000_000 and ledger.decode(ledger.encode(entries)) == entries


def test_a_newer_charms_ledger_is_not_taken_for_an_empty_one(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "VERSION", ledger.VERSION + 1)
        text = ledger.encode(ledger.change({}, {"issued/a": "{}"}))
    with pytest.raises(Problem, match="newer charm"):
        ledger.decode(text)


def test_an_access_file_as_people_write_it():
    users = {"revoked_users": ["Bob@local", "user-eve", "user-ann@local", "two words", 7], "admitted": [1, {}]}
    file = {"revoked_ids": " AB ", "controllers": {"prod": users}, "access_changes": [{"id": "cd"}, "x"]}
    values = access.from_file({}, file, {"prod": UUID}, "ann", "1")
    expected = {Subject("ab"), *(Subject(user, UUID) for user in ("bob", "eve", "user-eve", "user-ann"))}
    assert access.revoked(access.changes_in(values)) == expected and not access.admissions(file, {"prod": UUID})
    written = configuration.parse(access.render(values, f'controllers.east.uuid = "{UUID.upper()}"'))
    assert access.listed(written, {"east": UUID}) == expected


def test_ports_leave_out_loopback_and_the_admin_listener():
    sockets = {"admin": "0.0.0.0:1", "controller": "[::]:2", "service": "[::1]:3", "hub": "127.0.0.2:4"}
    assert status.ports([{"role": role, "address": address} for role, address in sockets.items()]) == {("tcp", 2)}
    assert [status.scrape_target(admin) for admin in ("[::]:1", "[::1]:1")] == ["127.0.0.1:1", "[::1]:1"]


def test_every_selector_of_a_rule_is_narrowed():
    rule = {"expr": 'up{job="cmr-gateway"} + cmr_gateway_a + rate(cmr_gateway_b{c="d"}[5m])'}
    rules = cos.alert_rules(json.dumps({"groups": [{"name": "g", "rules": [rule]}]}), {"app": "gw"}, ["gw/0"])
    narrowed = 'up{app="gw"} + cmr_gateway_a{app="gw"} + rate(cmr_gateway_b{app="gw",c="d"}[5m])'
    assert rules == {"groups": [{"name": "gw_g", "rules": [{"expr": narrowed, "labels": {"app": "gw"}}]}]}


def test_the_turn_goes_round_and_past_a_dead_unit():
    requests = dict.fromkeys(["gw/0", "gw/1", "gw/2"], 0)
    assert turns.next_turn(Turn(), requests, 5) == Turn("gw/0", 5)
    assert turns.next_turn(Turn("gw/1", 5), requests, 4 + TURN_SECONDS) == Turn("gw/1", 5)
    assert turns.next_turn(Turn("gw/1", 5), requests, 5 + TURN_SECONDS).unit == "gw/2"
    assert turns.next_turn(Turn("gw/2", 5), {"gw/0": 0, "gw/1": 0}, 6) == Turn("gw/0", 6)
    # A dead unit that is alone in the line wakes nobody.
    assert turns.next_turn(Turn("gw/1", 5), {"gw/1": 0}, 9 * TURN_SECONDS) == Turn("gw/1", 5)
    assert turns.next_turn(Turn("gw/1", 5), {}, 6) == Turn()


def test_with_no_leader_at_work_units_still_go_one_by_one():
    def going(requests, now):
        return [unit for unit in requests if turns.may_restart(unit, Turn(), dict.fromkeys(requests, 0), now)]

    assert going(["gw/1", "gw/2"], 2 * TURN_SECONDS) == []
    assert going(["gw/1", "gw/2"], 2 * TURN_SECONDS + 1) == ["gw/1"]
    assert going(["gw/2"], 2 * TURN_SECONDS + 2) == ["gw/2"]


def tenant(option="", **secret):
    return Tenant("/", tenants.wish_of(option, {key.replace("_", "-"): text for key, text in secret.items()}))


def test_the_applications_on_a_machine_share_one_configuration():
    units = {
        "a/0": tenant("imports.db.ports = [5432]", db_invite="1"),
        "b/0": tenant('importer.pool = "100.64.0.0/16"', db_invite="1", logs="2"),
    }
    setup = tenants.setup_of(units)
    assert (setup.files, setup.keys) == ({"db.invite": "1", "logs.invite": "2"}, {})
    assert configuration.parse(setup.config) == {
        "importer": tenants.IMPORTER | {"pool": "100.64.0.0/16"},
        "imports": {
            "db": {"invitation": "files/db.invite", "ports": [5432]},
            "logs": {"invitation": "files/logs.invite"},
        },
    }
    assert tenants.setup_of({"a/0": tenant()}) is None


def test_a_new_invitation_is_no_conflict_between_two_units_of_one_application():
    units = {"a/0": tenant(db_invite="old"), "a/1": tenant(db_invite="old"), "ab/0": tenant(logs="2")}
    renewed = tenants.with_wish(units, "a/1", tenant(db_invite="new").wish)
    assert tenants.setup_of(renewed).files == {"db.invite": "new", "logs.invite": "2"}


@pytest.mark.parametrize(
    ("option", "secret", "words"),
    [
        ("[controllers.prod]", {"db_invite": "1"}, "config sets controllers"),
        ("imports = 1", {"db_invite": "1"}, "config sets imports"),
        ("imports.bd.ports = [1]", {"db_invite": "1"}, "has no key bd-invite"),
        ('imports.db.invitation = "x"', {"db_invite": "1"}, "without `invitation`"),
        ("", {"logs": "1", "logs_invite": "2"}, "two keys"),
        ("", {"db_invite": "other"}, "has an import db; rename"),
        ("imports.db.ports = [1]", {"db_invite": "1"}, "sets imports.db.ports otherwise"),
    ],
)
def test_imports_that_the_subordinate_cannot_add(option, secret, words):
    with pytest.raises(Problem, match=words):
        tenants.setup_of({"a/0": tenant("imports.db.ports = [2]", db_invite="1"), "b/0": tenant(option, **secret)})


def test_a_unit_that_was_removed_by_force_stops_being_a_tenant(folder):
    stays = Tenant(str(folder), tenant(db_invite="1").wish)
    tenants.save(folder / "tenants", {"a/0": Tenant(str(folder / "gone")), "a/1": stays})
    assert tenants.load(folder / "tenants") == {"a/1": stays}
