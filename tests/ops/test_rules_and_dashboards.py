"""The committed monitoring files, without a server."""

import json
import re

import pytest
import yaml

from deploy.monitoring.files import generated_files
from serve_app.observability.metrics import METRICS
from tests.ops.manifests import COMPONENTS, render
from tests.ops.programs import run
from tests.ops.prometheus import DASHBOARDS, RULES
from tests.resources import ROOT

GROUPS = yaml.safe_load(RULES.read_text())["groups"]
ALERTS = [rule for group in GROUPS for rule in group["rules"]]


def metrics_in(text: str) -> set[str]:
    return {re.sub("_(bucket|count|sum)$", "", name) for name in re.findall(r"\bslotwise_(\w+)", text)}


def test_committed_files_match_their_generator():
    files = generated_files()
    stale = [path.name for path, text in files.items() if path.read_text() != text]

    assert not stale, "run python -m deploy.monitoring"
    assert set(DASHBOARDS) <= set(files)


def test_the_cluster_gets_the_same_rules_and_dashboards():
    manifests = render("cpu", COMPONENTS)
    dashboards = manifests.one("ConfigMap", "slotwise-dashboards")

    assert manifests.one("PrometheusRule")["spec"]["groups"] == GROUPS
    assert dashboards["data"] == {path.name: path.read_text() for path in DASHBOARDS}


def test_promtool_passes_the_rules_and_their_unit_tests():
    unit_tests = RULES.with_name("rules_test.yaml")

    assert f"{len(ALERTS)} rules found" in run("promtool", "check", "rules", "--lint-fatal", RULES)
    assert "SUCCESS" in run("promtool", "test", "rules", unit_tests)
    assert [rule["alert"] for rule in ALERTS if rule["alert"] not in unit_tests.read_text()] == []


def test_each_alert_has_its_runbook():
    headings = re.findall(r"^## (Slotwise\w+)$", (ROOT / "docs/alerts.md").read_text(), re.MULTILINE)

    assert headings == [rule["alert"] for rule in ALERTS]
    for rule in ALERTS:
        assert rule["annotations"]["runbook"] == f"docs/alerts.md#{rule['alert'].lower()}"


def test_dashboards_show_every_metric_and_rules_use_no_other():
    exported = {metric.name for metric in METRICS}

    assert metrics_in("".join(path.read_text() for path in DASHBOARDS)) == exported
    assert metrics_in(RULES.read_text()) <= exported


@pytest.mark.parametrize("path", DASHBOARDS, ids=lambda path: path.stem)
def test_panels_are_described_and_follow_the_chosen_data_source(path):
    dashboard = json.loads(path.read_text())
    variable = dashboard["templating"]["list"][0]
    cells = []

    assert (variable["name"], variable["type"], variable["query"]) == (
        "datasource",
        "datasource",
        "prometheus",
    )
    for panel in dashboard["panels"]:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert panel["datasource"]["uid"] == "${datasource}"
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(x + i, y + j) for i in range(width) for j in range(height)]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)], (
        "a gap or an overlap"
    )
