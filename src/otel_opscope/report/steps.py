"""Shows the host's time to issue each op to a GPU, and says whether that keeps the GPU idle."""

from collections.abc import Iterable

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.step import ThunkTotal
from otel_opscope.data.vocabulary import NO_STEP
from otel_opscope.ops.roofline import starved_bottleneck
from otel_opscope.report.layout import as_text, duration, percent, plural, printable
from otel_opscope.report.losses import GAP, Section, by_scope, sections

_ENCODE_HEADER = ("thunk", "count", "ms", "pct")


def encode_table(thunks: Iterable[ThunkTotal], wall_ns: int = 0, gpu_ns: int | None = None) -> str:
    """Thunks by time, in rlx-metal's columns so that what reads its logs can read ours."""
    ranked = sorted(thunks, key=lambda thunk: (-thunk.total_ns, thunk.name))
    if not ranked:
        return ""
    total_ns = sum(thunk.total_ns for thunk in ranked)
    rows = [
        (printable(t.name), t.count, f"{t.total_ns / 1e6:.2f}", percent(t.total_ns, total_ns))
        for t in ranked
    ]
    head, *body = ("{:<32} {:>6} {:>10} {:>7}".format(*row) for row in [_ENCODE_HEADER, *rows])
    title = f"[opscope] ENCODE profile (CPU encode time, {total_ns / 1e6:.2f} ms total):"
    verdict = _verdict(wall_ns, gpu_ns, total_ns, ranked[0].name)
    return as_text([title, head, "-" * 60, *body, *verdict])


def encode_tables(profile: Aggregates) -> str:
    blocks, thunks = [], by_scope(profile.thunks)
    for section in sections(profile):
        scope, steps = (section.model, section.kind), section.steps
        if totals := [ThunkTotal(row.name, row.count, row.total_ns) for row in thunks[scope]]:
            title = (
                [scope_title(scope, f"totals of {plural(steps.count, 'step')}")] if steps else []
            )
            blocks.append(as_text(title) + encode_table(totals) + as_text(gpu_remarks(section)))
    return "\n".join(blocks) or "No thunks were timed.\n"


def scope_title(scope: tuple[str, ...], what: str) -> str:
    model, kind = scope
    return printable(f"{model} {'outside steps' if kind == NO_STEP else kind}: {what}".strip())


def gpu_remarks(section: Section) -> list[str]:
    """The verdict on a kind of step, by the means of those whose GPU time is known."""
    if (steps := section.gpu) is None:
        return []
    thunks, coverage = section.thunks, gpu_coverage(steps.gpu_steps, steps.count)
    if section.detailed_alone:
        thunks = thunks or section.detailed_alone.thunks
    if not (steps.gpu_steps and thunks) or steps.gap_ns is None:
        return coverage
    totals = (steps.gpu_wall_ns, max(0, steps.gpu_wall_ns - steps.gap_ns), section.gpu_thunk_ns)
    wall_ns, gpu_ns, thunk_ns = (round(ns) // steps.gpu_steps for ns in totals)
    gap_leads = bool(section.main_bricks) and [loss.name for loss in section.ranked[:1]] == [GAP]
    return _verdict(wall_ns, gpu_ns, thunk_ns, thunks[0].name, gap_leads) + coverage


def gpu_coverage(known: int, count: int) -> list[str]:
    if not 0 < known < count:
        return []
    return [f"GPU time is known for {known:,} of {count:,} steps; the gap is judged by those."]


def _verdict(
    wall_ns: int, gpu_ns: int | None, thunk_ns: int, slowest: str, gap_leads: bool = False
) -> list[str]:
    if gpu_ns is None:
        return []
    idle = f"the GPU idled for {duration(max(0, wall_ns - gpu_ns))} of a {duration(wall_ns)} step"
    encoding = f"encoding took {duration(thunk_ns)}"
    verdicts = {
        "encode": f"encode-bound: {idle}; {encoding}, led by {slowest}",
        "host": f"host-bound: {idle}; only {duration(thunk_ns)} went on encoding",
        None: f"{'the gap is the biggest loss' if gap_leads else 'GPU-bound'}: {idle}",
    }
    return [printable(f"Verdict: {verdicts[starved_bottleneck(wall_ns, gpu_ns, thunk_ns)]}.")]
