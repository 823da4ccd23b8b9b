"""Reads and writes trueno's brick totals. What the file calls tokens are elements.

A row has no element count or output size. They are worked out from `throughput` and
`compression_ratio`, and are only as precise as those. Older files end each row at `pct`. Writing
gives one row a name, added up over models, kinds of step and clocks.
"""

import json
import re
from dataclasses import replace
from typing import Annotated, BinaryIO

from msgspec import Meta, Struct

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow, merge_rows
from otel_opscope.data.vocabulary import NO_STEP, identify_brick
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.pmat import tile_totals
from otel_opscope.formats.pmat.rows import Timing, duration_keys, json_object, newest_totals, ratio
from otel_opscope.formats.text.log_noise import document_text
from otel_opscope.formats.validation import checked, choice

_BOTTLENECKS = ("unknown", "memory", "compute")
_SIGN = re.compile(rb'"(bricks|total_throughput)"\s*:', re.IGNORECASE)
_TOTAL = re.compile(rb'"total_(ns|tokens)"\s*:', re.IGNORECASE)
# A throughput has one decimal, so it fixes a row's elements to within this many for each second.
_DOUBT_A_SECOND = 0.05


class _PmatBrick(Timing, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    throughput: float = 0
    pct: float = 0
    total_bytes: int = 0
    compression_ratio: float | None = None
    throughput_gbps: float | None = None
    bottleneck: str = "unknown"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bottleneck = choice(self.bottleneck, _BOTTLENECKS, "bottleneck")


class _BrickTotals(Struct):
    bricks: list[_PmatBrick]
    total_tokens: int | None = None
    total_ns: int | None = None
    total_throughput: float | None = None


def recognises(head: bytes) -> bool:
    return bool(_SIGN.search(head) and _TOTAL.search(head))


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    text = document_text(stream)
    found = newest_totals(text, {"bricks", "total_throughput"}, _SIGN, "pmat brick totals", options)
    source = checked(found, _BrickTotals)
    pairs = [(_row(each), each.throughput) for each in source.bricks if each.count]
    rows = _with_elements(pairs, source.total_tokens)
    sums = {
        "total_ns": sum(row.total_ns for row in rows),
        "total_tokens": sum(row.elements or 0 for row in rows),
    }
    for key, total in sums.items():
        if (stated := getattr(source, key)) not in (None, total):
            options.warn(f"Its {key} is {stated}, but its bricks add up to {total}")
    has_tiles = tile_totals.recognises(text.encode())  # a log may hold both files
    tiles = tile_totals.read_text(text, options) if has_tiles else Aggregates()
    return replace(tiles, bricks=merge_rows(rows))


def _row(source: _PmatBrick) -> BrickRow:
    name, category = identify_brick(source.name)
    bytes_in, compression = source.total_bytes, source.compression_ratio or 0
    # A ratio of 1 is also what the format says when no output was recorded.
    has_output = bytes_in and compression >= 0.01 and compression != 1
    return BrickRow(
        model="",
        step=NO_STEP,
        name=name,
        stated_name=None if source.name == name else source.name,
        category=category,
        clock="host",
        duration=source.duration,
        samples=source.count,
        bytes_in=bytes_in or None,
        bytes_out=round(bytes_in / compression) if has_output else None,
        stated_zero_ratio=source.compression_ratio == 0,
        stated_bottleneck=None if source.bottleneck == "unknown" else source.bottleneck,
    )


def _with_elements(pairs: list[tuple[BrickRow, float]], total: int | None) -> list[BrickRow]:
    """Works out each row's elements from its throughput. The exact total settles the rounding."""
    counts = [round(rate * row.total_ns / 1e9) for row, rate in pairs]
    missing = 0 if total is None else total - sum(counts)
    rows = []
    for (row, rate), count in zip(pairs, counts, strict=True):
        seconds = row.total_ns / 1e9
        reach = 0.999 * _DOUBT_A_SECOND * seconds
        low, high = rate * seconds - reach - count, rate * seconds + reach - count
        change = min(max(missing, int(min(low, 0)), -count), int(max(high, 0)))
        missing -= change
        rows.append(replace(row, elements=count + change or None))
    return rows


def pmat_json(profile: Aggregates) -> str:
    rows = sorted(profile.bricks_by_name(), key=lambda row: -row.total_ns)
    total_ns, elements = sum(r.total_ns for r in rows), sum(r.elements or 0 for r in rows)
    whole = {
        "total_tokens": str(elements),
        "total_ns": str(total_ns),
        "total_throughput": ratio(elements, total_ns / 1e9, 1),
        "bricks": f"[{','.join(_written(row, total_ns) for row in rows)}]",
    }
    return json_object(whole) + "\n"


def _written(row: BrickRow, total_ns: int) -> str:
    spelling = row.stated_name or ""
    has_ratio = row.bytes_out or row.stated_zero_ratio
    return json_object(
        {
            "name": json.dumps(spelling if identify_brick(spelling)[0] == row.name else row.name),
            **duration_keys(row.duration),
            "throughput": ratio(row.elements, row.total_ns / 1e9, 1),
            "pct": ratio(100 * row.total_ns, total_ns, 1),
            "total_bytes": str(row.bytes_in or 0),
            "compression_ratio": ratio(row.bytes_in, row.bytes_out) if has_ratio else "1.00",
            "throughput_gbps": ratio(row.bytes_in, row.total_ns),
            "bottleneck": json.dumps(
                row.bottleneck if row.bottleneck in _BOTTLENECKS else "unknown"
            ),
        }
    )
