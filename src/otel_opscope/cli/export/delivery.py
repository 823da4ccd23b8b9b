"""Tells what became of the data that `opscope export` sent."""

from otel_opscope.cli.diagnostics import tell
from otel_opscope.report.layout import plural
from otel_opscope.runtime.span_sender import SpanSender

# A receiver's stated rejections are counted as lost, but it may drop more after answering.
_WHAT_IS_KNOWN = "; the receiver acknowledged each request, but may not have kept all of it"


def tell_delivery(
    sender: SpanSender | None, points: tuple[int, int] | None = None, cause: str = ""
) -> bool:
    """Prints what was sent, and returns whether all was. `points` are (acknowledged, lost)."""
    counts = {"span": (sender.delivered, sender.lost) if sender else (0, 0)}
    if points:
        counts["metric point"] = points
    sent = {noun: each[0] for noun, each in counts.items()}
    lost = {noun: each[1] for noun, each in counts.items()}
    print(f"Sent {_listed(sent)}{_WHAT_IS_KNOWN if any(sent.values()) else ''}.")
    if sender and sender.untimed_steps:
        tell(f"No spans for {plural(sender.untimed_steps, 'step')} with no start time")
    if any(lost.values()):
        tell(f"Not delivered: {_listed(lost)}{cause and f' ({cause})'}")
    return not any(lost.values())


def _listed(counts: dict[str, int]) -> str:
    return " and ".join(plural(count, noun) for noun, count in counts.items())
