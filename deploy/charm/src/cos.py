"""The unit's databag on the `cos_agent` interface."""

import base64
import json
import lzma
import re
from collections.abc import Mapping
from typing import Any

import yaml


def databag(target: str | None, alerts: str, dashboard: bytes, topology: Mapping[str, str]) -> dict[str, str]:
    job = {
        "job_name": f"{topology['juju_application']}_0_default",
        "metrics_path": "/metrics",
        "static_configs": [{"targets": [target]}],
    }
    config = {
        "metrics_scrape_jobs": [job] if target else [],
        "metrics_alert_rules": alert_rules(alerts, topology),
        "log_alert_rules": {},
        "dashboards": [base64.b64encode(lzma.compress(dashboard)).decode()],
        "log_slots": [],
    }
    return {"config": json.dumps(config, sort_keys=True)}


def alert_rules(alerts: str, topology: Mapping[str, str]) -> Any:
    """The project's rules, for one application of the many that a COS watches."""
    matchers = ",".join(f"{label}={json.dumps(value)}" for label, value in topology.items())

    def narrow(selector: re.Match[str]) -> str:
        return f"{selector[1]}{{{matchers}{',' if selector[2] else '}'}"

    rules = yaml.safe_load(alerts)
    for group in rules["groups"]:
        group["name"] = re.sub(r"\W", "_", "_".join([*topology.values(), group["name"]]))
        for rule in group["rules"]:
            # The agent names the job itself.
            expression = rule["expr"].replace('job="cmr-gateway"', matchers)
            rule["expr"] = re.sub(r"\b(cmr_gateway_\w+)(\{)?", narrow, expression)
            rule["labels"] = {**rule.get("labels", {}), **topology}
    return rules
