"""The unit's databag on the `cos_agent` interface."""

import base64
import json
import lzma
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

JOB = 'job="cmr-gateway"'


def databag(jobs: Sequence[Any], rules: Any, dashboard: bytes) -> dict[str, str]:
    config = {
        "metrics_scrape_jobs": jobs,
        "metrics_alert_rules": rules,
        "log_alert_rules": {},
        "dashboards": [base64.b64encode(lzma.compress(dashboard)).decode()],
        "log_slots": [],
    }
    return {"config": json.dumps(config, sort_keys=True)}


def scrape_job(target: str, topology: Mapping[str, str], unit: str) -> Any:
    # The agent adds the topology, but leaves `instance` as the target, which is the same on every machine.
    instance = f"{topology['juju_model']}_{topology['juju_model_uuid'][:8]}_{unit}"
    return {
        "job_name": f"{topology['juju_application']}_0_default",
        "metrics_path": "/metrics",
        "static_configs": [{"targets": [target], "labels": {"instance": instance}}],
    }


def target_in(bag: Mapping[str, str]) -> str | None:
    jobs = json.loads(bag.get("config", "{}")).get("metrics_scrape_jobs")
    return str(jobs[0]["static_configs"][0]["targets"][0]) if jobs else None


def alert_rules(alerts: str, topology: Mapping[str, str], units: Sequence[str]) -> Any:
    """The project's rules, for one application of the many that a COS watches."""
    matchers = ",".join(f"{label}={json.dumps(value)}" for label, value in topology.items())

    def narrow(selector: re.Match[str]) -> str:
        return f"{selector[1]}{{{matchers}{',' if selector[2] else '}'}"

    # A dead machine takes its agent with it. COS keeps the rules of only one unit, so each unit names them all.
    any_absent = " or ".join(f'absent(up{{{JOB},juju_unit="{unit}"}})' for unit in units)
    rules = yaml.safe_load(alerts)
    for group in rules["groups"]:
        group["name"] = re.sub(r"\W", "_", "_".join([*topology.values(), group["name"]]))
        for rule in group["rules"]:
            # The agent names the job itself.
            expression = rule["expr"].replace(f"absent(up{{{JOB}}})", any_absent).replace(JOB, matchers)
            rule["expr"] = re.sub(r"\b(cmr_gateway_\w+)(\{)?", narrow, expression)
            rule["labels"] = {**rule.get("labels", {}), **topology}
    return rules
