"""The change in one part or in a whole step, and what to make of it."""

from dataclasses import dataclass
from math import copysign, fsum
from typing import Literal

from otel_opscope.report.losses import Section

Unit = Literal["token", "step", "run"]
Verdict = Literal["slower", "faster", "load", "noise", "same", "unjudged"]
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Change:
    """How one part, or the whole step, changed. Times are for one unit of its comparison."""

    name: str
    category: str
    before_ns: float
    after_ns: float
    work_ns: float | None = None
    """How far the floor rose."""
    load_ns: float = 0.0
    """As much of the change as a different batch or context can explain."""
    noise_ns: float | None = None
    """None where no spread was recorded, and the change is taken at face value."""
    judged: bool = True

    @property
    def ns(self) -> float:
        return self.after_ns - self.before_ns

    @property
    def efficiency_ns(self) -> float | None:
        return None if self.work_ns is None else self.ns - self.work_ns

    @property
    def verdict(self) -> Verdict:
        """`slower` or `faster` beyond both noise and load; else which of those explains it.

        It is `unjudged` where a side has only one step, which may be a cold one.
        """
        rounding_ns = _ROUNDING * abs(self.before_ns)
        if abs(self.ns) <= rounding_ns:
            return "same"
        if not self.judged:
            return "unjudged"
        beyond_ns, chance_ns = self.ns - self.load_ns, (self.noise_ns or 0) + rounding_ns
        if abs(beyond_ns) > chance_ns:
            return "slower" if beyond_ns > 0 else "faster"
        return "load" if abs(self.ns) > chance_ns else "noise"

    @property
    def real_ns(self) -> float:
        """The change less the load's part, or 0 unless it is beyond noise."""
        return self.ns - self.load_ns if self.verdict in ("slower", "faster") else 0.0


@dataclass(frozen=True)
class StepLoad:
    """The mean size of a run's steps."""

    tokens_a_step: float | None = None
    sequences_a_step: float | None = None
    context_tokens_a_sequence: float | None = None


def load_of(section: Section) -> StepLoad:
    if (steps := section.steps) is None:
        return StepLoad()
    context = steps.context_tokens or (steps.input_tokens if steps.step == "prefill" else 0)
    return StepLoad(
        section.tokens / steps.count or None,
        (steps.sequences or 0) / steps.count or None,
        (context or 0) / (steps.sequences or steps.count) or None,
    )


def load_factors(
    before: StepLoad, after: StepLoad, unit: str, reads_context: bool
) -> tuple[float, float]:
    """The least and the most that load can multiply a time by.

    A step's time is taken to lie between constant and proportional, in its batch and its context.
    """
    batch = _ratio(before.tokens_a_step, after.tokens_a_step)
    batch = batch or _ratio(before.sequences_a_step, after.sequences_a_step) or 1
    context = _ratio(before.context_tokens_a_sequence, after.context_tokens_a_sequence)
    by_batch = 1 / batch if unit == "token" else batch
    by_context = context if context and reads_context else 1
    return min(1, by_batch) * min(1, by_context), max(1, by_batch) * max(1, by_context)


def _ratio(before: float | None, after: float | None) -> float | None:
    return after / before if before and after else None


@dataclass(frozen=True)
class Side:
    """What one of the two runs was."""

    title: str
    model: str
    step: str
    steps: int | None
    detailed: int | None
    tokens: int | None
    load: StepLoad
    set_aside_ns: float
    """The slowest step's extra time, which is in none of the figures."""
    engine: str | None = None


def other_engines(before: Side, after: Side) -> tuple[str, str] | None:
    """The engines before and after, if they are known to differ."""
    old, new = before.engine, after.engine
    return (old, new) if old and new and old != new else None


@dataclass(frozen=True)
class Comparison:
    """How one kind of step changed between two runs, part by part."""

    before: Side
    after: Side
    unit: Unit
    parts: tuple[Change, ...]
    """The worst first."""
    whole: Change | None
    """None where the parts hold one another, as a function holds its callees."""
    notes: tuple[str, ...]
    categories: tuple[Change, ...] = ()
    """The sums of the parts, where they have a total."""

    @property
    def engines(self) -> tuple[str, str] | None:
        return other_engines(self.before, self.after)

    @property
    def base_ns(self) -> float:
        """What percentages are of."""
        return self.whole.before_ns if self.whole else max(x.before_ns for x in self.parts)

    @property
    def real_ns(self) -> float:
        """The change that is neither noise nor load. A brick can show it where the whole cannot."""
        if (whole := self.whole) is None:
            real = [part.real_ns for part in self.parts]
            return max(real) or min(real)
        if whole.real_ns:
            return whole.real_ns
        # Among many parts some pass their noise by chance, so only the excess counts.
        excess = (x.real_ns - copysign(x.noise_ns or 0, x.real_ns) for x in self.parts if x.real_ns)
        low_ns, high_ns = sorted((0, whole.ns - whole.load_ns))
        return min(max(fsum(excess), low_ns), high_ns)

    @property
    def real_percent(self) -> float:
        """`real_ns` as a percentage, rounded so that a change of just 5% is not above 5%."""
        return round(100 * self.real_ns / self.base_ns, 6) if self.base_ns else 0.0
