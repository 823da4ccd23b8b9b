"""What a profile holds beyond its sums: layers, shapes, single steps, and wasted work.

Each part is bounded by keeping the first few of a fixed order. So merging is associative and
commutative, and a row that is kept has all of its sums. Only a step that `Choice.most_recent`
turns away can depend on the grouping. Records are tuples, since a model has a thousand and they
are written out every few seconds.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from heapq import heappushpop, nlargest
from math import prod
from typing import Any, NamedTuple, TypeVar

from otel_opscope.data.vocabulary import FOLDED

MAX_LAYERS, MAX_SHAPES = 256, 64
"""How many are kept for each brick. The rest are summed as one."""
LATEST, SLOWEST, WITH_BARS = 24, 6, 2
"""How many steps of each kind are kept, and how many of each of those two groups keep bars."""
MAX_BARS = 1000
_RECENT_NS = 300 * 10**9
When = TypeVar("When", bound=tuple[Any, ...])
"""It starts with a step's end and its wall time."""


class Choice(NamedTuple):
    """Which steps of one kind are kept: the latest, the slowest, and the slowest of late.

    A step of the last five minutes stays until `slowest_of_late` later steps are as slow. So the
    slowest since any recent moment are there, however slow the steps before that moment were.
    """

    latest: int
    slowest: int
    slowest_of_late: int = 0
    most_recent: int = 0
    """The most that stay for that reason, as steps that only get quicker would all stay."""

    def among(self, steps: Iterable[When]) -> list[When]:
        """Gives the steps to keep, the oldest first."""
        newest_first = sorted(steps, key=lambda when: when[:2], reverse=True)
        places: list[int] = []
        later_ns = [-1] * self.slowest_of_late  # a heap of the slowest that came later
        for place, (end_ns, wall_ns, *_) in enumerate(newest_first):
            if len(places) == self.most_recent or end_ns < newest_first[0][0] - _RECENT_NS:
                break
            if heappushpop(later_ns, wall_ns) < wall_ns:
                places.append(place)
        everyone = range(len(newest_first))
        places += everyone[: self.latest]
        places += nlargest(self.slowest, everyone, key=lambda place: newest_first[place][1])
        return [newest_first[place] for place in sorted(set(places), reverse=True)]


KEPT, KEPT_WITH_BARS = Choice(LATEST, SLOWEST, SLOWEST, 64), Choice(WITH_BARS, WITH_BARS, 1, 5)


class Part(NamedTuple):
    """The timed calls of one brick in one layer, or of one shape. They carry no weights."""

    model: str
    step: str
    brick: str
    clock: str
    name: str
    calls: int
    total_ns: int
    flops: int | None = None
    floor_ns: int | None = None
    floored_ns: int = 0


class Bar(NamedTuple):
    """One call on a step's timeline."""

    clock: str
    depth: int
    start_ns: int
    duration_ns: int
    name: str
    category: str
    """A brick's own, or else `thunk`, `phase` or `tile`."""
    module: str = ""


class Share(NamedTuple):
    category: str
    ns: int


class KeptStep(NamedTuple):
    """One step that is kept for the page's timeline."""

    model: str
    step: str
    end_unix_ns: int
    wall_ns: int
    gpu_ns: int | None = None
    sequences: int | None = None
    context_tokens: int | None = None
    error: str = ""
    shares: tuple[Share, ...] = ()
    """Its bricks' time by category, on the device's clock if any used that."""
    bars: tuple[Bar, ...] = ()
    omitted_bars: int = 0


class Waste(NamedTuple):
    """A wasteful setting that was noticed in a model, such as a disabled cache."""

    model: str
    what: str


@dataclass(frozen=True)
class CloseUp:
    layers: tuple[Part, ...] = ()
    shapes: tuple[Part, ...] = ()
    steps: tuple[KeptStep, ...] = ()
    waste: tuple[Waste, ...] = ()

    @staticmethod
    def merge(close_ups: Iterable["CloseUp"]) -> "CloseUp":
        given = list(close_ups)
        return CloseUp(
            _first_parts((part for each in given for part in each.layers), MAX_LAYERS, str),
            _first_parts((part for each in given for part in each.shapes), MAX_SHAPES, _by_size),
            tuple(_chosen_steps((s for each in given for s in each.steps), KEPT, KEPT_WITH_BARS)),
            tuple(sorted({waste for each in given for waste in each.waste})),
        )

    def since(self, earlier: "CloseUp") -> "CloseUp":
        """What was added after `earlier`. Steps are told apart by when they ended."""
        seen = {step[:3] for step in earlier.steps}
        return CloseUp(
            tuple(_grown(self.layers, earlier.layers)),
            tuple(_grown(self.shapes, earlier.shapes)),
            tuple(step for step in self.steps if step[:3] not in seen),
            self.waste,
        )


def shares_of(times: Iterable[tuple[str, str, int]]) -> tuple[Share, ...]:
    """A step's time by category, from the clock, category and time of its bricks."""
    by_clock: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for clock, category, ns in times:
        by_clock[clock][category] += ns
    return tuple(map(Share._make, sorted((by_clock["device"] or by_clock["host"]).items())))


def shown_steps(steps: Iterable[KeptStep]) -> tuple[KeptStep, ...]:
    """The steps that a page shows: the latest and slowest, not those kept for a shorter span."""
    return tuple(_chosen_steps(steps, Choice(LATEST, SLOWEST), Choice(WITH_BARS, WITH_BARS)))


def with_bars(step: KeptStep, bars: list[Bar], omitted: int = 0) -> KeptStep:
    """The step with its timeline. Where there are too many bars, the longest stay."""
    if (extra := len(bars) - MAX_BARS) > 0:
        bars = nlargest(MAX_BARS, bars, key=lambda bar: bar.duration_ns)
    return step._replace(bars=tuple(sorted(bars)), omitted_bars=omitted + max(0, extra))


def _by_size(shape: str) -> tuple[int, str]:
    sides = shape.split("x")
    return -prod(map(int, sides)) if all(map(str.isdecimal, sides)) else 0, shape


def _plus(first: Part, second: Part, sign: int = 1) -> Part:
    sums = [
        a if b is None else (a or 0) + sign * b for a, b in zip(first[5:], second[5:], strict=True)
    ]
    return Part._make((*first[:5], *sums))


def _first_parts(parts: Iterable[Part], most: int, order: Callable[[str], Any]) -> tuple[Part, ...]:
    """Sums like parts, keeps each brick's first `most` in `order`, and folds the rest into one."""
    by_brick: dict[tuple[str, ...], dict[str, Part]] = defaultdict(dict)
    for part in parts:
        named = by_brick[part[:4]]
        earlier = named.get(part.name)
        named[part.name] = part if earlier is None else _plus(earlier, part)
    kept = []
    for _, named in sorted(by_brick.items()):
        rest = named.pop(FOLDED, None)
        ranked = [named[name] for name in sorted(named, key=order)]
        for part in ranked[most:]:
            rest = _plus(rest, part) if rest else part._replace(name=FOLDED)
        kept += ranked[:most] + ([rest] if rest else [])
    return tuple(kept)


def _grown(later: Iterable[Part], earlier: Iterable[Part]) -> Iterator[Part]:
    """What each part gained. A folded row is left out: it may have taken in another since."""
    before = {part[:5]: part for part in earlier}
    for part in later:
        old = before.get(part[:5])
        if part.name != FOLDED and (old is None or old.calls < part.calls):
            yield part if old is None else _plus(part, old, -1)


def _chosen_steps(steps: Iterable[KeptStep], kept: Choice, drawing: Choice) -> Iterator[KeptStep]:
    by_scope: dict[tuple[str, ...], dict[tuple[int, int], KeptStep]] = defaultdict(dict)
    for step in steps:
        known = by_scope[step[:2]]
        twin = known.setdefault((step.end_unix_ns, step.wall_ns), step)
        if twin is not step:
            known[step.end_unix_ns, step.wall_ns] = _fuller(twin, step)
    for _, known in sorted(by_scope.items()):
        drawn = set(drawing.among(when for when, step in known.items() if step.bars))
        for when in sorted(drawn.union(kept.among(known))):
            yield known[when] if when in drawn else known[when]._replace(bars=(), omitted_bars=0)


def _fuller(first: KeptStep, second: KeptStep) -> KeptStep:
    """The fuller of two records of one step, whatever their order."""
    facts = max(first[:-2], second[:-2], key=repr)
    return KeptStep._make(facts + max(first[-2:], second[-2:]))
