"""Scales the bricks of the detailed steps up to all steps, and says how sure that is.

Steps, their time and their tokens are exact, so they are what the sample is fitted to. A process's
first detailed step is often cold, so it counts once and is never scaled up. Where the steps took
clearly longer than the sample predicts, the rest stays unexplained, so that no brick is blamed for
it. A rare stall that no detailed step has met is in no error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.rows import BrickRow, RegionRow, StepRow

# Detailed steps stand for the rest only if their tokens a step are within this share of all steps'.
_LIKENESS = 0.25
# Steps that are slower than the detailed ones by no more than this share differ by chance.
_CHANCE = 0.05
# Student's t at 95%, two-sided, by degrees of freedom.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 20: 2.09, 60: 2.0}


def _counts_input(steps: StepRow) -> bool:
    """Whether tok/s counts input tokens: in a prefill, and wherever there is no output."""
    return bool(steps.input_tokens) and (steps.step == "prefill" or not steps.output_tokens)


def tokens_of(steps: StepRow) -> tuple[int, int]:
    """The tokens that a rate counts: in all steps, and as the detailed steps represent them.

    In a prefill these are the prompt tokens that were computed, so a cache hit is never speed. A
    mixed step adds its output tokens, and any other step counts only its output, if it has any.
    """
    represented = (steps.represented_input_tokens or 0) - steps.represented_cached_tokens
    if steps.step == "mixed" and steps.input_tokens and steps.output_tokens:  # it does both
        represented += steps.represented_output_tokens or 0
        return steps.computed_tokens + steps.output_tokens, max(0, represented)
    if not _counts_input(steps):
        tokens = steps.output_tokens or 0
        # Beams' tokens, and Whisper's, are counted as a request ends, and belong to no one step.
        by_steps = round(tokens * steps.represented / (steps.count or 1))
        return tokens, steps.represented_output_tokens or by_steps
    return steps.computed_tokens, max(0, represented)


@dataclass(frozen=True)
class Sample:
    """The detailed steps among some steps. All but the first were drawn, and stand for others."""

    steps: StepRow

    @property
    def is_whole(self) -> bool:
        return self.steps.detailed >= self.steps.count

    @property
    def is_first_only(self) -> bool:
        return not self.is_whole and 0 < self.steps.represented <= self.steps.first_steps

    @property
    def is_unlike(self) -> bool:
        """Whether the detailed steps cannot stand for the others."""
        steps, (tokens, represented) = self.steps, tokens_of(self.steps)
        expected = tokens * steps.represented / steps.count
        is_skewed = steps.represented > 0 and abs(represented - expected) > _LIKENESS * expected
        return is_skewed or self.is_first_only

    @property
    def is_lopsided(self) -> bool:
        """Whether one of many detailed steps has most of the weight, so they are worth only one."""
        steps = self.steps
        worth = steps.represented**2 / (steps.squared_weights or 1)
        return worth < min(2, steps.detailed / 2)

    def alone(self) -> StepRow:
        """A row for the detailed steps only, weighted as the sampled rows are."""
        steps, tokens = self.steps, tokens_of(self.steps)[1]
        return StepRow(
            model=steps.model,
            step=steps.step,
            duration=Distribution(steps.represented, steps.represented_ns),
            input_tokens=tokens if _counts_input(steps) else None,
            output_tokens=None if _counts_input(steps) else tokens,
            detailed=steps.detailed,
        )

    @property
    def by_steps(self) -> float:
        steps = self.steps
        return steps.count / steps.represented if steps.represented else 1

    @property
    def by_tokens(self) -> float:
        tokens, represented = tokens_of(self.steps)
        return tokens / represented if represented else self.by_steps

    def time_ns(self, row: RegionRow) -> float:
        """A sampled row's time in all steps."""
        # A step's wall time says nothing of a device's: it may have been compiling, or slowed.
        if isinstance(row, BrickRow) and row.clock == "device":
            return row.total_ns * self.by_steps
        first_ns = min(row.first.total_ns, row.total_ns)
        return first_ns + (row.total_ns - first_ns) * self._stretch()[0]

    @property
    def unexplained_ns(self) -> float:
        """How much longer the steps took than the detailed ones predict."""
        return self._stretch()[1]

    def _stretch(self) -> tuple[float, float]:
        """What multiplies the drawn steps' time, and the time that is then left over."""
        steps = self.steps
        drawn = steps.represented - steps.first_steps
        drawn_ns = steps.represented_ns - steps.first_ns
        if steps.detailed == steps.represented == steps.count or min(drawn, drawn_ns) <= 0:
            return 1, 0
        later_ns = max(0, steps.total_ns - steps.detailing_ns - steps.first_ns)
        by_work = max(0, steps.count - steps.first_steps) / drawn
        by_work *= max(1, self.by_tokens / self.by_steps)
        if later_ns <= (1 + _CHANCE) * by_work * drawn_ns:
            return later_ns / drawn_ns, 0
        return by_work, later_ns - by_work * drawn_ns

    def share_errors(self, rows: Sequence[BrickRow]) -> list[float | None]:
        """Half the 95% interval of each brick's share, taking bricks to vary independently."""
        steps = self.steps
        count, weight = steps.detailed - steps.first_steps, steps.represented - steps.first_steps
        times: list[float] = [self.time_ns(row) if row.sampled else row.total_ns for row in rows]
        whole_ns = sum(times)
        is_sampled = any(row.sampled and row.spread.steps for row in rows)
        if self.is_whole or min(count, weight) < 2 or not (is_sampled and whole_ns):
            return [None] * len(rows)
        squares = steps.squared_weights - steps.first_steps
        worth = min(count, weight**2 / squares) if squares > 0 else count
        variances: list[float] = [_variance(row, count) if row.sampled else 0 for row in rows]
        others, all_variances = steps.count - steps.first_steps, sum(variances)
        factor = _T[max(listed for listed in _T if listed < count)] * others / whole_ns
        factor *= sqrt((1 - count / others) / worth)

        def error(share: float, own: float) -> float:
            mixed = (1 - share) ** 2 * own + share**2 * max(0, all_variances - own)
            return min(1, factor * sqrt(mixed))

        return [error(ns / whole_ns, own) for ns, own in zip(times, variances, strict=True)]


def _variance(row: BrickRow, count: int) -> float:
    """The variance of a brick's time in a drawn step. Steps where it did not run count as 0."""
    total_ns = row.spread.total_ns - row.first.total_ns
    squares = row.spread.total_squared_ns - row.first.total_squared_ns
    return max(0, count * squares - total_ns**2) / (count * (count - 1))
