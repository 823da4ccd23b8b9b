"""Measures the CPU's peak FLOP/s and bytes/s, and keeps them. An op's floor, the
least time that it could take, is worked out from these.

It keeps every core busy for some seconds, and refuses a machine that is busy
already. It measures one core, and all that this process may use. Without torch
it measures float32 and memory. With torch it adds bfloat16, float16 and
float64, and shows the data sheet of each GPU that torch sees.

The result replaces what was known of this kind of CPU, in
~/.cache/otel-opscope/peaks.json, which XDG_CACHE_HOME or OPSCOPE_PEAKS_FILE
moves. Running servers pick it up. `opscope run` makes a quicker measurement by
itself if there is none.

exit status: 0, or 2 if nothing could be measured or kept.
"""

import argparse
import importlib.util
import sys
from dataclasses import replace

from otel_opscope.cli.diagnostics import tell
from otel_opscope.cli.options import PEAK_VARIABLES
from otel_opscope.cli.peaks import measuring
from otel_opscope.ops.datasheets import DataSheet, find_data_sheet
from otel_opscope.report.layout import as_text, printable, scaled, significant, table

_MOST_SECONDS, _PATIENCE_SECONDS = 30, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(chosen: argparse.Namespace) -> int:
    cpus, accelerators = measure()
    parts = [_lines(sheet.names[0], sheet, "measured") for sheet in cpus]
    for name in accelerators:
        if sheet := find_data_sheet(name):
            parts.append(_lines(name, sheet, "data sheet"))
        else:
            parts.append([printable(f"{name}: not in the table; set {PEAK_VARIABLES}")])
    sys.stdout.write("\n".join(map(as_text, parts)))
    keep(cpus)
    return 0


def measure() -> tuple[list[DataSheet], list[str]]:
    """The peaks of all usable cores and of one, and the accelerators that torch can see."""
    has_kernel, has_torch = measuring.has_kernel(), importlib.util.find_spec("torch") is not None
    if not (has_kernel or has_torch):
        raise ValueError("needs our C kernel or torch: reinstall with a C compiler, or add torch")
    native = measuring.measure_natively(_MOST_SECONDS, _PATIENCE_SECONDS) if has_kernel else []
    if not has_torch:
        tell("Without torch, only float32 is measured. Other dtypes get a floor from their bytes.")
        return native, []
    tell("Measuring each dtype with torch...")
    try:
        by_torch, accelerators = measuring.measure_with_torch()
    except ValueError as error:
        if not native:
            raise
        tell(f"Only float32 was measured, as torch's part failed: {error}")
        return native, []
    return list(map(_best_of, by_torch, native or by_torch)), accelerators


def keep(cpus: list[DataSheet]) -> None:
    tell(f"Kept in {measuring.keep(cpus, replacing=True)}")


def _best_of(by_torch: DataSheet, native: DataSheet) -> DataSheet:
    flops = {
        dtype: max(peak, native.flops_per_second.get(dtype, 0))
        for dtype, peak in by_torch.flops_per_second.items()
    }
    moved = max(by_torch.bytes_per_second, native.bytes_per_second)
    return replace(by_torch, bytes_per_second=moved, flops_per_second=flops)


def _lines(name: str, sheet: DataSheet, source: str) -> list[str]:
    rows = [
        (dtype, scaled(peak, "FLOP/s"), significant(peak / sheet.bytes_per_second))
        for dtype, peak in sheet.flops_per_second.items()
    ]
    title = printable(f"{name}, {source}: memory {scaled(sheet.bytes_per_second, 'B/s')}")
    return [title, *table(("dtype", "arithmetic", "ridge (FLOP/byte)"), rows)]
