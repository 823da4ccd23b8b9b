"""What to do about each alert."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, text
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.text import TextMode

from .board import TAG, finished

_SOURCE = Path(__file__).parents[2] / "docs/guides/alerts.md"


def build() -> model.Dashboard:
    """The manual's page, so that an alert's `runbook_url` has an address wherever Grafana is."""
    board = dashboard.Dashboard("opscope: Runbook").uid("opscope-runbook")
    board.description(__doc__).tags([TAG]).variables([]).annotations([])
    sections = re.findall(r"^## (.+)\n+((?:(?!## ).*\n)+)", _SOURCE.read_text(), re.M)
    # An alert links to its panel by number, which is its place among the alerts.
    for title, body in sorted(sections, key=lambda each: not each[0].startswith("Opscope")):
        body = re.sub(r"\[([^]]+)\]\((\w+\.md)[^)]*\)", r"\1 (`docs/guides/\2`)", body.strip())
        panel = text.Panel().title(title).mode(TextMode.MARKDOWN).content(body)
        board.with_panel(panel.span(12).height(12))
    return finished(board)
