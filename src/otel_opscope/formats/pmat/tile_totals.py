"""Reads and writes trueno's tile totals, which have a row for each level of tile."""

import json
import re
from typing import BinaryIO

from msgspec import Struct

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import TileRow, merge_rows
from otel_opscope.data.vocabulary import TILE_LEVELS
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.pmat.rows import Timing, duration_keys, json_object, newest_totals, ratio
from otel_opscope.formats.text.log_noise import document_text
from otel_opscope.formats.validation import checked, choice

_SIGN = re.compile(rb'"(tile_profiling_enabled|total_elements)"\s*:', re.IGNORECASE)
_ROWS = re.compile(rb'"(tile_profiling_enabled|tiles)"\s*:', re.IGNORECASE)


class _Tile(Timing, kw_only=True):
    level: str
    gflops: float | None = None
    arithmetic_intensity: float | None = None
    total_elements: int | None = None
    total_flops: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.level = choice(self.level, TILE_LEVELS, "level")


class _TileTotals(Struct):
    tiles: list[_Tile]
    tile_profiling_enabled: bool | None = None


def recognises(head: bytes) -> bool:
    return bool(_SIGN.search(head) and _ROWS.search(head))


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    return read_text(document_text(stream), options)


def read_text(text: str, options: ReadOptions) -> Aggregates:
    keys = {"tiles", "tile_profiling_enabled"}
    source = checked(newest_totals(text, keys, _ROWS, "pmat tile totals", options), _TileTotals)
    rows = merge_rows(_row(tile) for tile in source.tiles if tile.count)
    enabled = source.tile_profiling_enabled
    return Aggregates(tiles=rows, tile_profiling=None if enabled == bool(rows) else enabled)


def _row(tile: _Tile) -> TileRow:
    return TileRow(
        level=tile.level,
        duration=tile.duration,
        flops=tile.total_flops or None,
        elements=tile.total_elements or None,
        uncosted_ns=0 if tile.total_flops else tile.total_ns,
        unsized=0 if tile.total_elements else tile.count,
    )


def pmat_tiles_json(profile: Aggregates) -> str:
    rows = [
        json_object(
            {
                "level": json.dumps(row.level),
                **duration_keys(row.duration),
                "gflops": ratio(row.flops, row.total_ns),
                "arithmetic_intensity": ratio(row.intensity, 1),
                "total_elements": str(row.elements or 0),
                "total_flops": str(row.flops or 0),
            }
        )
        for row in profile.tiles_by_level()
    ]
    enabled = bool(rows) if profile.tile_profiling is None else profile.tile_profiling
    whole = {"tile_profiling_enabled": json.dumps(enabled), "tiles": f"[{','.join(rows)}]"}
    return json_object(whole) + "\n"
