"""The committed dashboards, and what Grafana's code makes of them."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "grafana" / "dashboards"
DASHBOARDS = {
    path.stem.removeprefix("opscope-"): json.loads(path.read_text())
    for path in sorted(FOLDER.glob("*.json"))
}


def panels_of(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


class Panel:
    def __init__(self, shown):
        self.frames, self.answered = shown["frames"], shown["answered"]
        self.exemplars = shown["exemplars"]
        self.fields = [field for frame in self.frames for field in frame]
        for field in self.fields:
            if field["type"] == "number":
                field["values"] = [each and float(each) for each in field["values"]]

    @property
    def numbers(self):
        fields = (field for field in self.fields if field["type"] == "number")
        return [each for field in fields for each in field["values"] if each is not None]

    @property
    def latest(self):
        """Each line's last value, by its legend."""
        return {field["name"].strip(): field["values"][-1] for field in self.fields}

    def rows(self, *keys, part="values"):
        """A table's rows by these columns, which must tell them apart."""
        (frame,) = self.frames
        cells = zip(*(field[part] for field in frame), strict=True)
        rows = [dict(zip((field["name"] for field in frame), row, strict=True)) for row in cells]
        by_key = {" ".join(row[key] for key in keys): row for row in rows}
        assert len(by_key) == len(rows)
        return by_key


class View(dict):
    """Panels by title."""

    def __init__(self, shown):
        assert "error" not in shown, shown["error"]
        super().__init__((panel["title"], Panel(panel)) for panel in shown["panels"])
        assert len(self) == len(shown["panels"])
        self.options, self.annotations = shown["options"], shown["annotations"]
