"""How much of a slowdown inside the steps is more work, a few bricks, or all of them.

Bricks are judged only by the steps in which they were timed, each counted once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from statistics import median_low
from typing import NamedTuple

from otel_opscope.data.rows import BrickRow, StepRow, merge_rows
from otel_opscope.report.cause.pace import LEAST_SLOWDOWN, Claim, positions, step_ns
from otel_opscope.report.layout import duration, plural, scaled, significant

# Attention is far from its roof, so a step's time may grow this much faster than its cost.
_BEYOND_COST = 4
_NOTABLE_LOAD = 1.05
# A brick's rise must be this many standard errors. One stalled step among others makes just one.
_ERRORS = 2
# With one timed step, a brick may rise by at most this much more than the steps did.
_LONE_STEP = 1.6
# So few bricks must hold so much of what all rose beyond the common factor.
_FEW, _OF_THE_EXCESS = 3, 0.75
# A brick must also rise so many times as much as any but those few. Clocks, caches and a slower
# interpreter touch some bricks far more than others.
_STANDS_OUT = 2
# Smaller bricks than this say nothing of the common factor.
_LEAST_BRICK = 0.005
# All rose, if the bricks that rose by half the least slowdown held this share of the time.
_MOST_BRICKS = 0.6


class _Sample(NamedTuple):
    """One brick's mean figures in a step."""

    ns: float = 0
    variance: float = 0
    steps: int = 0
    flops: float = 0
    bytes: float = 0
    category: str = ""


@dataclass(frozen=True)
class Kind:
    """One kind of step, before and after."""

    old: StepRow
    new: StepRow
    old_bricks: Sequence[BrickRow]
    new_bricks: Sequence[BrickRow]

    def ratio(self, read: Callable[[StepRow], float | None]) -> float:
        old, new = read(self.old), read(self.new)
        return new / old if old and new else 1

    @property
    def by_size(self) -> float:
        return max(1, self.ratio(lambda row: positions(row) / row.count))

    @property
    def by_context(self) -> float:
        return max(1, self.ratio(_context))

    @property
    def by_load(self) -> float:
        """The most that more work can multiply a step's time by."""
        most, flops = self.by_size * self.by_context, self.ratio(_flops)
        if not (_flops(self.old) and _flops(self.new)):
            return most
        cost = max(1, flops, self.ratio(lambda row: (row.bytes or 0) / row.count))
        return min(max(most, flops), 1 + _BEYOND_COST * (cost - 1))

    def samples(self) -> tuple[dict[str, _Sample], dict[str, _Sample]]:
        """Each side's bricks, on the first clock that both have. Empty unless both have some."""
        sides = (self.old, self.old_bricks), (self.new, self.new_bricks)
        clocks = {row.clock for row in self.old_bricks} & {row.clock for row in self.new_bricks}
        old, new = (_samples(*side, min(clocks, default="")) for side in sides)
        return (old, new) if old and new else ({}, {})


def _context(row: StepRow) -> float:
    return (row.context_tokens or 0) / (row.sequences or row.count)


def _flops(row: StepRow) -> float | None:
    """A step's mean FLOPs, if they are known for nearly all steps."""
    return (row.flops or 0) / row.count if row.costed_ns > 0.9 * row.total_ns else None


def _samples(steps: StepRow, rows: Sequence[BrickRow], clock: str) -> dict[str, _Sample]:
    found = {}
    for row in merge_rows(replace(x, device="", dtype="") for x in rows if x.clock == clock):
        spread, first = row.spread, row.first
        timed, weight = (steps.detailed, steps.represented) if row.sampled else (steps.count,) * 2
        count = max(spread.steps, timed) - steps.first_steps * row.sampled
        if count < 1 or weight < 1:
            return {}
        mean_ns, variance = row.total_ns / weight, 0.0  # a file may give no spread
        if spread.steps:
            mean_ns = (spread.total_ns - first.total_ns) / count
            squares = spread.total_squared_ns - first.total_squared_ns
            variance = max(0, squares - count * mean_ns**2) / max(1, count - 1)
        flops, moved = ((amount or 0) / weight for amount in (row.flops, row.bytes))
        found[row.name] = _Sample(mean_ns, variance, count, flops, moved, row.category)
    return found


def step_claims(kinds: Sequence[Kind], kept: float) -> tuple[list[Claim], float, Claim]:
    """The bricks to blame, the time that more work explains, and the rise of all bricks alike.

    `kept` is the share of the later time that the host's causes have left.
    """
    blamed: dict[str, list[Claim]] = defaultdict(list)
    load_ns = alike_ns = 0.0
    factors = []
    for kind in kinds:
        old_ns, count = step_ns(kind.old), kind.new.count
        left_ns = step_ns(kind.new) * kept - old_ns
        if left_ns <= 0:
            continue
        olds, news = kind.samples()
        for claim in _blamed(kind, olds, news, kept):
            ns = min(claim.ns * kept, left_ns)
            blamed[claim.name or ""].append(claim._replace(ns=ns * count))
            left_ns -= ns
        ns = min(left_ns, old_ns * (kind.by_load - 1))
        load_ns, left_ns = load_ns + ns * count, left_ns - ns
        if factor := _alike(olds, news, kept):
            alike_ns += min(left_ns, old_ns * (factor - 1)) * count
            factors.append((old_ns * count, factor))
    bricks = [max(x, key=lambda c: c.ns)._replace(ns=sum(c.ns for c in x)) for x in blamed.values()]
    factor = max(factors, default=(0, 1))[1]
    evidence = f"together they take {factor - 1:.0%} longer, and none stands out"
    return bricks, load_ns, Claim("all_bricks", alike_ns, evidence)


def _blamed(
    kind: Kind, olds: dict[str, _Sample], news: dict[str, _Sample], kept: float
) -> list[Claim]:
    """The few bricks that rose beyond the others, their own work and chance; by how much a step."""
    common, highest = _factors_of_the_rest(olds, news)
    steps_rose_ns, found = step_ns(kind.new) - step_ns(kind.old), []
    for name, new in news.items():
        old = olds.get(name, _Sample(steps=1))
        costs = zip((old.flops, old.bytes), (new.flops, new.bytes), strict=True)
        work = max((b / a for a, b in costs if a and b), default=1)
        work = max(work, kind.by_size * (kind.by_context if new.category == "Attention" else 1))
        # A new brick may come of larger inputs, or of a side that has no detailed step.
        if name not in olds and (kind.by_load > _NOTABLE_LOAD or not kind.old.detailed):
            continue
        if new.ns * kept - old.ns < _STANDS_OUT * (highest * kept - 1) * old.ns:
            continue
        allowed_ns = old.ns * max(common, work / kept)
        excess_ns = new.ns - allowed_ns
        variance = new.variance if new.steps > 1 else old.variance
        error_ns = sqrt(old.variance / old.steps + variance / new.steps)
        if new.steps == 1 and excess_ns > _LONE_STEP * steps_rose_ns:
            continue
        if excess_ns > max(_ERRORS * error_ns, LEAST_SLOWDOWN * allowed_ns):
            longer = f"{common - 1:.0%}" if common >= 1.01 else "no"
            others = f", while the others take {longer} longer" * (len(news) > 1)
            evidence = (
                f"it went from {duration(old.ns)} to {duration(new.ns)} a {kind.new.step} step, "
                f"in {plural(new.steps, 'timed step')}{others}"
            )
            found.append(Claim("brick", excess_ns, evidence, name))
    found.sort(key=lambda claim: -claim.ns)
    are_few = sum(x.ns for x in found[:_FEW]) >= _OF_THE_EXCESS * sum(x.ns for x in found)
    return found[:_FEW] if are_few else []


def _factors_of_the_rest(olds: dict[str, _Sample], news: dict[str, _Sample]) -> tuple[float, float]:
    """What the other bricks' time was multiplied by: in common, and at most."""
    least_ns = _LEAST_BRICK * sum(old.ns for old in olds.values())
    pairs = [(old.ns, news[x].ns) for x, old in olds.items() if old.ns > least_ns and x in news]
    if len(pairs) < 2:
        return 1, 1
    # Pauses at random show only in their sum.
    rest = sorted(pairs, key=lambda pair: pair[0] - pair[1])[min(_FEW, len(pairs) - 1) :]
    together = sum(new for _, new in rest) / sum(old for old, _ in rest)
    factors = sorted(new / old for old, new in pairs)
    return max(1, together, median_low(factors)), max(factors[:-_FEW], default=1)


def _alike(olds: dict[str, _Sample], news: dict[str, _Sample], kept: float) -> float | None:
    """What the bricks' time was multiplied by, if most of them rose."""
    pairs = [(old.ns, news[name].ns * kept) for name, old in olds.items() if name in news]
    risen = [old for old, new in pairs if new > old * (1 + LEAST_SLOWDOWN / 2)]
    old_ns = sum(old for old, _ in pairs)
    if len(risen) < 2 or sum(risen) <= _MOST_BRICKS * old_ns or 3 * len(risen) < len(pairs):
        return None
    return sum(new for _, new in pairs) / old_ns


def load_changes(olds: Sequence[StepRow], news: Sequence[StepRow]) -> Iterator[tuple[float, str]]:
    """Each way in which one model's work has grown: by what factor, and in words."""
    before, after = _load(olds), _load(news)
    for what, (now, is_better) in after.items():
        if what in before and max(now, then := before[what][0]):
            more, less = (then, now) if is_better else (now, then)
            if more > _NOTABLE_LOAD * less:
                shown, unit = scaled if "FLOP" in what else significant, "%" * ("share" in what)
                factor = more / less if less else more + 1
                words = f"{what} went from {shown(then)}{unit} to {shown(now)}{unit}"
                yield 0 if "FLOP" in what else factor, words  # FLOPs follow from the rest


def _load(rows: Sequence[StepRow]) -> dict[str, tuple[float, bool]]:
    """Each measure of a model's load, and whether more of it is faster."""

    def total(name: str, *kinds: str) -> int:
        return sum(getattr(row, name) or 0 for row in rows if row.step in kinds or not kinds)

    prompts, drafts = total("count", "prefill", "mixed"), total("accepted_drafts")
    shares = {
        "input tokens a step": (
            total("input_tokens", "prefill", "mixed") or total("input_tokens"),
            prompts or total("count"),
        ),
        "sequences a step": (total("sequences"), total("count")),
        "tokens of context a sequence": (total("context_tokens"), total("sequences")),
        "padding tokens a step": (total("padding_tokens"), prompts or total("count")),
        "the share of steps that read a prompt": (100 * prompts, total("count")),
        "FLOPs a step": (total("flops"), total("count")),
    }
    helps = {
        "the share of cached prompt tokens": (100 * total("cached_tokens"), total("input_tokens")),
        "the share of accepted drafts": (100 * drafts, drafts + total("rejected_drafts")),
    }
    return {
        what: (part / whole, what in helps)
        for what, (part, whole) in (shares | helps).items()
        if whole
    }
