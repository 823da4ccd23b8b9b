"""Finds inconsistencies in a profile that could be read, such as a mean above its maximum."""

from collections.abc import Callable, Iterator
from typing import Any

from otel_opscope.data.pgo import PgoProfile
from otel_opscope.data.profile import Aggregates

# pmat files round their minima and maxima to this.
_ROUNDING_NS = 10
# Clocks are read one after another, so parts may pass their whole by a little.
_TOLERANCE = 1.01

Check = tuple[str, Callable[[Any], object]]
# Word for word as machine-dialect's, for the scripts that look for them.
_PGO_CHECKS: dict[tuple[str, str], tuple[Check, ...]] = {
    ("functions", "Function"): (
        ("cycles but no calls", lambda f: f.total_cycles and not f.call_count),
        ("calls but no average cycles", lambda f: f.call_count and not f.avg_cycles),
    ),
    ("branches", "Branch"): (
        ("no executions", lambda b: not b.executions),
        (
            "inconsistent probability",
            lambda b: (
                abs(b.taken_probability - b.refreshed().taken_probability) > 0.01 and b.executions
            ),
        ),
    ),
    ("loops", "Loop"): (
        ("iterations but no entries", lambda x: x.total_iterations and not x.entry_count),
        ("max < min iterations", lambda x: x.max_iterations < (x.min_iterations or 0)),
    ),
}
_NOUNS = {
    "steps": "Step",
    "bricks": "Brick",
    "thunks": "Thunk",
    "phases": "Phase",
    "kernels": "Kernel",
    "tiles": "Tile",
    "requests": "Request",
}


def find_warnings(profile: Aggregates) -> list[str]:
    found = _timing_warnings(profile) if profile.pgo is None else _pgo_warnings(profile.pgo)
    return list(found)


def _pgo_warnings(profile: PgoProfile) -> Iterator[str]:
    if not profile.total_samples:
        yield "Profile has no samples"
    for (section, noun), checks in _PGO_CHECKS.items():
        for key, entry in getattr(profile, section).items():
            yield from (f"{noun} {key} has {fault}" for fault, has in checks if has(entry))


def _timing_warnings(profile: Aggregates) -> Iterator[str]:
    rows = [(noun, row) for table, noun in _NOUNS.items() for row in getattr(profile, table)]
    if not any(row.count for _, row in rows):
        yield "Profile has no samples"
    for noun, row in rows:
        least, most = row.duration.min_ns, row.duration.max_ns
        if least is None or most is None or not row.count:
            continue
        name = getattr(row, "name", None) or " ".join(filter(None, row.labels))
        if most < least:
            yield f"{noun} {name} has max < min time"
        elif not least - _ROUNDING_NS <= row.total_ns / row.count <= most + _ROUNDING_NS:
            yield f"{noun} {name} has a mean time outside its min and max"
    yield from _overruns(profile)


def _overruns(profile: Aggregates) -> Iterator[str]:
    for row in profile.steps:
        if (row.gpu_ns or 0) > row.gpu_wall_ns * _TOLERANCE:
            yield f"Step {' '.join(filter(None, row.labels))} has more GPU time than wall time"
    longest = {row.labels: row.duration.max_ns for row in profile.steps}
    for brick in profile.bricks:
        if (step_ns := longest.get((brick.model, brick.step))) is None or not brick.spread.steps:
            continue
        # The spread is of finished steps, so a long call in one that is still open does not count.
        ns = min(brick.duration.max_ns or 0, brick.spread.total_ns / brick.spread.steps)
        if ns > step_ns * _TOLERANCE:
            yield f"Brick {brick.name} has a call longer than any {brick.step} step"
