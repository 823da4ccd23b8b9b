"""Measures the CPU's peaks before `opscope run` starts its command, if they are not known.

That takes under a second, and the command starts whatever goes wrong. A small file beside the peaks
is the lock that lets one launcher measure at a time. It also records how long failed tries took, so
that launchers on a machine that cannot be measured stop trying for a day.
"""

import contextlib
import os
import time
import zlib
from pathlib import Path
from typing import BinaryIO

from otel_opscope.cli.peaks import measuring
from otel_opscope.ops.allowance import usable_cores
from otel_opscope.ops.measured_peaks import DAMAGE, cpu_name, find_measured, peaks_path
from otel_opscope.runtime.settings import Settings

MOST_SECONDS = 0.9
_MOST_WASTED_SECONDS, _FORGIVEN_AFTER_SECONDS = 0.7, 24 * 3600
_PATIENCE_SECONDS, _POLL_SECONDS = 0.2, 0.02


def ensure_peaks(settings: Settings) -> str | None:
    """Measures if need be. Never raises: returns what to tell the user if there are no peaks."""
    if settings.peak_flops_per_second and settings.peak_bytes_per_second:
        return None
    try:
        _measure_if_unknown(settings, time.monotonic() + MOST_SECONDS)
    except Exception as error:
        return f"ops on this CPU have no roofline until you run `opscope peaks` once ({error})"
    return None


def _measure_if_unknown(settings: Settings, deadline: float) -> None:
    if _is_known():
        return
    if not settings.measure_peaks:
        raise ValueError("OPSCOPE_MEASURE_PEAKS is off")
    if not measuring.has_kernel():
        raise ValueError("our C kernel was not built, so that needs torch")
    with measuring.where_writable(_open_tries) as tries:
        has_lock = _lock(tries, deadline)
        if _is_known():
            return
        if not has_lock or deadline - time.monotonic() < measuring.NATIVE_SECONDS:
            raise ValueError("another launcher was measuring")
        if (wasted := _wasted_seconds(tries)) >= _MOST_WASTED_SECONDS:
            raise ValueError("measuring it has failed in the last day")
        started = time.monotonic()
        _note(tries, wasted)  # first, so that a full disk is found before measuring
        try:
            sheets = measuring.measure_natively(deadline - started, _PATIENCE_SECONDS)
            measuring.keep(sheets, replacing=False)
        finally:
            _note(tries, wasted + time.monotonic() - started)
        with contextlib.suppress(OSError):
            os.unlink(tries.name)


def _is_known() -> bool:
    try:
        return find_measured(usable_cores()) is not None
    except DAMAGE:  # it may be some other file of the user's, so it is not replaced unasked
        if (path := peaks_path()).is_file() and not path.stat().st_size:
            return False
        raise ValueError(f"{path} cannot be read") from None


def _open_tries(peaks: Path) -> BinaryIO:
    machine = zlib.crc32(cpu_name(usable_cores()).encode())
    peaks.parent.mkdir(parents=True, exist_ok=True)
    return open(peaks.with_name(f".{peaks.name}.{machine:08x}.tries"), "a+b", buffering=0)


def _lock(tries: BinaryIO, deadline: float) -> bool:
    """Waits for any other launcher, as starting our command would spoil its measurement."""
    import fcntl

    while time.monotonic() < deadline:
        try:
            fcntl.flock(tries, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
            continue
        except OSError:  # this file system has no locks; two measurements would refuse each other
            pass
        return True
    return False


def _wasted_seconds(tries: BinaryIO) -> float:
    tries.seek(0)
    with contextlib.suppress(ValueError):
        if abs(time.time() - os.fstat(tries.fileno()).st_mtime) < _FORGIVEN_AFTER_SECONDS:
            return float(tries.read(100))
    return 0.0


def _note(tries: BinaryIO, wasted_seconds: float) -> None:
    tries.truncate(0)
    tries.write(f"{wasted_seconds:.3f}\n".encode())
