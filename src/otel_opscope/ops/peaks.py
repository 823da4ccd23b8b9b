"""Finds a device's peaks: configured first, then a data sheet or this machine's measurement.

An op is judged by the rate of the dtype that it computes in, by its bytes alone if that rate is
unknown, and by the device's highest rate if it has no dtype. Nothing is ever measured in a running
server: `opscope run` does that before its command starts, and `opscope peaks` on request.
"""

import sys
from dataclasses import dataclass, field
from functools import lru_cache

from otel_opscope.data.profile import Peaks
from otel_opscope.ops.allowance import affinity_cores
from otel_opscope.ops.datasheets import DataSheet, find_data_sheet
from otel_opscope.ops.measured_peaks import cpu_name, file_versions, read_measured

_DTYPE_ALIASES = {
    "fp64": "float64",
    "double": "float64",
    "fp32": "float32",
    "float": "float32",
    "tf32": "tfloat32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8",
    "fp4": "float4",
}

_shared_peaks = lru_cache(256)(Peaks)  # so that a reader can tell equal ones by identity


@dataclass(frozen=True)
class PeakFinder:
    """Finds peaks for this process. Its first two fields are the configured ones, if any."""

    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    threads: int | None = None
    """That a CPU's ops run on. By default, those of the thread that first asks."""
    _read_once: list[tuple[object, DataSheet | None]] = field(
        default_factory=list, init=False, compare=False
    )

    def is_outdated(self) -> bool:
        """Whether the CPU has been measured again, or our cores have changed, since we looked."""
        return bool(self._read_once) and self._read_once[0][0] != _circumstances()

    def find(self, device: str, dtype: str, clock: str) -> Peaks | None:
        name, source, sheet = self._detect(device, clock)
        flops = self.flops_per_second or (_flops_for(sheet, dtype) if sheet else None)
        moved = self.bytes_per_second or (sheet.bytes_per_second if sheet else None)
        if not (flops or moved):
            return None
        return _shared_peaks(
            device,
            name,
            dtype,
            flops,
            moved,
            "configured" if self.flops_per_second else source if flops else "",
            "configured" if self.bytes_per_second else source if moved else "",
        )

    def _detect(self, device: str, clock: str) -> tuple[str, str, DataSheet | None]:
        if device == "cpu":
            sheet = self._measured()
            return sheet.names[0] if sheet else cpu_name(), "measured", sheet
        name = _accelerator_name(device)
        # Host time round an accelerator's work is not its execution, so no roof applies to it.
        return name, "datasheet", find_data_sheet(name) if clock == "device" else None

    def _measured(self) -> DataSheet | None:
        # Not `cached_property`: before Python 3.12 it takes a lock, which a fork could inherit.
        if not self._read_once:
            self._read_once.append((_circumstances(), read_measured(self.threads)))
        return self._read_once[0][1]


def _circumstances() -> object:
    return file_versions(), affinity_cores()


Roofs = tuple[float | None, float | None]


@lru_cache(maxsize=256)
def file_peaks(name: str, dtype: str, clock: str, stated: Roofs, configured: Roofs) -> Peaks | None:
    """The peaks of a device that a file names: the user's, the file's, or else a data sheet's."""
    offers = {"configured": configured, "file": stated}
    if clock == "device" and (sheet := find_data_sheet(name)):
        offers["datasheet"] = _flops_for(sheet, dtype), sheet.bytes_per_second
    (flops, flops_source), (moved, bytes_source) = (
        next(((roofs[side], source) for source, roofs in offers.items() if roofs[side]), (None, ""))
        for side in (0, 1)
    )
    peaks = Peaks(name, name, dtype, flops, moved, flops_source, bytes_source)
    return peaks if flops or moved else None


def _flops_for(sheet: DataSheet, dtype: str) -> float | None:
    if not dtype:
        # Only the highest peak is sure to give a floor, whatever the dtype was.
        return max(sheet.flops_per_second.values(), default=None)
    dtype = dtype.lower()
    if dtype.startswith(("float8", "float4")):
        dtype = dtype.partition("_")[0]
    return sheet.flops_per_second.get(_DTYPE_ALIASES.get(dtype, dtype))


def _accelerator_name(device: str) -> str:
    """The name of `cuda:N`, without ever starting CUDA. Any other text is a name already."""
    kind, _, index = device.partition(":")
    cuda = sys.modules.get("torch.cuda")
    if kind != "cuda" or cuda is None or not cuda.is_initialized():
        return device
    if index and not (index.isdecimal() and int(index) < cuda.device_count()):
        return device
    return str(cuda.get_device_name(int(index) if index else None))
