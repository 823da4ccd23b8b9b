"""Writes the dashboards' JSON: `python -m grafana.generate`, from the repository's root.

The dashboards query raw metrics and `ALERTS`, so they need no recording rules. Their limits:

- Replicas are added up, so a roofline makes sense only for one kind of hardware at a time.
- A graph has at most 200 points, and misses what lies between those further apart than `window`.
- A counter's first value has no rate, so a process's first steps may not show.
- Grafana reads `$job` and the like inside a name as a variable, and can choose a name with `"` in
  it only with its `prometheusSpecialCharsInLabelValues` feature on.
"""
