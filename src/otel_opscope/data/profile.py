"""A profile's sums, and the peaks that its floors were judged by."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar

from otel_opscope.data.close_up import CloseUp
from otel_opscope.data.host import HostTimes
from otel_opscope.data.pgo import PgoProfile, merge_pgo
from otel_opscope.data.rows import (
    BrickRow,
    DropRow,
    ModelRow,
    PhaseRow,
    RegionRow,
    RequestRow,
    StepRow,
    TileRow,
    combine,
    merge_rows,
)
from otel_opscope.data.vocabulary import TILE_LEVELS

TABLES = (
    "steps",
    "bricks",
    "thunks",
    "phases",
    "kernels",
    "tiles",
    "requests",
    "models",
    "dropped",
)
HALF_DTYPES = ("bfloat16", "float16")
MEASURABLE_DTYPES = ("float32", *HALF_DTYPES, "float64")
"""Those whose peak FLOP/s `opscope peaks` measures with torch."""


@dataclass(frozen=True)
class Peaks:
    """What one device allows for one dtype, and where each figure came from."""

    device: str
    name: str
    dtype: str
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    flops_source: str = ""
    bytes_source: str = ""


AnyProfile = TypeVar("AnyProfile", bound="Aggregates")


@dataclass(frozen=True)
class Aggregates:
    """A profile's sums, as tables of rows. Every reader makes one, and every writer takes one."""

    steps: tuple[StepRow, ...] = ()
    bricks: tuple[BrickRow, ...] = ()
    thunks: tuple[RegionRow, ...] = ()
    phases: tuple[PhaseRow, ...] = ()
    kernels: tuple[RegionRow, ...] = ()
    tiles: tuple[TileRow, ...] = ()
    requests: tuple[RequestRow, ...] = ()
    models: tuple[ModelRow, ...] = ()
    dropped: tuple[DropRow, ...] = ()
    peaks: tuple[Peaks, ...] = ()
    overhead_ns: int = 0
    wall_ns: int = 0
    """How long was recorded, added up over processes."""
    tile_profiling: bool | None = None
    """What a pmat file said, where that differs from whether it has tiles."""
    pgo: PgoProfile | None = None
    """Of a PGO profile, whose functions are also in `bricks`."""
    close_up: CloseUp = field(default=CloseUp(), compare=False, repr=False)
    """It comes from a sample, so profiles with equal sums are equal whatever it holds."""
    host: HostTimes = field(default=HostTimes(), compare=False, repr=False)
    run_id: str = field(default="", compare=False, repr=False)
    """Shared by the saves of one run, each of which holds the earlier ones. A part has none."""

    @property
    def tokens(self) -> dict[str, int]:
        """The `input` and `output` tokens of all steps."""
        return {
            "input": sum(row.input_tokens or 0 for row in self.steps),
            "output": sum(row.output_tokens or 0 for row in self.steps),
        }

    def bricks_by_name(self) -> tuple[BrickRow, ...]:
        """The bricks, summed into one row for each name, whatever their other labels."""
        blank: dict[str, Any] = {label: "" for label in BrickRow.LABELS if label != "name"}
        return merge_rows(replace(row, **blank) for row in self.bricks if row.count)

    def tiles_by_level(self) -> list[TileRow]:
        """The tiles from macro to micro, without empty levels."""
        rows = (row for row in self.tiles if row.count)
        return sorted(rows, key=lambda row: TILE_LEVELS.index(row.level))

    @classmethod
    def merge(cls: type[AnyProfile], profiles: Iterable["Aggregates"]) -> AnyProfile:
        """Returns the exact sum of `profiles`, whatever their order."""
        parts = list(profiles)
        for part in parts:
            if not isinstance(part, Aggregates):
                raise TypeError(f"only profiles can be merged, not {type(part).__name__}")
        pgo = [part.pgo for part in parts if part.pgo is not None]
        timings = (part for part in parts if part.pgo is None)
        if pgo and any(getattr(part, table) for part in timings for table in TABLES):
            raise ValueError("a PGO profile can be merged only with other PGO profiles")
        tables: dict[str, Any] = {
            table: merge_rows(row for part in parts for row in getattr(part, table))
            for table in TABLES
        }
        runs = [part.run_id for part in parts if part.run_id or vars(part) != vars(_NOTHING)]
        return cls(
            **tables,
            peaks=distinct_peaks(peaks for part in parts for peaks in part.peaks),
            overhead_ns=sum(part.overhead_ns for part in parts),
            wall_ns=sum(part.wall_ns for part in parts),
            tile_profiling=reduce(combine, (part.tile_profiling for part in parts), None),
            pgo=merge_pgo(pgo) if pgo else None,
            close_up=CloseUp.merge(part.close_up for part in parts),
            host=sum((part.host for part in parts), HostTimes()),
            run_id=runs[0] if len(runs) == 1 else "",
        )


_NOTHING = Aggregates()


def distinct_peaks(peaks: Iterable[Peaks]) -> tuple[Peaks, ...]:
    return tuple(sorted(set(peaks), key=repr))
