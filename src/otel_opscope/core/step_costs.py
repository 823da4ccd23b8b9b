"""Gives every step FLOPs, bytes and a floor from its counts, though none of its ops is timed."""

from collections.abc import Iterable
from weakref import WeakSet

from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.data.profile import Peaks

_judged: "WeakSet[StepCosts]" = WeakSet()


class StepCosts(recorder.StepCosts):
    """One model's cost. An engine teaches it that, and has it `charge` each step before its end.

    Floors are by whichever peaks are known when each step ends.
    """

    _device: str | None = None
    _dtypes: tuple[str, ...] = ()
    peaks: tuple[Peaks, ...] = ()

    def run_on(self, device: str | None, dtypes: Iterable[str]) -> None:
        """Says where the model computes, and in what. With no one device, there is no floor."""
        ledger.note_threads()
        with ledger.lock:
            self._device, self._dtypes = device, tuple(dtypes)
            _judged.add(self)
            self.find_peaks()
            _list_peaks()

    def find_peaks(self) -> None:
        device, finder = self._device, ledger.peak_finder
        clock = "host" if device == "cpu" else "device"
        found = [finder.find(device, dtype, clock) for dtype in self._dtypes] if device else []
        self.peaks = tuple(filter(None, found))
        # Of several dtypes, only the fastest one's rate is sure to give a floor.
        rates = [(each and each.flops_per_second) or 0.0 for each in found]
        self.peak_flops = max(rates) if rates and all(rates) else 0.0
        self.peak_bytes = max((each.bytes_per_second or 0.0 for each in self.peaks), default=0.0)


def _list_peaks() -> None:
    ledger.step_peaks = list({peaks: None for costs in list(_judged) for peaks in costs.peaks})


def _take_new_peaks() -> None:
    for costs in list(_judged):
        costs.find_peaks()
    _list_peaks()


ledger.on_new_peaks.append(_take_new_peaks)
