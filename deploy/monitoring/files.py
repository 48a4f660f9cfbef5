"""The generated files that are committed, and their text."""

import json
import textwrap
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.monitoring import dashboards

ROOT = Path(__file__).resolve().parents[2]

RULE_HEADER = """\
# Generated from deploy/prometheus/rules.yaml by `python -m deploy.monitoring`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: slotwise
spec:
"""


def generated_files() -> dict[Path, str]:
    rules = (ROOT / "deploy/prometheus/rules.yaml").read_text(encoding="utf-8")
    groups = textwrap.indent(rules[rules.index("groups:") :], "  ")
    files = {ROOT / "k8s/components/monitoring/prometheus-rule.yaml": RULE_HEADER + groups}
    for board in (dashboards.service(), dashboards.slots_and_shifts(), dashboards.tenants()):
        text = json.dumps(board, cls=JSONEncoder, indent=2, sort_keys=True)
        files[ROOT / f"deploy/grafana/dashboards/{board.uid}.json"] = text + "\n"
    return files
