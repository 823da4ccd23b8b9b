"""Gives a trace's calls their floors and bottlenecks.

Peaks come from the user's settings, or else from the data sheet of the device that the trace names.
The machine that reads the trace plays no part, so a CPU's trace has floors only with the settings.
"""

from dataclasses import replace
from typing import NamedTuple

from otel_opscope.data.profile import Peaks
from otel_opscope.data.vocabulary import as_label
from otel_opscope.formats.torch_trace.records import Kind
from otel_opscope.formats.torch_trace.schema import Header
from otel_opscope.ops.datasheets import find_data_sheet
from otel_opscope.ops.peaks import PeakFinder
from otel_opscope.ops.roofline import floor_ns, roofline_bottleneck


class Verdict(NamedTuple):
    """Where one call ran, its cost, and its floor and bottleneck there."""

    clock: str
    device: str
    flops: int | None = None
    bytes: int | None = None
    floor_ns: float | None = None
    bottleneck: str = "unknown"
    shape: str | None = None


class Roofs:
    def __init__(self, header: Header, finder: PeakFinder) -> None:
        self._names = {
            position if device.id is None else device.id: as_label(device.name or "", "name")
            for position, device in enumerate(header.devices or ())
        }
        # ROCm numbers a kernel's device after the CPUs, so that number may not be in the header.
        models = set(self._names.values())
        self._only_name = models.pop() if len(models) == 1 else ""
        self._finder = finder
        self._verdicts: dict[tuple[Kind, int | None], Verdict] = {}
        self.used: set[Peaks] = set()
        self.unknown: set[str] = set()
        """The named devices for which we found no peaks."""

    def judge(self, kind: Kind, device: int | None) -> Verdict:
        verdict = self._verdicts.get((kind, device))
        if verdict is None:
            verdict = self._verdicts[kind, device] = self._judge(kind, device)
        return verdict

    def _judge(self, kind: Kind, device: int | None) -> Verdict:
        clock, label = ("host", "cpu") if device is None else ("device", f"cuda:{device}")
        if kind.cost is None:
            return Verdict(clock, label)
        flops, moved, shape = kind.cost
        name = "" if device is None else self._names.get(device, self._only_name)
        # Given "cpu" or "cuda:0", the finder would look at this machine.
        peaks = self._finder.find(name if find_data_sheet(name) else "", kind.dtype, "device")
        if peaks is None:
            self.unknown.update(filter(None, [name]))
            return Verdict(clock, label, flops, moved, shape=shape)
        terms = flops, moved, peaks.flops_per_second, peaks.bytes_per_second
        floor = floor_ns(*terms)
        if floor is not None:
            self.used.add(replace(peaks, device=label, name=name))
        return Verdict(clock, label, flops, moved, floor, roofline_bottleneck(*terms), shape)
