"""A diff as one page, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape

from otel_opscope.report.diff import wording
from otel_opscope.report.diff.change import Change, Comparison
from otel_opscope.report.diff.profiles import Diff
from otel_opscope.report.layout import as_text, printable
from otel_opscope.report.page.document import stylesheet

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>opscope diff</title>
<meta name="color-scheme" content="light dark">"""


def diff_html(diff: Diff) -> str:
    lines = [
        _HEAD,
        f"<style>{stylesheet('diff')}</style>",
        "<main>",
        _tag("h1", wording.verdict(diff.cause)),
        _tag("p", f"From {diff.sources[0]} to {diff.sources[1]}. {diff.remark}".strip()),
        _list(diff.differences),
    ]
    for each in diff.comparisons:
        lines += [
            _tag("h2", wording.headline(each)),
            _tag("p", f"Times are for a {each.unit}: {wording.sizes(each)}"),
        ]
        lines.append(_list(wording.differences(each)))
        for heading, changes in wording.tables(each, diff.parts):
            lines += _table(each, heading, changes)
        lines += [_tag("p", note) for note in wording.notes(each)]
    return as_text([*lines, _tag("p", wording.LEGEND), "</main>", "</html>"])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def _list(differences: Iterable[str]) -> str:
    items = "".join(_tag("li", f"Also differs: {each}") for each in differences)
    return items and f"<ul>{items}</ul>"


def _table(comparison: Comparison, heading: str, changes: tuple[Change, ...]) -> list[str]:
    whole = [comparison.whole] if comparison.whole else []
    reach_ns = max(max(abs(x.ns), x.noise_ns or 0) for x in (*changes, *whole)) or 1

    def row(change: Change) -> str:
        name, *figures = wording.cells(change, comparison)
        cells = _tag("th", name) + "".join(_tag("td", figure) for figure in figures)
        return f'<tr class="{change.verdict}">{cells}<td>{_bar(change, reach_ns)}</td></tr>'

    header = (heading, *wording.COLUMNS, "change against noise")
    return [
        f'<div class="scroll" role="region" aria-label="by {heading}" tabindex="0"><table>',
        f"<thead><tr>{''.join(_tag('th', name) for name in header)}</tr></thead>",
        *("<tbody>", *map(row, changes), "</tbody>"),
        *("<tfoot>", *map(row, whole), "</tfoot></table></div>"),
    ]


def _bar(change: Change, reach_ns: float) -> str:
    size, noise = change.ns / reach_ns, (change.noise_ns or 0) / reach_ns
    return (
        '<svg viewBox="-1 0 2 4" preserveAspectRatio="none" aria-hidden="true">'
        f'<rect class="noise" x="{-noise:.3f}" width="{2 * noise:.3f}" height="4"/>'
        f'<rect x="{min(0, size):.3f}" y="1" width="{abs(size):.3f}" height="2"/></svg>'
    )
