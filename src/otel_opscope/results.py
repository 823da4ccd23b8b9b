"""What users hold: a profile and a taken step, with their reports and files.

Readers, writers and reports are imported when they are asked for: most hosts never need them.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.step import StepRecord

if TYPE_CHECKING:
    from otel_opscope.formats.options import ReadOptions
    from otel_opscope.formats.text.streams import Progress


@dataclass(frozen=True)
class Profile(Aggregates):
    """The sums of everything timed, from `snapshot()` or `load()`. It never changes.

    `steps`, `bricks`, `thunks`, `phases`, `kernels`, `tiles` and `requests` are tuples with a row
    for each set of labels. A row has `count`, `total_ns` and its other sums, which are None where
    they are unknown. `dropped` counts what was lost, and `overhead_ns` is our own time.
    `Profile.merge` adds several profiles exactly.
    """

    def summary(self) -> str:
        """Returns a text of the totals, then each brick and each category by time."""
        return self._render("summary").decode()

    def report(self) -> str:
        """Returns what `opscope report` prints: a verdict, then the bricks by lost time."""
        return self._render("text").decode()

    def save(self, path: str | os.PathLike[str], format: str = "json") -> None:
        """Writes a file, whole or not at all.

        Args:
            path: Where to write. Missing folders are made.
            format: `json` keeps everything, and `load` reads it back. `html` is the page, and
                `text` the report. The others are `summary`, `categories`, `tiles`, `encode`,
                `phases`, `pmat`, `pmat-tiles`, `pgo`, `pgo-binary` and `pgo-summary`.

        Raises:
            ValueError: The format is unknown, or cannot show this profile.
        """
        from otel_opscope.formats.text.files import write_atomically

        write_atomically(path, self._render(format))

    def _render(self, format: str) -> bytes:
        from otel_opscope.writers import render

        return render(self, format)


def read_profile_from(
    source: str | os.PathLike[str], options: "ReadOptions", progress: "Progress | None" = None
) -> Profile:
    from otel_opscope.formats.readers import read_stream
    from otel_opscope.formats.text.streams import open_stream

    try:
        with open_stream(source, progress) as stream:
            return Profile(**vars(read_stream(stream, options)))
    except ValueError as error:
        raise ValueError(f"{source_name(source)}: {error}") from None


def source_name(source: str | os.PathLike[str]) -> str:
    return "standard input" if source == "-" else os.fspath(source)


@dataclass(frozen=True)
class TakenStep(StepRecord):
    """One finished step, from `take_step()`.

    It has `wall_seconds`, `gpu_seconds`, `gap_seconds` (the first less the second) and
    `bottleneck`, and its `phases` and `kernels` in order. A phase with no GPU time shows 0, or None
    if it may have used a device.
    """

    def phase_table(self) -> str:
        """Returns a table of the step's phases, with their wall time, GPU time and gap."""
        from otel_opscope.report.phases import phase_table

        return phase_table([self])

    def encode_table(self) -> str:
        """Returns a table of its thunks by host time, with a verdict if its GPU time is known."""
        from otel_opscope.report.steps import encode_table

        return encode_table(self.thunks, self.wall_ns, self.whole.gpu_ns)

    def kernel_table(self) -> str:
        """Returns a table of the step's kernels in dispatch order, or "" if it had none."""
        from otel_opscope.report.phases import kernel_table

        return kernel_table([self])

    @staticmethod
    def median_table(taken: Iterable[StepRecord]) -> str:
        """Returns the `taken` steps' phase and kernel tables, as medians by model and kind."""
        from otel_opscope.report.phases import median_tables

        return median_tables(taken)
