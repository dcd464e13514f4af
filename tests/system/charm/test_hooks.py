"""Each hook, on one unit."""

import base64
import json
import lzma
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from application import MODEL, Unit
from configuration import secret_of
from conftest import BINARY, eventually, is_blocked, refusals, script
from folders import CHARM, read_folder, write_file
from ops import testing

ACTIVE = testing.ActiveStatus()
DEPLOY = Path(__file__).parents[3] / "deploy"


def test_the_packed_charm_runs_on_its_own_packages(folder):
    script(folder / "juju-log", f'echo "$@" >>{folder}/log')
    script(folder / "is-leader", "echo false")
    script(folder / "python3", 'exec /usr/bin/python3 -S "$@"')
    environment = {
        "PATH": f"{folder}:/usr/bin",
        "JUJU_CHARM_DIR": str(CHARM),
        "JUJU_DISPATCH_PATH": "hooks/leader-settings-changed",
        "JUJU_HOOK_NAME": "leader-settings-changed",
        "JUJU_MODEL_NAME": MODEL.name,
        "JUJU_MODEL_UUID": MODEL.uuid,
        "JUJU_UNIT_NAME": "cmr-gateway/0",
        "JUJU_VERSION": "3.6.28",
    }
    subprocess.run(["./dispatch"], cwd=CHARM, env=environment, check=True)
    assert "Emitting Juju event leader_settings_changed" in (folder / "log").read_text()


def test_it_runs_the_projects_service_with_private_files(unit):
    root = unit.machine.root
    for name in ("cmr-gateway.service", "cmr-gateway-routes.service"):
        assert (root / "etc/systemd/system" / name).read_text() == (DEPLOY / "systemd" / name).read_text()
    assert unit.systemd.enabled and unit.state.workload_version == unit.gateway()["version"]
    assert json.loads(unit.machine.program.run("check", "--json").stdout)["warnings"] == []
    for name in ("cmr-gateway.toml", "access.toml", "keys/ca.key", "keys/signing-1.key"):
        found = (unit.machine.folder / name).stat()
        assert (found.st_mode & 0o777, str(found.st_uid)) == (0o600, unit.systemd.account()[0])


def test_the_configuration_that_init_writes_is_taken_as_it_is(app, world):
    managed = 'version = 1\nkeys_dir = "keys"\nstate_dir = "state"\naccess_file = "access.toml"\n'
    app.config = {"config": managed + world.config()}
    unit = app.add_unit(0)
    assert (unit.status, unit.file("cmr-gateway.toml")) == (ACTIVE, app.config["config"])


def test_a_unit_waits_for_its_peers_and_then_for_the_keys(app, world):
    app.config, unit = {"config": world.config()}, Unit(1, app.folder)
    app.units.append(unit)
    app.hook(unit, "install")
    assert unit.status == testing.WaitingStatus("waiting for the peer relation")
    unit.has_peers = True
    app.hook(unit, "relation_created")
    assert (unit.status, app.secrets) == (testing.WaitingStatus("waiting for the leader's keys"), {})
    app.add_unit(0)
    assert unit.status == ACTIVE


def test_a_missing_empty_or_wrong_resource_blocks_until_a_good_one(app, world, folder):
    app.config, app.resource = {"config": world.config()}, None
    unit = app.add_unit(0)
    assert is_blocked(unit, "there is no resource")
    for content, words in ((b"", "the resource is empty"), (b"\x7fELF for another machine", "not a cmr-gateway")):
        (folder / "resource").write_bytes(content)
        app.attach(folder / "resource")
        assert is_blocked(unit, words)
    app.attach(BINARY)
    assert unit.status == ACTIVE


def test_only_a_binary_that_accepts_the_configuration_replaces_the_old(app, unit, folder):
    refusing = f'[ "$1" != check ] && exec {BINARY} "$@"; echo "error: unknown key" >&2; exit 2'
    app.attach(script(folder / "resource", refusing))
    assert is_blocked(unit, "the new resource is not in use, because to it unknown key")
    app.attach(None)
    assert (unit.status, unit.systemd.starts) == (ACTIVE, 1)

    (folder / "resource").write_bytes(BINARY.read_bytes() + b"\0")
    app.attach(folder / "resource")
    app.everywhere("config_changed")
    assert (unit.status, unit.systemd.starts) == (ACTIVE, 2)
    assert os.stat(f"/proc/{unit.systemd.process.pid}/exe").st_size == BINARY.stat().st_size + 1


def test_ports_follow_the_configuration_and_a_busy_one_is_undone(app, unit, world):
    app.configure(config=world.config(port=17071))
    assert unit.ports == {("tcp", 17071)}

    squatter = world.spawn(*unit.systemd.inside, BINARY, "sim", "workload", "--listen=0.0.0.0:17072")
    eventually(lambda: squatter.lines("listening"))
    app.configure(config=world.config(port=17072))
    assert is_blocked(unit, "17072") and unit.ports == {("tcp", 17071)}
    # So a restart would work, and a revocation can be loaded.
    assert ":17071" in unit.file("cmr-gateway.toml") and unit.gateway()["reload"]["error"] is None

    squatter.stop()
    app.everywhere("update_status")
    assert (unit.status, unit.ports, unit.systemd.starts) == (ACTIVE, {("tcp", 17072)}, 1)


def test_a_gateway_that_cannot_start_says_why(app, world):
    unit = app.add_unit(0)
    squatter = world.spawn(*unit.systemd.inside, BINARY, "sim", "workload", "--listen=0.0.0.0:17072")
    eventually(lambda: squatter.lines("listening"))
    app.configure(config=world.config(port=17072))
    assert is_blocked(unit, "the gateway does not start") and "17072" in unit.status.message
    app.configure(config=world.config())
    assert unit.status == ACTIVE


def test_a_misspelt_key_comes_before_what_it_causes(app, unit, world):
    app.configure(config=world.config().replace("listen", "listne"))
    assert is_blocked(unit, "controllers.prod.listne: unknown key; did you mean `listen`? (and 1 more)")


def test_update_status_restarts_the_gateway_and_shows_its_first_problem(app, unit, world):
    unit.systemd.stop()
    app.everywhere("update_status")
    assert (unit.status, unit.systemd.starts) == (ACTIVE, 2)

    world.processes[0].stop()
    problems = eventually(lambda: unit.machine.program.status().problems)
    app.everywhere("update_status")
    assert is_blocked(unit, problems[0][:20])


def test_named_files_come_from_a_secret_and_follow_it(app, unit, world):
    inline = world.config()
    config = inline[: inline.index("ca_cert")] + 'ca_cert = "files/prod-ca.pem"\n'
    app.configure(config=config)
    assert is_blocked(unit, "config line 9: controllers.prod.ca_cert: no file prod-ca.pem; put it in the `files`")
    app.configure(files="secret:" + "0" * 20)
    assert is_blocked(unit, "cannot read the `files` secret")

    ca = (world.prod / "ca.pem").read_text()
    secret = app.add_secret({"prod-ca-pem": ca, "spare-key": "unused"})
    app.configure(files=secret)
    assert unit.status == ACTIVE
    app.update_secret(secret, {"prod-ca-pem": "cut short"})
    assert is_blocked(unit, "no certificate") and unit.file("files/prod-ca.pem") == ca
    app.update_secret(secret, {"prod-ca-pem": ca + "\n"})
    assert (unit.status, read_folder(unit.machine.folder / "files")) == (ACTIVE, {"prod-ca.pem": ca + "\n"})


@pytest.fixture
def by_hand(world, folder):
    """A gateway from before the charm: its configuration, its secret's content, a live and a revoked offer file."""
    home = folder / "by-hand"
    home.mkdir()
    (home / "cmr-gateway.toml").write_text('access_file = "access.toml"\n' + world.config())

    def run(*arguments):
        subprocess.run([BINARY, *arguments], cwd=home, check=True, capture_output=True)

    run("init")
    for name in ("live", "revoked"):
        run("grant", "prod:admin/db.pg", "-o", name, "--login=admin", f"--password-file={world.prod}/admin-password")
    run("revoke", "--file=revoked")
    files = read_folder(home)
    content = secret_of(read_folder(home / "keys") | {"access.toml": files["access.toml"]})
    return files["cmr-gateway.toml"], content, files["live"], files["revoked"]


def without(content, key):
    return {name: text for name, text in content.items() if name != key}


def test_a_hand_run_gateway_moves_in_with_its_grants_and_revocations(app, world, by_hand):
    config, content, live, revoked = by_hand
    app.config = {"config": config, "keys": "secret:" + "0" * 20}
    unit = app.add_unit(0)
    assert is_blocked(unit, "cannot read the `keys` secret")
    secret = app.add_secret(without(content, "ca-key"))
    app.configure(keys=secret)
    assert is_blocked(unit, "the `keys` secret: keys/ca.key is missing")
    app.update_secret(secret, without(content, "access-toml"))
    assert is_blocked(unit, "add it to the `keys` secret as access-toml") and "keys-secret" not in app.bag

    app.update_secret(secret, content | {"access-toml": "[controllers.west]\nadmitted = []"})
    assert is_blocked(unit, "names the controller west")

    app.update_secret(secret, content)
    world.consume(live, unit).receives()
    world.consume(revoked, unit)
    eventually(lambda: refusals(unit, "revoked_grant"))

    # The option undoes no rotation, but it can retire a key that no longer signs.
    app.action(unit, "rotate-key")
    app.action(unit, "rotate-key", activate=True)
    app.everywhere("config_changed")
    rotated = app.reveal(app.bag["keys-secret"])
    assert json.loads(rotated["keys-json"])["active"] == 2
    app.update_secret(secret, without(rotated, "signing-1-key"))
    assert sorted(read_folder(unit.machine.folder / "keys")) == ["ca.key", "ca.pem", "keys.json", "signing-2.key"]


def test_an_old_copy_of_the_keys_brings_no_retired_key_back(app, unit):
    app.action(unit, "rotate-key")
    app.action(unit, "rotate-key", activate=True)
    copy = app.reveal(app.bag["keys-secret"])
    app.action(unit, "rotate-key", retire=1, confirm=True)
    app.configure(keys=app.add_secret(copy))
    assert is_blocked(unit, "from before a key was retired")
    assert "signing-1-key" not in app.reveal(app.bag["keys-secret"])


def test_other_keys_never_replace_those_in_use(app, unit, by_hand):
    keys = read_folder(unit.machine.folder / "keys")
    app.configure(keys=app.add_secret(by_hand[1]))
    assert is_blocked(unit, "lacks the key that signs now")
    app.configure(keys=None)
    assert unit.status == ACTIVE

    del app.secrets[app.bag["keys-secret"]]
    app.action(unit, "revoke", id="ab" * 16)
    assert unit.status.name == "waiting" and "ab" * 16 in unit.file("access.toml")
    assert (read_folder(unit.machine.folder / "keys"), app.secrets.keys() & {app.bag["keys-secret"]}) == (keys, set())


def test_another_gateways_machine_is_left_alone(app, world):
    app.config, unit = {"config": world.config()}, Unit(0, app.folder)
    (unit.machine.folder / "keys").mkdir(parents=True)
    (unit.machine.folder / "keys/ca.key").write_text("theirs")
    for hook in ("install", "stop", "remove"):
        app.hook(unit, hook)
    assert is_blocked(unit, "another gateway's files")
    assert (unit.file("keys/ca.key"), unit.systemd.commands) == ("theirs", [])


@pytest.mark.parametrize(
    ("path", "text", "words"),
    [
        ("usr/bin/cmr-gateway", "the package's", "installed by hand"),
        ("etc/cmr-gateway/.juju-unit", f"{MODEL.uuid} other/3", "the gateway of other/3"),
    ],
)
def test_a_gateway_that_has_no_configuration_yet_is_left_alone_too(app, world, path, text, words):
    app.config, unit = {"config": world.config()}, Unit(0, app.folder)
    write_file(unit.machine.root / path, text.encode())
    for hook in ("install", "stop", "remove"):
        app.hook(unit, hook)
    assert is_blocked(unit, words) and (unit.machine.root / path).read_text() == text


def test_damage_to_the_ledger_or_the_access_file_loses_no_revocation(app, unit):
    app.action(unit, "revoke", id="ab" * 16)
    (unit.machine.folder / "access.toml").write_text("revoked_ids = [")
    app.everywhere("update_status")
    assert unit.status == ACTIVE and "ab" * 16 in unit.file("access.toml")

    whole, app.bag["ledger"] = app.bag["ledger"], "damaged"
    app.everywhere("update_status")
    assert is_blocked(unit, "`ledger` in the peer relation is damaged")
    del app.bag["ledger"]
    app.everywhere("update_status")
    assert (unit.status, app.bag["ledger"]) == (ACTIVE, whole)


def test_an_unused_revision_of_the_keys_is_removed(app, unit):
    app.action(unit, "rotate-key")
    for revision, removed in ((1, [1]), (2, [])):
        assert app.hook(unit, "secret_remove", (app.bag["keys-secret"], revision)).removed_secret_revisions == removed


def test_stop_and_remove_leave_only_the_last_copy_of_the_keys(app, unit):
    app.hook(unit, "stop")
    assert not unit.systemd.is_active() and not unit.systemd.enabled
    app.hook(unit, "remove")
    assert not unit.machine.program.binary.exists() and unit.systemd.loaded is None
    assert "PRIVATE KEY" in unit.file("keys/ca.key")


def test_a_unit_that_never_had_keys_leaves_nothing(app):
    unit = app.add_unit(0)
    app.remove(unit)
    assert not unit.machine.folder.exists() and "cmr-gateway" not in (unit.machine.root / "etc/passwd").read_text()


def test_cos_agent_gets_the_scrape_job_the_rules_and_the_dashboard(app, unit, world, folder):
    unit.cos = testing.Relation("cos-agent", id=2)
    app.hook(unit, "relation_joined")
    app.configure(config='admin.listen = "0.0.0.0:17081"\n' + world.config())
    assert (unit.status, unit.ports) == (ACTIVE, {("tcp", 17070)})
    data = json.loads(unit.cos.local_unit_data["config"])
    assert data.keys() == {"metrics_scrape_jobs", "metrics_alert_rules", "log_alert_rules", "dashboards", "log_slots"}

    [job], [dashboard] = data["metrics_scrape_jobs"], data["dashboards"]
    assert lzma.decompress(base64.b64decode(dashboard)) == (DEPLOY / "grafana/cmr-gateway.json").read_bytes()
    url = f"http://{job['static_configs'][0]['targets'][0]}{job['metrics_path']}"
    assert "cmr_gateway_ready 1" in unit.systemd.run(["curl", "--silent", "--noproxy", "*", url], "").stdout

    (folder / "rules.json").write_text(json.dumps(data["metrics_alert_rules"]))
    (folder / "scrape.json").write_text(json.dumps({"scrape_configs": [job], "rule_files": ["rules.json"]}))
    subprocess.run(["promtool", "check", "config", folder / "scrape.json"], check=True)
    ours = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    rules = data["metrics_alert_rules"]["groups"][0]["rules"]
    assert [rule["alert"] for rule in rules] == [rule["alert"] for rule in ours]
    for rule in rules:
        assert f'juju_model_uuid="{MODEL.uuid}"' in rule["expr"] and "job=" not in rule["expr"]
        assert rule["labels"]["juju_application"] == "cmr-gateway"


def test_cos_tells_units_apart_and_alerts_on_one_whose_machine_is_dead(app, unit, folder):
    app.add_unit(1)
    for each in app.units:
        each.cos = testing.Relation("cos-agent", id=2)
        app.hook(each, "relation_joined")
    first, second = (json.loads(each.cos.local_unit_data["config"]) for each in app.units)
    labels = [data["metrics_scrape_jobs"][0]["static_configs"][0]["labels"] for data in (first, second)]
    assert labels == [{"instance": f"edge_0ffe0ffe_cmr-gateway/{number}"} for number in (0, 1)]
    assert first["metrics_alert_rules"] == second["metrics_alert_rules"]

    topology = {"juju_model": "edge", "juju_model_uuid": MODEL.uuid, "juju_application": "cmr-gateway"}
    matchers = ",".join(f'{label}="{value}"' for label, value in topology.items())
    series = [
        {"series": f'up{{{matchers},juju_unit="cmr-gateway/{number}"}}', "values": values}
        for number, values in enumerate(["1x20", "1x5 stale"])
    ]
    alert = {
        "exp_labels": topology | {"severity": "critical", "juju_unit": "cmr-gateway/1"},
        "exp_annotations": {"summary": "Nothing scrapes cmr-gateway/1. Its machine may be down."},
    }
    times = [
        {"alertname": "CmrGatewayAbsent", "eval_time": time, "exp_alerts": alerts}
        for time, alerts in (("9m", []), ("12m", [alert]))
    ]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": times}]
    (folder / "rules.json").write_text(json.dumps(first["metrics_alert_rules"]))
    (folder / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", folder / "test.json"], check=True)

    # A unit that was removed is not missed, even by one whose gateway is down and keeps its scrape job.
    unit.systemd.stop()
    unit.machine.program.binary.unlink()
    app.resource = None
    app.remove(app.units[1])
    after = unit.cos.local_unit_data["config"]
    assert "cmr-gateway/1" not in after and json.loads(after)["metrics_scrape_jobs"] == first["metrics_scrape_jobs"]
