"""Divides convolutions' time among a model's blocks, since one brick holds nearly all of a CNN."""

from collections import defaultdict

from otel_opscope.data.close_up import Part
from otel_opscope.data.profile import Aggregates
from otel_opscope.report.layout import percent, table
from otel_opscope.report.losses import CONV, Section

_LEAST_SHARE = 0.25
# A block that has more than this share is shown as its parts, while there is room.
_LARGE_SHARE, _MOST_BLOCKS = 0.4, 16


def convolution_lines(profile: Aggregates, section: Section) -> list[str]:
    timed = section.timed
    conv_ns = sum(loss.time_ns for loss in timed.main_bricks if loss.name == CONV)
    wanted = section.model, section.kind, CONV, next(iter(timed.bricks), "")
    layers = [part for part in profile.close_up.layers if part[:4] == wanted]
    if len(layers) < 2 or conv_ns < _LEAST_SHARE * sum(x.time_ns for x in timed.main_bricks):
        return []
    rows = [
        (
            name,
            f"{len(parts):,}",
            percent(_time_ns(parts), _time_ns(layers)),
            percent(sum(x.floor_ns or 0 for x in parts), sum(x.floored_ns for x in parts)),
        )
        for name, parts in sorted(_blocks(layers).items(), key=lambda pair: -_time_ns(pair[1]))
    ]
    title = "Convolutions by block (of the latest traced steps)"
    return ["", title, *table(("block", "layers", "share", "of roof"), rows)]


def _blocks(layers: list[Part]) -> dict[str, list[Part]]:
    """Groups layers by the start of their module names, going deeper where a group is large."""
    blocks, waiting = {"": layers}, [("", 1)]
    for name, depth in waiting:  # grows as it is read
        inner = defaultdict(list)
        for part in blocks[name]:
            inner[".".join(part.name.split(".")[:depth])].append(part)
        is_large = _time_ns(blocks[name]) > _LARGE_SHARE * _time_ns(layers)
        has_room = len(blocks) + len(inner) <= _MOST_BLOCKS
        if name not in inner and (not name or (is_large and has_room)):
            del blocks[name]
            blocks.update(inner)
            waiting += ((each, depth + 1) for each in inner)
    return blocks


def _time_ns(parts: list[Part]) -> int:
    return sum(part.total_ns for part in parts)
