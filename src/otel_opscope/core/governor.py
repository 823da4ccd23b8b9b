"""Chooses which steps are detailed and traced, so that their overhead stays inside the budget.

Under a third of the budget details steps. One kind's come in blocks of N, and one of each, drawn
before the block starts, is detailed and counts N times. That gives each step a chance of 1/N, keeps
the estimated count within N of the truth, and cannot fall in time with a periodic fault.

A kind's first blocks are shorter than the budget would allow, so that its bricks are known early.
They and its first step are paid from a credit, which is given once, so a short run is over the
budget. An overdraft is paid back by longer blocks.

A fifth is an allowance for traces, and for a closer look after a slow step or when step time has
moved. Ordinary steps are traced only while it is in credit; slow and failed ones may borrow.
Another fifth may go to the spans of requests that we opened ourselves.

While steps stay slower than usual, blocks are shorter, so that the slow time's bricks are known. A
reserve pays for that. It is refilled with half of what the allowance earns, and with what heavy
upkeep has taken from the allowance.

*Upkeep* is the overhead of counting every step, which is never throttled. Where it is high we spend
less, down to an eighth, so that all that we can time stays under twice the budget, with room left
for scrapes.

A recording is the one exception to the budget. While it runs, each block is just long enough to pay
for what has been spent, at a far higher rate.

The governor sees few of the steps. It sets each scope's countdown to the next one that it needs,
and the recorder sums those in between, and cuts the countdown short if they have slowed down. The
caller holds the ledger's lock.
"""

import math
import random
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from otel_opscope.core.label_sets import Scope
from otel_opscope.core.slowdown import Slowdown

# Detailing also cools the host's caches, which no clock of ours can see.
_DETAIL_SHARE = 0.3
_ALLOWANCE_SHARE = 0.2
# Idle time earns less, since what it earns is spent while the model is busy.
_IDLE_RATE = 0.1
# Sampling and upkeep together get this many budgets, but sampling never under this share of one.
_WITH_UPKEEP, _LEAST_SHARE = 1.3, 1 / 8
# Where upkeep is heavy, so are scrapes and the cache misses that we cause and cannot time.
_UPKEEP_FACTOR = 2
_REVIEW_EVERY_NS = 1e9
_MAX_BLOCK = 1_000_000
# The credit is the budget of so much time, up to a limit. Early blocks may take half of it.
_CREDITED_NS, _MOST_CREDIT_NS = 36e9, 180e6
# An early block is at most this share of the steps so far. One that pays back is this much longer.
_EARLY_BLOCK_SHARE, _REPAYING_FACTOR = 1 / 3, 2
# The first detailed step also learns each op's cost, so the next is guessed at this share of it.
_AFTER_FIRST = 1 / 8
# Against the typical step time: when that counts as having moved, and when one step is slow.
_MOVED_FACTOR = 1.25
_SLOW_FACTOR = 2
# The reserve is the budget of so much time. What is left of it is spread over the second figure.
_RESERVED_NS, _RESERVE_LASTS_NS = 20e9, 10e9
# In a slowdown, a detailed step this often is enough.
_CLOSEST_NS = 0.3e9
# Urgent traces may borrow the allowance of so much time, or so many of the largest trace.
_BORROWED_NS = 10e9
_BORROWED_TRACES = 2
# What it takes to bring a step here, and the share of the steps' time that mere looking may take.
_LOOK_NS, _LOOK_SHARE = 600_000, 0.0001
# A look comes early once steps have taken, in all, so much longer than this factor allows.
_DRIFT_FACTOR, _PATIENCE_NS = 1.15, 100_000_000
# So many of a kind's first steps all come here, to learn its typical time.
_FIRST_STEPS = 16
# After so many due steps that no model asked to detail, we stop waiting for one.
_MOST_UNPLANNED = 8
# Out of credit, a slow step is worth a look only if it is this long.
_ALWAYS_SLOW_NS = 30_000_000
# Automatic requests' spans have a share of the budget, and a share of time even without one.
_REQUESTS_SHARE, _LEAST_FOR_REQUESTS = 1 / 5, 0.000125
_REQUESTS_ON_CREDIT, _REQUEST_SPAN_NS = 64, 400_000
# A recording may slow the steps by 10%. The host loses about half as much again as our clocks see,
# in refilling the caches that detailing has cooled, so we may spend only this share.
_RECORDING_RATE = 0.06
# What a recording has not spent is saved up only this far.
_MOST_SAVED_NS = 5e6

Urgency = Literal["never", "ordinary", "urgent", "always"]
"""How much a finished step deserves a trace."""


class Recording(Protocol):
    """What the governor needs of a running `opscope record`."""

    until_ns: int

    def keep(self, step: Any) -> None: ...


@dataclass
class Pace:
    """What the governor knows of one model and step kind."""

    ended: int = 0
    planned: int = 0
    unplanned: int = 0
    """Due steps in a row that no model asked to detail."""
    detailed_at: int = 0
    traced_at: int = 0
    """With `trace_every`, `planned` and `ended` as they were at the last such step."""
    typical_ns: float = 0.0
    detailed: int = 0
    typical_when_detailed_ns: float = 0.0
    detail_ns: float = 0.0
    overheads_ns: deque[int] = field(default_factory=lambda: deque(maxlen=5))
    """Of the latest detailed steps. Their median is used, as a slowdown may have held one up."""
    slowdown: Slowdown = field(default_factory=Slowdown)
    device_ns: float = 0.0
    """A detailed step's overhead beyond its wall time: the device's delay, and reading it."""
    owed: int = 0
    """The weight of a step that was drawn but could not be timed. The next one takes it."""
    look_closer: bool = False
    block: int = 0
    position: int = 0
    chosen: int = 0
    """The position in the block of the step to detail; 0 once it has come."""
    block_ns: float = 0.0
    block_steps: int = 0
    expected_block_ns: float = 0.0
    share_on_credit: float = 1.0
    """The share of this block's overhead that the block's own budget does not pay.
    It is below 0 while an overdraft is paid back."""

    @property
    def has_moved(self) -> bool:
        """Whether steps take another time than they did when one was last detailed."""
        shorter_ns, longer_ns = sorted((self.typical_ns, self.typical_when_detailed_ns))
        return self.detailed > 0 and longer_ns > _MOVED_FACTOR * shorter_ns

    def end_block(self) -> None:
        """Cuts the block short. That biases nothing, since its steps had equal chances."""
        self.block = self.chosen = 0

    def learn(self, mean_ns: float, steps: int) -> None:
        """Moves the typical time towards that of these steps. An outlier counts for little."""
        if self.slowdown.add(mean_ns * steps, steps):
            self.end_block()
        change_ns = min(mean_ns, _SLOW_FACTOR * self.typical_ns) - self.typical_ns
        self.typical_ns = max(1.0, self.typical_ns + change_ns * (1 - (7 / 8) ** steps))


class Governor:
    """Keeps one process's accounts: `plan` before a step, `observe` and `count_down` after it."""

    def __init__(self, budget: float, trace_every: int | None = None) -> None:
        self.budget, self.trace_every = budget, trace_every
        self.detail_every: dict[str, int] = {}
        """A fixed N for some step kinds, whatever the overhead."""
        self.recording: Recording | None = None
        self._recording_debt_ns = 0.0
        self.span_ns = 120_000.0
        self._allowance_ns = self._largest_trace_ns = 0.0
        self._credit_ns = min(_CREDITED_NS * budget, _MOST_CREDIT_NS)
        self._for_early_ns = self._credit_ns / 2
        self._reserve_ns = _RESERVED_NS * budget
        self._rate = budget  # the part of it that upkeep leaves
        self._busy_ns = self._upkeep_ns = 0
        self._unseen_ns = self._unclaimed_ns = 0
        """The time of plain steps that has yet to earn, and wall time that no step has claimed."""
        self._requests_paid_until_ns = self.next_request_ns = -math.inf
        """Until then, `affords_request` need not be asked: it would refuse."""
        self._last_end_ns: int | None = None
        # Our own generator: drawing from the global one would change the host's random numbers.
        self._random = random.Random()

    @property
    def details(self) -> bool:
        return bool(self.budget or self.trace_every or self.detail_every or self.recording)

    def start_recording(self, recording: Recording, scopes: Iterable[Scope]) -> None:
        self.recording, self._recording_debt_ns = recording, 0.0
        for scope in scopes:
            self._pace(scope).end_block()
            scope.countdown = 0

    def charge_recording(self, scope: Scope, overhead_ns: int) -> None:
        if self.recording:
            self._recording_debt_ns += overhead_ns
            scope.add_more(recording_ns=overhead_ns)

    def plan(self, scope: Scope) -> int:
        """How many times the next step's bricks will count; 0 if it is not to be detailed."""
        pace = self._pace(scope)
        pace.planned, pace.unplanned = pace.planned + 1, -1
        if pace.planned == 1:
            pace.detailed_at = 1
            return 1
        if every := self.trace_every:
            is_nth = pace.planned // every > pace.detailed_at // every
            if not (is_nth or (self.recording and self._draw(pace, None))):
                return 0
            weight, pace.detailed_at = pace.planned - pace.detailed_at, pace.planned
            return weight
        if pace.look_closer:
            pace.look_closer = False
            if self._may_borrow():
                self._allowance_ns -= pace.detail_ns
                return 1
        return self._draw(pace, self.detail_every.get(scope.kind))

    def _draw(self, pace: Pace, fixed: int | None) -> int:
        # When steps become far slower, a block sized for fast ones would last for days.
        if pace.position >= pace.block or pace.block_ns > 4 * pace.expected_block_ns:
            self._start_block(pace, fixed)
        pace.position += 1
        if not pace.chosen or pace.position < pace.chosen:
            return 0
        pace.chosen = 0
        return pace.block

    def observe(
        self,
        scope: Scope,
        *,
        end_ns: int,
        wall_ns: int,
        weight: int | None,
        overhead_ns: int,
        failed: bool,
        upkeep_ns: int = 0,
    ) -> Urgency:
        """Learns from a finished step, and says how much it deserves a trace."""
        pace = self._pace(scope)
        pace.ended, pace.unplanned = pace.ended + 1, pace.unplanned + 1
        self._earn(end_ns, wall_ns, upkeep_ns)
        if self.recording and end_ns > self.recording.until_ns:
            self.recording = None
        self.charge_recording(scope, overhead_ns + upkeep_ns)
        pace.block_ns += max(0, wall_ns - overhead_ns)
        pace.block_steps += 1
        own_ns = wall_ns - overhead_ns
        slow = pace.ended > 1 and own_ns > _SLOW_FACTOR * pace.typical_ns
        if pace.ended <= 2:  # the first step is often a cold one
            pace.typical_ns = own_ns
        pace.learn(own_ns, 1)
        if weight:
            pace.detailed, pace.typical_when_detailed_ns = pace.detailed + 1, pace.typical_ns
            next_ns = overhead_ns * (_AFTER_FIRST if pace.detailed == 1 else 1)
            pace.detail_ns += (next_ns - pace.detail_ns) / (2 if pace.detailed > 2 else 1)
            pace.overheads_ns.append(round(next_ns))
            self._charge_credit(pace, overhead_ns)

        if every := self.trace_every:
            if weight is None or not pace.planned or (self.recording and every > 1):
                is_nth, pace.traced_at = pace.ended // every > pace.traced_at // every, pace.ended
                return "always" if is_nth else "never"
            pace.traced_at = pace.ended
            return "always" if weight and (every == 1 or pace.ended > 1) else "never"
        pace.look_closer |= slow or (pace.has_moved and self._may_borrow())
        if not (self.budget or self.recording):
            return "never"
        if slow or failed or pace.ended == 1:
            return "urgent"
        # A step that could have had bricks is worth a trace only when it has them.
        return "never" if weight == 0 and pace.planned else "ordinary"

    def count_down(self, scope: Scope, urgency: Urgency, can_trace: bool) -> None:
        """Tells the recorder which step to bring here next. It follows `observe` and any trace."""
        pace = self._pace(scope)
        wait_ns, rate = _LOOK_NS / _LOOK_SHARE, self._rate * _ALLOWANCE_SHARE
        if self.recording:
            if not pace.planned or pace.unplanned >= _MOST_UNPLANNED:  # no block brings a step
                wait_ns = self._recording_debt_ns / _RECORDING_RATE
        elif urgency == "urgent" or (urgency == "ordinary" and can_trace):
            self._allowance_ns -= _LOOK_NS
            if urgency == "ordinary" and rate:
                wait_ns = min(wait_ns, -self._allowance_ns / rate)
        steps = [
            math.ceil(wait_ns / max(1.0, pace.typical_ns)) if pace.ended >= _FIRST_STEPS else 1
        ]
        if every := self.trace_every:
            steps += (every - pace.ended % every, every - pace.planned % every)
        if pace.planned and pace.unplanned < _MOST_UNPLANNED:
            if pace.owed or pace.look_closer:
                steps.append(1)
            elif self.recording or not every:
                steps.append((pace.chosen or pace.block + 1) - pace.position)
        scope.countdown = min(steps)
        # Until a slowdown is sure, its steps must keep bringing us back.
        usual_ns = min(pace.typical_ns, math.inf if pace.slowdown.is_on else pace.slowdown.usual_ns)
        scope.usual_ns, scope.patience_ns = round(_DRIFT_FACTOR * usual_ns), _PATIENCE_NS
        least_ns = 0 if self._may_borrow() else _ALWAYS_SLOW_NS
        scope.slow_ns = max(least_ns, round(_SLOW_FACTOR * pace.typical_ns))

    def postpone(self, scope: Scope, weight: int) -> None:
        """Passes a step's weight on to the next one, since this one cannot be timed."""
        self._pace(scope).owed += weight

    def take_postponed(self, scope: Scope) -> int:
        pace = self._pace(scope)
        owed, pace.owed = pace.owed, 0
        return owed

    def charge_device(self, scope: Scope, overhead_ns: int) -> None:
        """Charges the overhead of a detailed step that is known only once its device answers."""
        pace = self._pace(scope)
        pace.device_ns += (overhead_ns - pace.device_ns) / (2 if pace.device_ns else 1)
        self._charge_credit(pace, overhead_ns)
        self.charge_recording(scope, overhead_ns)

    def affords_request(self, now_ns: int, spans: int = 1) -> bool:
        """Whether a request that nobody asked us to trace may have a span. If so, it is charged."""
        if self.trace_every:
            return True
        each_ns = _REQUEST_SPAN_NS / max(_REQUESTS_SHARE * self._rate, _LEAST_FOR_REQUESTS)
        paid_ns = max(self._requests_paid_until_ns, now_ns - _REQUESTS_ON_CREDIT * each_ns)
        if is_afforded := paid_ns + each_ns <= now_ns:
            paid_ns += spans * each_ns
        self._requests_paid_until_ns, self.next_request_ns = paid_ns, paid_ns + each_ns
        return is_afforded

    def rest_ns(self, overhead_ns: int) -> float:
        """How long to leave work outside any step alone, after detailing it with this overhead."""
        return overhead_ns / (self._rate * _DETAIL_SHARE) if self._rate else math.inf

    def affords(self, urgency: Urgency) -> bool:
        """Whether a step of this urgency may be traced now."""
        if urgency == "ordinary":
            return self.budget > 0 and self._allowance_ns >= 0
        return urgency == "always" or (urgency == "urgent" and self._may_borrow())

    def charge_trace(self, spans: int) -> None:
        overhead_ns = spans * self.span_ns
        self._allowance_ns -= overhead_ns
        self._largest_trace_ns = max(self._largest_trace_ns, overhead_ns)

    def settle_trace(self, planned: int, made: int, spent_ns: float) -> None:
        """Swaps a trace's estimated overhead for the true one. A sampler may have refused spans."""
        self._allowance_ns = min(0.0, self._allowance_ns + planned * self.span_ns - spent_ns)
        if made and made == planned:
            self.span_ns += (spent_ns / made - self.span_ns) * min(1.0, made / 256)

    def _pace(self, scope: Scope) -> Pace:
        """Returns a scope's pace, after adding the steps that only the recorder has seen."""
        pace: Pace = scope.pace or Pace()
        scope.pace, (passed, steps, ns) = pace, scope.take_unseen()
        if pace.planned:
            pace.planned, pace.position = pace.planned + passed, pace.position + passed
        if steps:
            pace.ended, pace.block_steps = pace.ended + steps, pace.block_steps + steps
            pace.block_ns, self._unseen_ns = pace.block_ns + ns, self._unseen_ns + ns
            pace.learn(ns / steps, steps)
        return pace

    def _earn(self, end_ns: int, wall_ns: int, upkeep_ns: int) -> None:
        """Pays the budget of the time that has passed into the allowance and the reserve."""
        steps_ns, self._unseen_ns = self._unseen_ns + wall_ns, 0
        elapsed_ns = steps_ns if self._last_end_ns is None else max(0, end_ns - self._last_end_ns)
        if self._last_end_ns is None or elapsed_ns:  # one that waited for a device comes late
            self._last_end_ns = end_ns
        # Steps on several threads overlap, and the budget is a share of wall time.
        busy_ns = min(steps_ns, self._unclaimed_ns + elapsed_ns)
        self._unclaimed_ns = min(self._unclaimed_ns + elapsed_ns - busy_ns, int(_REVIEW_EVERY_NS))
        self._busy_ns += busy_ns
        if self.recording:
            debt_ns = self._recording_debt_ns - busy_ns * _RECORDING_RATE
            self._recording_debt_ns = max(debt_ns, -_MOST_SAVED_NS)
        self._upkeep_ns += upkeep_ns
        if self._busy_ns >= _REVIEW_EVERY_NS:
            self._review()
        earning_ns = (1 - _IDLE_RATE) * busy_ns + _IDLE_RATE * elapsed_ns
        earned_ns = earning_ns * self._rate * _ALLOWANCE_SHARE
        offered_ns = earning_ns * self.budget * _ALLOWANCE_SHARE - earned_ns / 2
        refill_ns = min(offered_ns, _RESERVED_NS * self.budget - self._reserve_ns)
        self._reserve_ns += refill_ns
        self._allowance_ns = min(
            0.0, self._allowance_ns + earned_ns - min(refill_ns, earned_ns / 2)
        )

    def _review(self) -> None:
        """Lowers the rate of spending by what upkeep has lately taken."""
        left = _WITH_UPKEEP * self.budget - _UPKEEP_FACTOR * self._upkeep_ns / self._busy_ns
        self._rate = min(self.budget, max(left, _LEAST_SHARE * self.budget))
        self._busy_ns = self._upkeep_ns = 0

    def _charge_credit(self, pace: Pace, overhead_ns: int) -> None:
        self._credit_ns -= overhead_ns * pace.share_on_credit
        if pace.block:
            self._for_early_ns -= overhead_ns * max(0, pace.share_on_credit)

    def _may_borrow(self) -> bool:
        limit_ns = _BORROWED_NS * self.budget * _ALLOWANCE_SHARE
        return -self._allowance_ns < max(limit_ns, _BORROWED_TRACES * self._largest_trace_ns)

    def _start_block(self, pace: Pace, fixed: int | None) -> None:
        """Sizes the next block so that its time pays for one detailed step, and draws that step."""
        mean_ns, last_block = max(1.0, pace.block_ns / max(1, pace.block_steps)), pace.block
        affordable_ns = mean_ns * self._rate * _DETAIL_SHARE
        overhead_ns = pace.detail_ns + pace.device_ns
        needed = math.ceil(overhead_ns / affordable_ns) if affordable_ns else _MAX_BLOCK
        block = needed = min(max(1, needed), _MAX_BLOCK)
        early = max(1, int(pace.planned * _EARLY_BLOCK_SHARE))
        if (
            not overhead_ns and pace.planned > pace.ended + 1
        ):  # a device has yet to give its overhead
            block = needed = min(max(needed, 2 * pace.block), _MAX_BLOCK)
        elif early < needed and self._for_early_ns > overhead_ns:
            block = early
        elif self._credit_ns < 0 and needed > 1:
            block = min(_REPAYING_FACTOR * needed, _MAX_BLOCK)
        pace.block, pace.share_on_credit = (fixed, 0) if fixed else (block, 1 - block / needed)
        if self.recording:  # in which even a rare kind has its first step detailed
            paying = self._recording_debt_ns / (mean_ns * _RECORDING_RATE) if last_block else 1
            pace.block, pace.share_on_credit = min(pace.block, max(1, math.ceil(paying))), 0
        elif pace.slowdown.is_on and pace.overheads_ns and not fixed:
            self._shorten_block(pace)
        pace.chosen = self._random.randint(1, pace.block)
        pace.expected_block_ns = mean_ns * pace.block
        pace.position = pace.block_steps = 0
        pace.block_ns = 0.0

    def _shorten_block(self, pace: Pace) -> None:
        """Shortens a block in a slowdown. The reserve pays for the cut, and for two more looks."""
        overhead_ns = (
            sorted(pace.overheads_ns)[(len(pace.overheads_ns) - 1) // 2]
            + pace.device_ns
            + 2 * _LOOK_NS
        )
        if self._reserve_ns > overhead_ns:
            every_ns = max(_CLOSEST_NS, _RESERVE_LASTS_NS * overhead_ns / self._reserve_ns)
            if (block := math.ceil(every_ns / pace.typical_ns)) < pace.block:
                self._reserve_ns -= overhead_ns * (
                    1 - block / pace.block * (1 - pace.share_on_credit)
                )
                pace.block, pace.share_on_credit = block, 0
