"""The running sums behind each kind of label set. The ledger's lock guards them."""

from bisect import bisect_left
from typing import Any, NamedTuple

from otel_opscope.core.native import recorder
from otel_opscope.core.sites import PHASE
from otel_opscope.data.distribution import ADVISED_NS, Spread
from otel_opscope.data.profile import Peaks


class RegionSums(recorder.Series):
    """The sums of one brick, thunk, phase, tile or kernel, with the peaks that judge it."""

    def __init__(self, kind: int, labels: tuple[str, ...], *, folded: bool) -> None:
        super().__init__()
        self.kind, self.labels, self.folded = kind, labels, folded
        self.stated_bottleneck: str | None = None
        self.first = Spread()
        self.peaks: Peaks | None = None
        self.last_peaks: Peaks | None = None  # what its floors were judged by, even after shutdown
        if kind == PHASE:
            self.gpu, self.gap = recorder.Series(), recorder.Series()

    def use_peaks(self, peaks: Peaks | None) -> None:
        self.peaks, self.last_peaks = peaks, peaks or self.last_peaks
        self.peak_flops = (peaks and peaks.flops_per_second) or 0.0
        self.peak_bytes = (peaks and peaks.bytes_per_second) or 0.0


class EngineLoad(NamedTuple):
    """What one scheduler last said of its queue and cache. None is unknown."""

    active: int | None
    waiting: int | None
    cache_used: float | None


class Activity(recorder.Activity):
    """A model's requests, open steps and load."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.has_had_requests = self.has_steps_elsewhere = False
        self.engines: dict[int, EngineLoad] = {}
        self.preemptions: int | None = None
        self.told_between_steps_ns = 0


class Scope(recorder.Scope):
    """The sums of one model and kind of step, and the table of the series timed inside them."""

    def __init__(self, model: str, kind: str, activity: Activity) -> None:
        super().__init__(kind, activity)
        self.model, self.kind = model, kind
        self.more: dict[str, int] = {}
        """Sums that the recorder does not keep, or that came late, named as a StepRow's fields."""
        self.pace: Any = None  # the governor's
        self.is_compiled = False
        self.engine: str | None = None
        """An engine sets these two on its detailed steps, so that a diff can tell engines apart."""

    def forget_pace(self) -> None:
        self.pace, self.countdown = None, 0
        self.take_unseen()

    def note_detailed(self, step: Any) -> None:
        """Adds a finished detailed step to the sums by which reports judge the sample's error."""
        weight = step.weight
        if weight == 1 and "squared_weights" not in self.more:
            self.add_more(first_steps=1, first_ns=max(0, step.wall_ns - step.overhead_ns))
            for sums, _, ns in step.contents.totals:
                if sums.sampled:
                    sums.first += Spread(1, ns, ns * ns)
        self.add_more(
            squared_weights=weight * weight,
            detailing_ns=min(step.overhead_ns, step.wall_ns),
            represented_cached_tokens=weight * (step.cached_tokens or 0),
        )

    def add_more(self, **amounts: int | None) -> None:
        """Adds to the sums in `more`. An amount of None is unknown, and is left out."""
        sums = self.more
        for name, amount in amounts.items():
            if amount is not None:
                sums[name] = sums.get(name, 0) + amount


class RequestSeries(recorder.Series):
    """One of a request's durations, also counted against the GenAI conventions' bounds."""

    def __init__(self) -> None:
        super().__init__()
        self.advised = [0] * len(ADVISED_NS)

    def observe(self, ns: int) -> None:
        self.add(ns)
        self.advised[bisect_left(ADVISED_NS, ns)] += 1

    def read_advised(self, clear: bool) -> list[int]:
        counts = self.advised
        self.advised = [0] * len(counts) if clear else counts.copy()
        return counts


class RequestSums:
    """The durations of one label set's requests.

    They are named as a RequestRow's fields, and are in the order of an ended request's times.
    """

    def __init__(self) -> None:
        self.duration = RequestSeries()
        self.first_token = RequestSeries()
        self.per_output_token = RequestSeries()
        self.waiting = RequestSeries()
        self.prefill = RequestSeries()
        self.decode = RequestSeries()
