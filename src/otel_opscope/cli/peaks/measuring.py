"""Measures the CPU in child processes, within what this process may use, and keeps the result."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import otel_opscope
from otel_opscope.cli.diagnostics import cause_of_exit
from otel_opscope.formats.text.files import write_atomically
from otel_opscope.ops import allowance
from otel_opscope.ops.datasheets import DataSheet
from otel_opscope.ops.measured_peaks import (
    measured,
    peaks_path,
    peaks_paths,
    spare_folder,
    with_measured,
)

# Without `site`, through which an environment may load anything into every Python.
NATIVE_PROGRAM = ("-S", "-m", "otel_opscope.ops.peak_kernel")
TORCH_PROGRAM = ("-m", "otel_opscope.cli.peaks.kernels")
NATIVE_SECONDS = 0.62
"""What the native program needs on an idle machine."""
_MIB = 1 << 20
_NATIVE_BYTES, _LEAST_BYTES_A_CORE, _INTERPRETER_BYTES = 256 * _MIB, 2 * _MIB, 8 * _MIB
_TORCH_BYTES = 1024 * _MIB  # more than any processor's caches hold
_LEAST_SHARE, _LEAST_SHARE_OF_A_QUOTA = 0.9, 0.6  # a quota's time comes in bursts
_TORCH_SECONDS, _DYING_SECONDS = 600, 0.02
Result = TypeVar("Result")


def has_kernel() -> bool:
    return importlib.util.find_spec("otel_opscope.ops.peak_kernel._kernel") is not None


def measure_natively(seconds: float, patience_seconds: float) -> list[DataSheet]:
    """Measures float32 and bandwidth with our C kernel, on all usable cores and on one."""
    cores = allowance.usable_cores()
    least_bytes = cores * _LEAST_BYTES_A_CORE
    most_bytes = min(max(_NATIVE_BYTES, least_bytes), _spare_bytes() - _INTERPRETER_BYTES)
    if most_bytes < least_bytes:
        raise ValueError("too little memory is free")
    root = str(Path(otel_opscope.__file__).parents[1])
    arguments = (*NATIVE_PROGRAM, cores, int(most_bytes), _least_share(cores), patience_seconds)
    sheets = []
    for line in _output_of(arguments, seconds, cwd=root, PYTHONPATH=root).splitlines():
        threads, flops, moved = line.split()
        # On a Mac, torch's products run on a matrix unit that our kernel cannot reach.
        rates = {} if sys.platform == "darwin" else {"float32": float(flops)}
        sheets.append(measured(int(threads), float(moved), rates))
    return sheets


def measure_with_torch() -> tuple[list[DataSheet], list[str]]:
    """Measures each dtype with torch. Also returns the names of the GPUs that torch sees."""
    cores = allowance.usable_cores()
    arguments = (*TORCH_PROGRAM, cores, int(min(_TORCH_BYTES, _spare_bytes())), _least_share(cores))
    found = json.loads(_output_of(arguments, _TORCH_SECONDS).strip().rpartition("\n")[2])
    return [measured(*each) for each in found["peaks"]], found["accelerators"]


def keep(sheets: list[DataSheet], *, replacing: bool) -> Path:
    def write(path: Path) -> Path:
        write_atomically(path, with_measured(*sheets, replacing=replacing).encode())
        return path

    return where_writable(write)


def where_writable(write: Callable[[Path], Result]) -> Result:
    """Calls `write` on the usual file of peaks, or if that fails on the spare one."""
    try:
        return write(peaks_path())
    except OSError:
        if folder := spare_folder():
            with contextlib.suppress(OSError):
                folder.mkdir(0o700, exist_ok=True)
                for spare in peaks_paths()[1:]:
                    return write(spare)
        raise


def _spare_bytes() -> float:
    return allowance.free_bytes() / 4


def _least_share(cores: int) -> float:
    share = allowance.cpu_share(cores)
    return _LEAST_SHARE if share == 1 else _LEAST_SHARE_OF_A_QUOTA * share


def _output_of(
    arguments: tuple[object, ...], seconds: float, cwd: str | None = None, **variables: str
) -> str:
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **variables},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
    )
    try:
        out, err = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ValueError(f"the measurement did not end within {seconds:.1f} s") from None
    finally:
        if child.returncode is None:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
                child.communicate(timeout=_DYING_SECONDS)
    if child.returncode or not out:
        raise ValueError(cause_of_exit(subprocess.CompletedProcess((), child.returncode, out, err)))
    return out
