"""Interleaved timing, for machines whose noise is larger than the effect."""

import itertools
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Times = Sequence[float]
_RESAMPLES = 2000


class Ratio(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"


def interleave(
    arms: Mapping[str, Callable[[], object]], seconds: float, title: str = ""
) -> dict[str, list[float]]:
    """Each arm's time in each round. The rounds go through every order of the arms."""
    times: dict[str, list[float]] = {name: [] for name in arms}
    orders = list(itertools.permutations(arms))
    if title:
        print(f"  {title}, for {seconds:g} s...", file=sys.stderr, flush=True)
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        random.shuffle(orders)
        for name in itertools.chain.from_iterable(orders[:6]):
            start = time.perf_counter()
            arms[name]()
            times[name].append(time.perf_counter() - start)
    return times


def in_turns(arms: Mapping[Any, Callable[[], float]], seconds: float) -> dict[Any, list[float]]:
    """As `interleave`, for arms that time themselves. Each round is in a random order."""
    times: dict[Any, list[float]] = {name: [] for name in arms}
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        for name in random.sample(list(arms), len(arms)):
            times[name].append(arms[name]())
    return times


def difference(ours: Times, peer: Times) -> Ratio:
    """The median of each round's, which leaves out rare delays. Its interval is by rank."""
    ordered = sorted(a - b for a, b in zip(ours, peer, strict=True))
    at = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))))
    return Ratio(statistics.median(ordered), ordered[at], ordered[-1 - at])


def ratio(ours: Times, peer: Times, of: Callable[[Times], float] = sum) -> Ratio:
    """By default of the totals, since a median hides rare delays. Rounds are resampled as pairs."""
    pairs, draw = list(zip(ours, peer, strict=True)), random.Random(0)
    samples = (zip(*draw.choices(pairs, k=len(pairs)), strict=True) for _ in range(_RESAMPLES))
    cuts = statistics.quantiles((of(top) / of(bottom) for top, bottom in samples), n=40)
    return Ratio(of(ours) / of(peer), cuts[0], cuts[-1])


def judged(found: Ratio, limit: float) -> str:
    if found.high <= limit:
        return "met"
    return "MISSED" if found.low > limit else "undecided: the interval holds the target"
