"""Writes the dashboards' JSON: `python -m grafana.generate`, from the repository's root."""
