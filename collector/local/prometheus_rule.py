"""Writes the rule files as one PrometheusRule: `python -m collector.local.prometheus_rule`."""

import textwrap
from pathlib import Path

_COLLECTOR = Path(__file__).parents[1]
PATH = _COLLECTOR / "kubernetes" / "prometheus-rule.yml"
_HEAD = """\
# Generated from collector/rules by `python -m collector.local.prometheus_rule`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: opscope
spec:
  groups:
"""


def generated() -> str:
    files = [_COLLECTOR / "rules" / f"{name}.yml" for name in ("thresholds", "recording", "alerts")]
    groups = [file.read_text().partition("\ngroups:\n")[2] for file in files]
    return _HEAD + textwrap.indent("\n".join(groups), "  ")


if __name__ == "__main__":
    PATH.write_text(generated())
