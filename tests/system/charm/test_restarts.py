"""A new binary or systemd file restarts one unit at a time."""

import shutil
import time

import pytest
from conftest import BINARY, is_blocked, script
from folders import CHARM
from ops import testing
from turns import TURN_SECONDS

ACTIVE, WAITING = testing.ActiveStatus(), testing.WaitingStatus("waiting for its turn to restart")


@pytest.fixture
def other(app, unit):
    return app.add_unit(1)


@pytest.fixture
def new(folder):
    return script(folder / "new", f'exec {BINARY} "$@"')


def starts(app):
    return [unit.systemd.starts for unit in app.units]


def later(monkeypatch, seconds):
    monkeypatch.setattr("turns._now", lambda: int(time.time()) + seconds)


def test_a_unit_changes_nothing_until_it_is_named_and_the_leader_waits_for_it(app, unit, other, new):
    app.resource = new
    app.hook(other, "upgrade_charm")
    assert other.status == WAITING and other.machine.program.binary.stat().st_size == BINARY.stat().st_size
    app.action(other, "revoke", id="ab" * 16)
    assert "ab" * 16 in other.file("access.toml") and starts(app) == [1, 1]

    # The leader hears of the request before it has the resource.
    app.resource = BINARY
    app.hook(unit, "relation_changed", 1)
    app.resource = new
    app.hook(unit, "upgrade_charm")
    assert (unit.status, starts(app)) == (WAITING, [1, 1])
    app.hook(other, "relation_changed", 0)
    assert (other.status, starts(app)) == (ACTIVE, [1, 2])
    app.settle()
    assert (unit.status, starts(app)) == (ACTIVE, [2, 2])
    assert not any("restart" in bag for bag in (app.bag, unit.bag, other.bag))


def test_a_new_systemd_file_waits_for_its_turn_too(app, unit, other, folder, monkeypatch):
    shutil.copytree(CHARM / "systemd", folder / "systemd")
    with (folder / "systemd/cmr-gateway-routes.service").open("a") as file:
        file.write("# new\n")
    monkeypatch.setattr("rollout.SYSTEMD", folder / "systemd")
    installed = other.machine.root / "etc/systemd/system/cmr-gateway-routes.service"
    app.hook(other, "upgrade_charm")
    assert other.status == WAITING and "# new" not in installed.read_text()
    app.settle()
    assert starts(app) == [2, 2] and "# new" in installed.read_text()


def test_a_unit_that_dies_in_its_turn_is_passed_over(app, unit, other, new, monkeypatch):
    app.resource = new
    app.hook(other, "upgrade_charm")
    other.is_dead = True
    app.resource = BINARY
    app.settle()
    app.attach(new)
    assert unit.status == WAITING
    later(monkeypatch, TURN_SECONDS)
    app.everywhere("update_status")
    assert (unit.status, starts(app)) == (ACTIVE, [2, 1])
    other.is_dead = False
    app.everywhere("start")
    assert (other.status, starts(app)) == (ACTIVE, [2, 2])


def test_a_leader_that_runs_no_hooks_delays_the_others_but_does_not_stop_them(app, unit, other, new, monkeypatch):
    unit.is_dead = True
    app.attach(new)
    assert other.status == WAITING
    later(monkeypatch, 2 * TURN_SECONDS + 1)
    app.everywhere("update_status")
    assert (other.status, starts(app)) == (ACTIVE, [1, 2])


def test_blocked_units_hold_up_nobody(app, unit, other, world, new):
    app.configure(config=world.config(more="auht = 1"))
    (unit.machine.folder / ".juju-unit").write_text("another unit")
    app.attach(new)
    assert is_blocked(unit, "another gateway") and is_blocked(other, "auht") and starts(app) == [1, 2]


def test_a_binary_that_does_not_start_is_taken_back_and_not_tried_again(app, unit, other, new, folder):
    app.attach(
        script(folder / "broken", f'[ "$1" != run ] && exec {BINARY} "$@"; echo "error: it crashed" >&2; exit 1')
    )
    for each in app.units:
        assert is_blocked(each, "the new resource is not in use, because it does not start: it crashed")
        assert each.gateway()["controllers"][0]["upstream"]["healthy"]
    before = starts(app)
    app.everywhere("update_status")
    assert starts(app) == before
    app.attach(new)
    assert [each.status for each in app.units] == [ACTIVE] * 2
