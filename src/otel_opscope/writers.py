"""The formats that a profile can be shown or saved in."""

from collections.abc import Callable

from otel_opscope.data.pgo import PgoProfile
from otel_opscope.data.profile import TABLES, Aggregates
from otel_opscope.formats.pgo.as_json import pgo_json
from otel_opscope.formats.pgo.as_pickle import pgo_pickle
from otel_opscope.formats.pgo.bricks import as_pgo
from otel_opscope.formats.pmat.brick_totals import pmat_json
from otel_opscope.formats.pmat.tile_totals import pmat_tiles_json
from otel_opscope.formats.saved.profile_json import profile_json
from otel_opscope.report.page.document import html_report
from otel_opscope.report.pgo import function_table, pgo_report, pgo_summary
from otel_opscope.report.phases import mean_phase_tables
from otel_opscope.report.steps import encode_tables
from otel_opscope.report.summary import category_table, summary, tile_table
from otel_opscope.report.text import text_report

WRITERS: dict[str, Callable[[Aggregates], str | bytes]] = {
    "text": text_report,
    "json": profile_json,
    "html": html_report,
    "summary": summary,
    "categories": category_table,
    "tiles": tile_table,
    "encode": encode_tables,
    "phases": mean_phase_tables,
    "pmat": pmat_json,
    "pmat-tiles": pmat_tiles_json,
    "pgo": lambda profile: pgo_json(as_pgo(profile)),
    "pgo-binary": lambda profile: pgo_pickle(as_pgo(profile)),
    "pgo-summary": lambda profile: pgo_summary(as_pgo(profile)),
}
BINARY = ("pgo-binary",)
# These show totals and shares, which a PGO profile does not have. None: nothing can stand in.
_FOR_PGO: dict[str, Callable[[PgoProfile], str] | None] = {
    "text": pgo_report,
    "summary": function_table,
    "categories": None,
    "pmat": None,
}
# The one table that each of these files is made from.
_MADE_FROM = {
    "pmat": "bricks",
    "pmat-tiles": "tiles",
    **dict.fromkeys(("pgo", "pgo-binary", "pgo-summary"), "bricks"),
}


def render(profile: Aggregates, format: str) -> bytes:
    """Writes a profile in one of `WRITERS`, or raises `ValueError` if that cannot show it."""
    name = format.lower() if isinstance(format, str) else None
    if name not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}")
    if name in _MADE_FROM and _has_only_others(profile, _MADE_FROM[name]):
        raise ValueError(f"it has no {_MADE_FROM[name]}, so there is nothing to write as {name}")
    if profile.pgo is None or name not in _FOR_PGO:
        written = WRITERS[name](profile)
    elif writer := _FOR_PGO[name]:
        written = writer(profile.pgo)
    else:
        raise ValueError(
            f"a PGO profile cannot be written as {name}: its times include callees, "
            "so they have no total or shares"
        )
    return written if isinstance(written, bytes) else written.encode()


def _has_only_others(profile: Aggregates, table: str) -> bool:
    """Whether a profile has rows, but none in this table. An empty one may give an empty file."""
    return not getattr(profile, table) and any(getattr(profile, other) for other in TABLES)
