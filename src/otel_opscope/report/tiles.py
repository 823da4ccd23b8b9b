"""Tiles by level."""

from otel_opscope.data.profile import Aggregates
from otel_opscope.report.layout import ABSENT, Table, as_text

_HEADER = ("tile", "samples", "avg µs", "GFLOP/s", "FLOP/byte", "elements a sample")


def tile_table(profile: Aggregates) -> str:
    return as_text(tile_rows(profile).lines() or ["No tiles were timed."])


def tile_rows(profile: Aggregates) -> Table:
    rows = [
        (
            row.level,
            f"{row.count:,}",
            _ratio(row.total_ns, 1e3 * row.count),
            _ratio(row.flops, max(0, row.total_ns - row.uncosted_ns)),
            _ratio(row.intensity, 1),
            _ratio(row.elements_a_call, 1, decimals=0),
        )
        for row in profile.tiles_by_level()
    ]
    return Table("Tiles", _HEADER, rows)


def _ratio(amount: float | None, per: float, decimals: int = 2) -> str:
    return ABSENT if amount is None or not per else f"{amount / per:,.{decimals}f}"
