"""The alert rules, and the way from each to a panel and a runbook."""

import json
import re
import subprocess

import pytest
import yaml

from clearspan_engines.findings.catalogue import CATALOGUE
from harness import needs

FOLDER = needs.ROOT / "dashboards"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])


def test_promtool_passes_the_rule_tests():
    command = [needs.program("promtool"), "test", "rules", FOLDER / "alerts_test.yml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@each_rule
def test_it_is_shown_firing_and_staying_quiet(rule):
    cases = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fires = {bool(check["exp_alerts"]) for check in checks if check["alertname"] == rule["alert"]}
    assert fires == {True, False}


@each_rule
def test_it_links_to_its_runbook_and_to_the_panel_named_there(rule):
    links = rule["annotations"]
    board, number = re.fullmatch(r"/d/clearspan-(\w+)\?viewPanel=(\d+)", links["panel"]).groups()
    panels = json.loads((FOLDER / f"grafana/{board}.json").read_text())["panels"]
    (title,) = [panel["title"] for panel in panels if panel["id"] == int(number)]
    section = (FOLDER / "runbook.md").read_text().split(f"\n## {rule['alert']}\n")[1]

    assert links["runbook"] == f"dashboards/runbook.md#{rule['alert'].lower()}"
    assert f"Panel: *{title}*" in section.partition("\n## ")[0]


def test_the_finding_codes_that_rules_name_exist():
    lists = [codes for rule in RULES for codes in re.findall(r'code=~"([^"]+)"', rule["expr"])]
    assert set("|".join(lists).split("|")) <= CATALOGUE.keys()
