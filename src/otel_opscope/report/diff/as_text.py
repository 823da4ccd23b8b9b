"""A diff for the terminal."""

from otel_opscope.report.diff import wording
from otel_opscope.report.diff.profiles import Diff
from otel_opscope.report.layout import as_text, printable, table


def diff_text(diff: Diff) -> str:
    lines = [wording.verdict(diff.cause), *filter(None, [diff.remark])]
    if not diff.comparisons:
        return as_text(map(printable, lines))
    lines += ["", *map(wording.headline, diff.comparisons)]
    lines += [f"Also differs: {each}" for each in diff.differences]
    for each in diff.comparisons:
        lines += ["", f"== {each.after.title}, a {each.unit}: {wording.sizes(each)}"]
        lines += [f"Also differs: {difference}" for difference in wording.differences(each)]
        for heading, changes in wording.tables(each, diff.parts):
            rows = [wording.cells(row, each) for row in (*changes, each.whole) if row]
            lines += table((heading, *wording.COLUMNS), rows, left=(0, len(wording.COLUMNS)))
            lines += [""] * (changes is not each.parts)
        lines += wording.notes(each)
    return as_text(map(printable, [*lines, "", wording.LEGEND]))
