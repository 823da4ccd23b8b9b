"""The cost of any run of a session, worked out from those of a few profiled runs.

A graph's FLOPs and bytes are linear in a few counts, such as rows, positions and query-key pairs.
So a run whose counts are a linear combination of profiled runs' has that combination of their
costs, exactly. Any other run is worth profiling, and there can be only one of those for each count.
"""

from fractions import Fraction
from math import isclose, lcm
from operator import mul

FlopsAndBytes = tuple[int, int]
Sizes = tuple[int, ...]
MAX_KEPT = 1024
_ALIKE = 0.01


class _Span:
    """Profiled runs, as the rows of a matrix in reduced echelon form: sizes, FLOPs and bytes."""

    def __init__(self, rows: dict[int, list[Fraction]]) -> None:
        self._rows = rows  # by the column of their pivots
        self._scale = lcm(*(each.denominator for row in rows.values() for each in row))
        self._columns = [
            [int(each * self._scale) for each in column]
            for column in zip(*rows.values(), strict=True)
        ]

    def cost(self, sizes: Sizes) -> FlopsAndBytes | None:
        amounts, scale = [sizes[pivot] for pivot in self._rows], self._scale
        for at, (size, column) in enumerate(zip(sizes, self._columns, strict=False)):
            if at not in self._rows and sum(map(mul, amounts, column)) != size * scale:
                return None
        flops, moved = (sum(map(mul, amounts, column)) // scale for column in self._columns[-2:])
        return (flops, moved) if min(flops, moved) >= 0 else None

    def adding(self, sizes: Sizes, cost: FlopsAndBytes) -> "_Span | None":
        """The span with one more run in it, or None if its sizes follow from the others'."""
        new = [*map(Fraction, (*sizes, *cost))]
        for pivot, row in self._rows.items():
            new = _less(new, row, new[pivot])
        if (at := next((at for at in range(len(sizes)) if new[at]), None)) is None:
            return None
        new = [each / new[at] for each in new]
        return _Span({k: _less(row, new, row[at]) for k, row in self._rows.items()} | {at: new})


def _less(row: list[Fraction], other: list[Fraction], times: Fraction) -> list[Fraction]:
    return [a - times * b for a, b in zip(row, other, strict=True)]


class RunCosts(dict[tuple[object, Sizes], FlopsAndBytes | None]):
    """Maps any family and sizes of a run to its cost, or to None if that is not known."""

    def __init__(self) -> None:
        self._spans: dict[object, _Span | None] = {}
        """None for a family whose cost has proved not to follow from its sizes."""

    def __missing__(self, key: tuple[object, Sizes]) -> FlopsAndBytes | None:
        if len(self) >= MAX_KEPT:
            self.clear()
        span = self._spans.get(key[0])
        return self.setdefault(key, span.cost(key[1]) if span else None)

    def can_learn(self, family: object) -> bool:
        return self._spans.get(family, True) is not None

    def learn(self, family: object, sizes: Sizes, cost: FlopsAndBytes | None) -> bool:
        """Takes in a profiled run's cost, and says whether it was news.

        One that contradicts earlier runs depends on values, so its family's costs are withdrawn.
        """
        span = self._spans.get(family, _Span({}))
        expected = span.cost(sizes) if span and family in self._spans else None
        pairs = zip(cost or (), expected or (), strict=False)
        if cost and expected and all(isclose(*pair, rel_tol=_ALIKE) for pair in pairs):
            self.pop((family, sizes), None)  # another thread may have left an older answer
            return False
        kept = dict(list(self._spans.items())[1 - MAX_KEPT :])
        self._spans = kept | {family: span.adding(sizes, cost) if span and cost else None}
        self.clear()
        return True
