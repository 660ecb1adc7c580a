"""The alerting rules, run by Prometheus's own tool."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/prometheus"


def test_the_rules_fire_when_they_should():
    if not shutil.which("promtool"):
        (pytest.fail if os.getenv("CI") == "true" else pytest.skip)("needs promtool on the PATH")
    subprocess.run(["promtool", "test", "rules", RULES / "alerts_test.yaml"], check=True)


def test_every_rule_is_tested_and_in_the_manual():
    alerts = set(re.findall(r"alert: (\w+)", (RULES / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", (RULES / "alerts_test.yaml").read_text()))
    manual = (ROOT / "docs/operate/monitoring.md").read_text().partition("### Alerts")[2]
    assert alerts == set(re.findall(r"^\| `(\w+)`", manual, re.MULTILINE))
