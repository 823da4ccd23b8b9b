"""Makes the exported sums of sampled bricks and thunks follow the steps, which are exact.

In a profile, a detailed step counts N times at once, so its sums stand still and then jump. Here
each reading adds what the steps since the last one are predicted to have held: calls follow the
steps, FLOPs and bytes follow the work, and time follows recent detailed steps. Nothing is ever
taken back, so step time beyond the prediction is left unassigned. A later detailed step that is as
slow can explain it, and it then goes to the bricks that rose.
"""

import math
import threading
from collections import defaultdict
from dataclasses import replace
from typing import Any, TypeVar

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow, RegionRow, StepRow
from otel_opscope.export.catalogue import Labels, Reading

# Step times that are within this share of each other differ by noise.
_NOISE = 0.15
# Each detailed step leaves so much of the weight of those before it.
_KEPT = 7 / 8
# A device may owe the bricks of so many steps that have ended.
_MOST_UNANSWERED = 8
_TIMES = ("total_ns", "costed_ns")
_OWN_TIMES = (*_TIMES, "floored_ns", "compute_bound_ns")
_BYTES = ("bytes", "bytes_in", "bytes_out")
_BRICK_SUMS = (
    *("costed_ns", "floor_ns", "floored_ns", "compute_bound_ns"),
    *("flops", "elements", *_BYTES),
)
_COUNT, _NS, _SAMPLES, _COLD_NS = "count", "total_ns", "samples", "first_ns"
# The fields of a StepRow that add up to each: for all steps, and for the detailed ones.
_STEP_SUMS = {
    _COUNT: ("count", "represented"),
    _SAMPLES: ("", "detailed"),
    _NS: ("total_ns", "represented_ns"),
    _COLD_NS: ("", "first_ns"),
    "first_steps": ("", "first_steps"),
    "flops": ("flops", "represented_flops"),
    "bytes": ("bytes", "represented_bytes"),
    "tokens": ("input_tokens output_tokens", "represented_input_tokens represented_output_tokens"),
}
_CLOCK = BrickRow.LABELS.index("clock")
_ALL: Labels = ("all steps",)
_DETAILED: Labels = ("detailed steps",)

Timed = TypeVar("Timed", bound=RegionRow)
Key = tuple[Labels, str | int]
"""A row's labels, `_ALL` or `_DETAILED`; and the name of a sum, or the number of a bucket."""


class _Sums(dict[Key, Any]):
    """All the sums of one kind of step, as a vector."""

    def __missing__(self, key: Key) -> int:
        return 0

    def plus(self, other: "_Sums", times: float = 1) -> "_Sums":
        return _Sums(self | {key: self[key] + times * value for key, value in other.items()})

    def beyond(self, other: "_Sums") -> "_Sums":
        return _Sums({key: value - other[key] for key, value in self.items() if value > other[key]})

    def split(self) -> tuple["_Sums", "_Sums"]:
        """The sums of all steps; and those of the detailed ones, with their rows'."""
        steps = _Sums({key: value for key, value in self.items() if key[0] == _ALL})
        return steps, _Sums({key: value for key, value in self.items() if key[0] != _ALL})

    def as_all(self) -> "_Sums":
        """The detailed steps' own sums, as the part of all steps' sums that they are."""
        return _Sums({(_ALL, name): n for (of, name), n in self.items() if of == _DETAILED})

    def for_steps(self, count: float) -> "_Sums":
        return _Sums().plus(self, count / self[_DETAILED, _COUNT])

    @property
    def step_ns(self) -> float:
        return float(self[_DETAILED, _NS] / self[_DETAILED, _COUNT])

    @property
    def host_bricks_ns(self) -> float:
        times = (ns for (of, name), ns in self.items() if name == _NS and _clock(of) == "host")
        return float(sum(times))


class _Predictor:
    """What the recent detailed steps of one kind say of the others."""

    def __init__(self, first: _Sums) -> None:
        self._usual = first
        self._unusual: _Sums | None = None
        """The latest ones, if their time is unlike that of the rest."""
        self._is_fresh = True
        self._unexplained_steps, self._unexplained_ns = 0, 0.0
        """Of a slowdown that has lasted until now."""

    def learn(self, fresh: _Sums) -> _Sums:
        """Takes in new detailed steps. Returns the earlier time that they explain, by brick."""
        usual, unusual, explained = self._usual, self._unusual, self._explained_by(fresh)
        if _are_alike(fresh.step_ns, usual.step_ns):
            self._usual, self._unusual = _blend(usual, fresh), None
        elif unusual and _are_alike(fresh.step_ns, unusual.step_ns):
            self._usual, self._unusual = _blend(unusual, fresh), usual
        else:
            self._usual, self._unusual = _blend(usual, unusual) if unusual else usual, fresh
        self._is_fresh, self._unexplained_steps, self._unexplained_ns = True, 0, 0.0
        return explained

    def predict(self, steps: _Sums) -> _Sums:
        count, wall_ns = steps[_ALL, _COUNT], steps[_ALL, _NS]
        predicted = _fitted(self._mixed(count, wall_ns), steps)
        if wall_ns > (1 + _NOISE) * predicted[_DETAILED, _NS]:
            self._unexplained_steps += count
            self._unexplained_ns += wall_ns - predicted[_DETAILED, _NS]
        else:
            self._unexplained_steps, self._unexplained_ns = 0, 0.0
        # A slow step of some time ago must not explain the next slowdown.
        if not self._is_fresh and _are_alike(wall_ns / count, self._usual.step_ns):
            self._unusual = None
        self._is_fresh = False
        return predicted

    def _mixed(self, count: int, wall_ns: int) -> _Sums:
        """Predicts so many steps, of which as many are unusual as their time suggests."""
        usual, unusual = self._usual, self._unusual
        if not unusual or unusual.step_ns == usual.step_ns:
            return usual.for_steps(count)
        changed = (wall_ns - count * usual.step_ns) / (unusual.step_ns - usual.step_ns)
        changed = min(max(changed, 0), count)
        if changed > count / 2:
            self._usual, self._unusual = unusual, usual
        return usual.for_steps(count - changed).plus(unusual.for_steps(changed))

    def _explained_by(self, fresh: _Sums) -> _Sums:
        if not self._unexplained_steps or fresh.step_ns <= (1 + _NOISE) * self._usual.step_ns:
            return _Sums()
        more = fresh.for_steps(1).beyond(self._usual.for_steps(1))
        rises = _Sums({key: ns for key, ns in more.items() if key[1] in _TIMES})
        rise_ns = max(rises[_DETAILED, _NS], rises.host_bricks_ns)
        return _Sums().plus(rises, min(self._unexplained_steps, self._unexplained_ns / rise_ns))


def _are_alike(first_ns: float, second_ns: float) -> bool:
    return max(first_ns, second_ns) <= (1 + _NOISE) * min(first_ns, second_ns)


def _blend(older: _Sums, newer: _Sums) -> _Sums:
    return newer.plus(older, _KEPT ** newer[_DETAILED, _SAMPLES])


def _cold_part(added: _Sums) -> _Sums:
    """The part of these sums that is a process's first detailed step, which stands for itself."""
    first_steps = added[_DETAILED, "first_steps"]
    if not 0 < first_steps <= added[_DETAILED, _COUNT]:  # a device may have yet to answer for it
        return _Sums()
    cold = _Sums()
    for (labels, name), value in added.split()[1].items():
        # Only its time on the host is known apart. The rest is taken to be as in the others.
        part, whole = first_steps, added[_DETAILED, _COUNT]
        if name in (_COLD_NS, _SAMPLES, "first_steps"):
            whole = value if name == _SAMPLES else part
        elif name in _OWN_TIMES and _clock(labels) != "device":
            part, whole = added[labels, _COLD_NS], added[labels, _NS]
        cold[labels, name] = value * part / max(part, whole, 1)
    return cold.plus(cold.as_all())


def _fitted(sample: _Sums, steps: _Sums) -> _Sums:
    """The sums of as many detailed steps as there are `steps`, scaled to the work in those."""

    def ratio(name: str) -> float | None:
        above, below = steps[_ALL, name], sample[_DETAILED, name]
        return above / below if above and below else None

    is_costed = steps[_ALL, "uncosted"] <= _NOISE * steps[_ALL, _NS]
    flops = (is_costed and ratio("flops")) or ratio("tokens") or 1
    moved = (is_costed and ratio("bytes")) or 1
    # The steps' own time moves a prediction only as far as more or less work could.
    by_wall = ratio(_NS) or 1
    on_device = min(max(by_wall, min(1, flops)), max(1, flops))
    # The host's bricks lie inside their steps.
    on_host = min(on_device, max(by_wall, steps[_ALL, _NS] / (sample.host_bricks_ns or 1)))

    scales: dict[str | int, float] = {"flops": flops, "elements": flops}
    scales |= dict.fromkeys(_BYTES, moved)
    fitted = _Sums()
    for (labels, name), value in sample.items():
        scale = scales.get(name, 1)
        if name in _TIMES:
            scale = on_device if _clock(labels) == "device" else on_host
        elif name == "floor_ns":
            computing = sample[labels, "compute_bound_ns"] / (sample[labels, "floored_ns"] or 1)
            scale = computing * flops + (1 - computing) * moved
        fitted[labels, name] = value * scale
    return fitted


class _Kind:
    """Follows one model's steps of one kind."""

    def __init__(self) -> None:
        self._exported, self._seen = _Sums(), _Sums()
        self._waiting = _Sums()
        """The steps whose bricks are yet to be exported."""
        self._predictor: _Predictor | None = None
        self._calls: dict[Labels, dict[int, int]] = defaultdict(dict)

    def go_on_from(self, row: RegionRow) -> None:
        """Takes over a row that was exported as it stood, until it turned out to be sampled."""
        if row.labels not in self._calls:
            sums = _as_sums(None, [row])
            self._exported, self._seen = self._exported.plus(sums), self._seen.plus(sums)
            self._calls[row.labels] = dict(row.duration.buckets)

    def advance(self, total: _Sums) -> None:
        """Adds the bricks of the steps since the last reading: as timed, or else as predicted."""
        added, self._seen = self._waiting.plus(total.beyond(self._seen)), total
        more = _cold_part(added)
        steps, fresh = added.beyond(more).split()
        self._waiting = steps
        detailed, weights = fresh[_DETAILED, _SAMPLES], fresh[_DETAILED, _COUNT]
        held = _Sums()
        if not weights:  # a device's bricks may come before their step says what it stands for
            held, fresh = fresh, held
        elif self._predictor:
            more = more.plus(self._predictor.learn(fresh))
        else:
            self._predictor = _Predictor(fresh)
        untimed = steps[_ALL, _COUNT] - detailed
        may_be_late = _MOST_UNANSWERED if _times_every_step_on_a_device(total) else 0
        if weights == detailed and 0 <= untimed <= may_be_late:
            more = more.plus(fresh)
            self._waiting = steps.beyond(fresh.as_all()) if untimed else _Sums()
        elif self._predictor and steps[_ALL, _COUNT]:
            more, self._waiting = more.plus(self._predictor.predict(steps)), _Sums()
        self._exported, self._waiting = self._exported.plus(more), self._waiting.plus(held)

    def shown(self, row: Timed) -> Timed:
        sums, labels = self._exported, row.labels
        calls = self._whole_calls(labels, [bucket for bucket, _ in row.duration.buckets])
        duration = replace(
            row.duration,
            count=sum(calls.values()),
            total_ns=round(sums[labels, _NS]),
            buckets=tuple(sorted(calls.items())),
        )
        known: dict[str, Any] = {name: round(sums[labels, name]) for name in _known_sums(row)}
        return replace(row, duration=duration, **known)

    def _whole_calls(self, labels: Labels, buckets: list[int]) -> dict[int, int]:
        """Rounds the buckets so that none falls, and so that their sum is the rounded count."""
        calls = self._calls[labels]
        owed = {each: self._exported[labels, each] - calls.get(each, 0) for each in buckets}
        left = round(sum(owed.values()))
        for bucket in sorted(owed, key=owed.__getitem__, reverse=True):
            if (more := min(left, math.ceil(owed[bucket]))) > 0:
                calls[bucket], left = calls.get(bucket, 0) + more, left - more
        return calls


class Follower:
    """Makes sampled bricks follow the steps, in each reading of a process, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kinds: dict[Labels, _Kind] = defaultdict(_Kind)
        self._progress: dict[Labels, int] = defaultdict(int)
        self._unfollowed: dict[Labels, RegionRow] = {}

    def follow(self, reading: Reading) -> Reading:
        profile = reading.profile
        with self._lock:
            self._advance(profile)
            bricks = tuple(map(self._shown, profile.bricks))
            thunks = tuple(map(self._shown, profile.thunks))
        measured = tuple(row for row in profile.bricks if row.sampled)
        followed = replace(profile, bricks=bricks, thunks=thunks)
        return replace(reading, profile=followed, measured=measured)

    def _advance(self, profile: Aggregates) -> None:
        rows: dict[Labels, list[RegionRow]] = defaultdict(list)
        for row in (*profile.bricks, *profile.thunks):
            if row.sampled:
                rows[row.model, row.step].append(row)
        for steps in profile.steps:
            labels, progress = steps.labels, steps.count + steps.detailed
            # Another thread's reading may have overtaken this one.
            if not (rows[labels] and steps.represented and progress > self._progress[labels]):
                continue
            kind, self._progress[labels] = self._kinds[labels], progress
            for row in rows[labels]:
                if earlier := self._unfollowed.pop(row.labels, None):
                    kind.go_on_from(earlier)
            kind.advance(_as_sums(steps, rows[labels]))

    def _shown(self, row: Timed) -> Timed:
        if row.sampled and (kind := self._kinds.get((row.model, row.step))):
            return kind.shown(row)
        self._unfollowed[row.labels] = row
        return row


def _known_sums(row: RegionRow) -> list[str]:
    return [name for name in _BRICK_SUMS if getattr(row, name, None) is not None]


def _as_sums(steps: StepRow | None, rows: list[RegionRow]) -> _Sums:
    sums = _Sums()
    for row in rows:
        labels = row.labels
        sums.update(((labels, name), getattr(row, name)) for name in (_NS, *_known_sums(row)))
        sums[labels, _COLD_NS] = row.first.total_ns
        sums.update(((labels, bucket), count) for bucket, count in row.duration.buckets)
    if steps:
        for name, (every, detailed) in _STEP_SUMS.items():
            for labels, fields in ((_ALL, every), (_DETAILED, detailed)):
                sums[labels, name] = sum(getattr(steps, each, 0) or 0 for each in fields.split())
        sums[_ALL, _NS] -= steps.detailing_ns
        sums[_ALL, "tokens"] -= steps.cached_tokens or 0
        sums[_DETAILED, "tokens"] -= steps.represented_cached_tokens
        sums[_ALL, "uncosted"] = steps.total_ns - steps.costed_ns
    return sums


def _clock(labels: Labels) -> str:
    """The clock in a brick's labels. It is empty for any other row."""
    return labels[_CLOCK] if len(labels) > _CLOCK else ""


def _times_every_step_on_a_device(total: _Sums) -> bool:
    is_unweighted = total[_DETAILED, _COUNT] == total[_DETAILED, _SAMPLES]
    return is_unweighted and any(_clock(labels) == "device" for labels, _ in total)
