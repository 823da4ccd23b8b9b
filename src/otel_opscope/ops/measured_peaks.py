"""The file of measured peaks, with an entry for each kind of CPU and number of cores."""

import contextlib
import json
import logging
import os
import sys
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from otel_opscope.ops.allowance import affinity_cores, op_threads, usable_cores
from otel_opscope.ops.datasheets import DataSheet

DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""What reading a damaged file may raise."""
_log = logging.getLogger("otel_opscope")


def peaks_path() -> Path:
    if chosen := os.environ.get("OPSCOPE_PEAKS_FILE"):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "otel-opscope", "peaks.json")


def spare_folder() -> Path | None:
    """A folder that stands in for a home that cannot be written to, as in many containers."""
    if os.environ.get("OPSCOPE_PEAKS_FILE") or os.name != "posix":
        return None
    name = f"otel-opscope-{os.geteuid()}-{zlib.crc32(bytes(peaks_path())):08x}"
    return Path(os.environ.get("TMPDIR") or "/tmp", name)


def peaks_paths() -> list[Path]:
    """The usual file, and the spare one if its folder is this user's: anybody could make it."""
    with contextlib.suppress(OSError):
        if (folder := spare_folder()) and folder.lstat().st_uid == os.geteuid():
            return [peaks_path(), folder / "peaks.json"]
    return [peaks_path()]


def file_versions() -> list[tuple[int, int, int, Path]]:
    """Identifies the files that exist, the oldest first. It changes when one is written."""
    versions = []
    for path in peaks_paths():
        with contextlib.suppress(OSError):
            status = path.stat()
            versions.append((status.st_mtime_ns, status.st_ino, status.st_size, path))
    return sorted(versions)


def cpu_name(cores: int | None = None) -> str:
    """The processor and a number of its cores, since the peaks depend on both."""
    cores = cores or affinity_cores()
    return f"{_processor()} ({cores} {'core' if cores == 1 else 'cores'})"


def read_measured(threads: int | None = None) -> DataSheet | None:
    """The peaks of ops on that many threads. A damaged file is the same as none, with a warning."""
    try:
        return find_measured(threads or op_threads())
    except DAMAGE as error:
        _log.warning("Ignoring %s (%r); run `opscope peaks` to rewrite it", peaks_path(), error)
        return None


def find_measured(threads: int) -> DataSheet | None:
    """The measured peaks for ops on that many threads, or None.

    Between one core and all, it is that many times one core's, but no more than those of all. It is
    never the peaks of fewer cores than the threads can use, since an op would beat those.
    """
    if not (entries := _read_entries()):
        return None
    cores = usable_cores()
    threads = min(threads, cores)
    if exact := _sheet(entries, threads):
        return exact
    # A file from before quotas were heeded names all the cores that the affinity allows.
    whole, one = _sheet(entries, cores) or _sheet(entries, affinity_cores()), _sheet(entries, 1)
    if not (whole and one):
        return whole
    flops = {
        dtype: min(peak, threads * one.flops_per_second.get(dtype, peak))
        for dtype, peak in whole.flops_per_second.items()
    }
    return measured(threads, min(whole.bytes_per_second, threads * one.bytes_per_second), flops)


def measured(cores: int, bytes_per_second: float, flops: dict[str, float]) -> DataSheet:
    return DataSheet((cpu_name(cores),), bytes_per_second, flops, "measured")


def with_measured(*sheets: DataSheet, replacing: bool = True) -> str:
    """The file's text with these entries in it. Machines may share a home folder."""
    try:
        entries = _read_entries()
    except DAMAGE:
        entries = {}
    for sheet in sheets:
        name, flops = sheet.names[0], dict(sheet.flops_per_second)
        with contextlib.suppress(*DAMAGE):  # dtypes that only torch can measure are kept
            flops = _flops(entries[name]) | flops
        if replacing or name not in entries:
            entries[name] = {"bytes_per_second": sheet.bytes_per_second, "flops_per_second": flops}
    return json.dumps({"format": "opscope-peaks", "version": 1, "cpus": entries}, indent=2) + "\n"


@cache
def _processor() -> str:
    import platform

    try:
        with open("/proc/cpuinfo", errors="replace") as lines:
            found = (line.partition(":")[2] for line in lines if line.startswith("model name"))
            return next(found, platform.machine()).strip()
    except OSError:
        return platform.machine()


def _read_entries() -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for *_, path in file_versions():
        if not path.is_file():  # a pipe would keep us waiting
            raise ValueError("it is not a file")
        entries.update(json.loads(path.read_bytes())["cpus"])
    return entries


def _sheet(entries: dict[str, Any], cores: int) -> DataSheet | None:
    if (entry := entries.get(cpu_name(cores))) is None:
        return None
    return measured(cores, _positive(entry["bytes_per_second"]), _flops(entry))


def _flops(entry: dict[str, Any]) -> dict[str, float]:
    return {dtype: _positive(peak) for dtype, peak in entry["flops_per_second"].items()}


def _positive(peak: object) -> float:
    if not (isinstance(peak, int | float) and 0 < peak <= sys.float_info.max):
        raise ValueError(f"{peak!r} is not a peak")
    return float(peak)
