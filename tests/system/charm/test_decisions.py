"""The functions that know nothing of Juju or systemd."""

import itertools
import json
import uuid

import configuration
import cos
import ledger
import pytest
from problems import Problem

import status


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (" \n", "config is empty"),
        ("cmr-gateway.toml", "put @ in front"),
        ("version = 1\n[admin", "config line 2: this is not TOML"),
        ('admin.listen = "127.0.0.1:0"', "port 0 in admin.listen"),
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


def test_units_agree_whatever_the_order_of_changes():
    revoked = ledger.change({}, {"id/a": "", "id/b": ""})
    lifted = ledger.change(revoked, {"id/a": None, "id/b": None})
    again = ledger.change(lifted, {"id/b": ""})
    for order in itertools.permutations([revoked, lifted, again, ledger.change({}, {"id/c": ""})]):
        assert list(ledger.under(ledger.merge(*order), "id/")) == ["b", "c"]
    assert ledger.adopt(lifted, {"id/a": ""}) == lifted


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
        patch.setattr(ledger, "VERSION", 2)
        text = ledger.encode(ledger.change({}, {"id/a": ""}))
    with pytest.raises(Problem, match="newer charm"):
        ledger.decode(text)


def test_an_access_file_as_people_write_it():
    access = {"revoked_ids": " AB ", "controllers": {"prod": {"revoked_users": ["Bob@local"]}}}
    assert ledger.access_values(access, {"prod": "u"}) == {"id/ab": "", "user/u/bob": ""}
    with pytest.raises(Problem, match="names the controller prod"):
        ledger.access_values(access, {})


def test_ports_leave_out_loopback_and_the_admin_listener():
    sockets = {"admin": "0.0.0.0:1", "controller": "[::]:2", "service": "[::1]:3", "hub": "127.0.0.2:4"}
    assert status.ports([{"role": role, "address": address} for role, address in sockets.items()]) == {("tcp", 2)}
    assert [status.scrape_target(admin) for admin in ("[::]:1", "[::1]:1")] == ["127.0.0.1:1", "[::1]:1"]


def test_every_selector_of_a_rule_is_narrowed():
    rule = {"expr": 'up{job="cmr-gateway"} + cmr_gateway_a + rate(cmr_gateway_b{c="d"}[5m])'}
    rules = cos.alert_rules(json.dumps({"groups": [{"name": "g", "rules": [rule]}]}), {"app": "gw"})
    narrowed = 'up{app="gw"} + cmr_gateway_a{app="gw"} + rate(cmr_gateway_b{app="gw",c="d"}[5m])'
    assert rules == {"groups": [{"name": "gw_g", "rules": [{"expr": narrowed, "labels": {"app": "gw"}}]}]}
