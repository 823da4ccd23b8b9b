"""What a model's passes cost, and how they add up to a step's cost and floor."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from otel_opscope.core.native.reference.series import Sums

_TOO_MUCH = 2**62


class PassCost(NamedTuple):
    flops: float
    bytes: float
    computing_ns: float | None
    moving_ns: float | None


class StepCosts:
    """Charges steps for one model's passes, by linear coefficients or by a table of shapes."""

    peak_flops = peak_bytes = 0.0  # 0: unknown
    is_linear = False
    """Whether the coefficients given to `set_linear` hold."""
    window = 0
    by_shapes: Mapping[Any, tuple[float, float] | None] | None = None
    """FLOPs and bytes for the shapes of a call's arguments. It answers for any key."""
    _coefficients: tuple[Sequence[float], ...] = ()

    def set_linear(self, flops: Sequence[float], bytes: Sequence[float], window: int) -> None:
        """Sets the cost of a pass, and then of each term of `ops.step_cost.Work`, in that order."""
        if not all(each >= 0 for each in (*flops, *bytes, window)):
            raise ValueError("a cost must be at least 0")
        self._coefficients = tuple(map(float, flops)), tuple(map(float, bytes))
        self.is_linear, self.window = True, window

    def set_table(self, by_shapes: Mapping[Any, tuple[float, float] | None] | None) -> None:
        """Sets `by_shapes`. Call it again when its answers change, since C remembers the last."""
        self.by_shapes = by_shapes

    def charge(self, step: Any, work: tuple[int, ...] | None) -> None:
        """Adds a pass to an open step. With None, the step's cost is unknown."""
        cost = None
        if work is not None and min(work) >= 0 and self.is_linear:
            cost = [_dot(each, (1, *work)) for each in self._coefficients]
        step.passes += (cost and self._judged(*cost),)

    def charge_shapes(self, step: Any, shapes: object) -> None:
        cost = None
        try:
            cost = None if self.by_shapes is None else self.by_shapes[shapes]
        finally:
            step.passes += (cost and self._judged(*cost),)

    def _judged(self, flops: float, moved: float) -> PassCost:
        computing_ns = flops * 1e9 / self.peak_flops if self.peak_flops else None
        moving_ns = moved * 1e9 / self.peak_bytes if self.peak_bytes else None
        return PassCost(flops, moved, computing_ns, moving_ns)


def add_step_cost(sums: Sums, passes: Sequence[PassCost | None], wall_ns: int, weight: int) -> None:
    """Adds a step's cost and floor to the sums, unless one of its passes lacks them."""
    known = [each for each in passes if each]
    if not passes or len(known) < len(passes):
        return
    flops, moved, computing_ns, moving_ns = map(_whole, zip(*known, strict=True))
    if flops is None or moved is None:
        return
    for name, amount in (("flops", flops), ("bytes", moved)):
        sums.add(name, amount)
        sums.add(f"represented_{name}", amount if weight else None, weight)
    sums.add_nonzero("costed_ns", wall_ns)
    if all(each.moving_ns is not None for each in known):
        floors = [max(each.computing_ns or 0, each.moving_ns or 0) for each in known]
        sums.add_floor(_dot(floors, [1] * len(floors)))
        sums.add_nonzero("floored_ns", wall_ns)
        sums.add("floored_steps", 1)
        sums.add("computing_ns", computing_ns)
        sums.add("moving_ns", moving_ns)


def _dot(amounts: Sequence[float], counts: Sequence[int]) -> float:
    total = 0.0
    for amount, count in zip(amounts, counts, strict=True):  # `sum` rounds otherwise than C does
        total += amount * count
    return total


def _whole(amounts: Sequence[Any]) -> int | None:
    total = _TOO_MUCH if None in amounts else _dot(amounts, [1] * len(amounts))
    return int(total + 0.5) if total < _TOO_MUCH else None
