"""Phases and kernels: the timers that carry GPU time."""

import weakref
from typing import Any

from otel_opscope.core.decorating import Decorating
from otel_opscope.core.device_work import NO_COST, stopwatch_for
from otel_opscope.core.label_sets import RegionSums
from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import recorder
from otel_opscope.core.sites import KERNEL, PHASE, Site, named_site, to_ns
from otel_opscope.core.steps import Step, open_step


class Phase:
    """One run of a phase, which `with phase(...) as p` gives."""

    stopwatch: Any = None
    """What times it on a CUDA device, while it is open."""
    is_timed_for_owner = False
    _bricks_ns: int | None = None
    _unanswered_inside = 0
    _waiting_outer: "Phase | None" = None

    def __init__(self, site: Site, step: Step | None, outer: "Phase | None") -> None:
        self.site = site
        # Not the step itself: that would be a cycle through calls, which are never collected.
        self._step = step and weakref.ref(step)
        self.nested: bool = outer is not None and outer._is_in(step)
        self.wall_ns: int | None = None
        self.gpu_ns: int | None = None
        self.inner_gpu_ns: int | None = None
        self._sums: RegionSums | None = None

    @property
    def gpu_seconds(self) -> float | None:
        """Its GPU time. Set it in the body, or once afterwards when the device has answered."""
        return None if self.gpu_ns is None else self.gpu_ns / 1e9

    @gpu_seconds.setter
    def gpu_seconds(self, seconds: float | None) -> None:
        gpu_ns = None if seconds is None else to_ns(seconds, "gpu_seconds")
        if self.wall_ns is None:
            self.gpu_ns = gpu_ns
        elif self.gpu_ns is not None and not self.is_timed_for_owner:
            raise ValueError("this phase has ended and its GPU time has been counted")
        elif gpu_ns is not None:
            self.answer(gpu_ns)
            if self._step and (step := self._step()):
                step.count_gpu_time()

    @property
    def is_unanswered(self) -> bool:
        """Whether it may have used a device, and has no GPU time yet."""
        uses_device = self.site.device not in ("", "cpu") or self._unanswered_inside > 0
        return self.gpu_ns is None and uses_device

    @property
    def awaits_owner(self) -> bool:
        """Whether only its user can give its GPU time, and has yet to."""
        is_owners = self.site.device not in ("", "cpu") and not self.is_timed_for_owner
        return self.gpu_ns is None and is_owners

    def answer(self, gpu_ns: int, wall_ns: int | None = None) -> None:
        """Counts an ended phase's GPU time, once. `wall_ns` stands in for its own wall time."""
        with ledger.lock:
            if self.gpu_ns is not None:
                return
            self.gpu_ns = gpu_ns
            self._count_gpu_time(wall_ns)
            if outer := self._waiting_outer:
                outer._add_inner(gpu_ns)
                outer._unanswered_inside -= 1
                if outer.wall_ns is not None and outer._is_sum_of_parts:
                    outer.answer(outer.inner_gpu_ns or 0)

    @property
    def _is_sum_of_parts(self) -> bool:
        return not (self.is_timed_for_owner or self._unanswered_inside)

    def _is_in(self, step: Step | None) -> bool:
        return (self._step and self._step()) is step

    def _end(self, call: recorder.Call) -> None:
        self.wall_ns, self._sums = call.end_ns - call.start_ns, call.series
        if self._bricks_ns is not None:  # kernels and bricks may be two accounts of the same work
            self.inner_gpu_ns = max(self.inner_gpu_ns or 0, self._bricks_ns)
        if self.gpu_ns is None and self._is_sum_of_parts:
            self.gpu_ns = self.inner_gpu_ns
        self._count_gpu_time()
        if outer := _open_phase():
            with ledger.lock:
                outer._add_inner(self.gpu_ns)
                if self.is_unanswered:
                    self._waiting_outer = outer
                    outer._unanswered_inside += 1

    def _add_inner(self, gpu_ns: int | None) -> None:
        if gpu_ns is not None:
            self.inner_gpu_ns = (self.inner_gpu_ns or 0) + gpu_ns

    def _count_gpu_time(self, wall_ns: int | None = None) -> None:
        if self._sums is not None and self.wall_ns is not None and self.gpu_ns is not None:
            self._sums.gpu.add(self.gpu_ns)
            self._sums.gap.add(max(0, (wall_ns or self.wall_ns) - self.gpu_ns))


class PhaseTimer(Decorating):
    """What `phase` returns: a context manager and decorator that threads and tasks may share."""

    def __init__(self, site: Site) -> None:
        self._timer = recorder.Timer(site, PHASE, None, *NO_COST)

    def __reduce__(self) -> tuple[object, ...]:
        return PhaseTimer, (self._timer.site,)

    def __enter__(self) -> Phase:
        phase = self._new_phase()
        if (device := phase.site.device) and (stopwatch := stopwatch_for(device)):
            phase.stopwatch = stopwatch.start_phase(device)
            phase.is_timed_for_owner = phase.stopwatch is not None
        self._timer.__enter__().note = phase
        return phase

    def __exit__(self, *exception: object) -> None:
        if call := self._timer._leave():
            phase = call.note
            phase._end(call)
            if stopwatch := phase.stopwatch:
                phase.stopwatch = None
                stopwatch.stop(phase)

    def record(self, seconds: float, *, gpu_seconds: float | None = None) -> None:
        """Counts one phase that was measured elsewhere, by its wall `seconds` and `gpu_seconds`."""
        wall_ns = to_ns(seconds)
        gpu_ns = None if gpu_seconds is None else to_ns(gpu_seconds, "gpu_seconds")
        phase = self._new_phase()
        phase.gpu_ns = gpu_ns
        if call := self._timer._add(wall_ns):
            call.note = phase
            phase._end(call)

    def _new_phase(self) -> Phase:
        step = open_step()
        phase = Phase(self._timer.site, step, _open_phase())
        if step is not None:
            step.keep(step.phases, phase, "phase")
        return phase


def _open_phase() -> Phase | None:
    call = recorder.innermost(PHASE)
    return None if call is None else call.note


def add_brick_time(device: str, gpu_ns: int) -> None:
    """Adds a brick that the user measured on a device to the open phase, or else to the step."""
    step, outer = open_step(), _open_phase()
    if outer is not None:
        outer._bricks_ns = (outer._bricks_ns or 0) + gpu_ns
    if step is not None and (outer is None or not outer._is_in(step)):
        with ledger.lock:
            step.device_work().bricks_ns[device] += gpu_ns


def is_in_device_phase() -> bool:
    """Whether the open phase of this step will have a GPU time of its own."""
    outer = _open_phase()
    return outer is not None and outer.is_timed_for_owner and outer._is_in(open_step())


def phase(name: str, *, device: object = None) -> PhaseTimer:
    """Times a coarse segment of a step, with its GPU time and the gap from that to its wall time.

    Its GPU time is what you set as `gpu_seconds` on the value of the `with`, or what CUDA says, or
    else the sum of its kernels or of its device-clock bricks, whichever is greater.

    Args:
        name: The phase's name.
        device: Where its work runs, as text or a `torch.device`. On CUDA it is timed by two events
            on the current stream. With any device but the CPU you may set `gpu_seconds` once after
            the phase has ended; its step's spans wait half a second for that, or until `flush()`.
    """
    return PhaseTimer(named_site(PHASE, name, device))


def kernel(name: str, gpu_seconds: float) -> None:
    """Counts one execution on a device, which you measured. A step keeps them in this order.

    Args:
        name: The kernel's name.
        gpu_seconds: How long it ran. That adds to the GPU time of the open phase and step.
    """
    site, gpu_ns = named_site(KERNEL, name), to_ns(gpu_seconds, "gpu_seconds")
    if not ledger.enabled:
        return
    recorder.Timer(site, KERNEL, None, *NO_COST)._add(gpu_ns)
    step, outer = open_step(), _open_phase()
    if outer is not None:
        outer._add_inner(gpu_ns)
    if step is not None:
        step.keep(step.kernels, (site.name, gpu_ns), "kernel")
        if outer is None or not outer._is_in(step):
            step.loose_kernel_ns = (step.loose_kernel_ns or 0) + gpu_ns
