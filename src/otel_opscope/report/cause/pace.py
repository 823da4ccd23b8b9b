"""A model's pace: the time that a sequence waits for each token, or a batch for its answer.

A *round* moves each sequence of a batch on by one token, or is one step of a model with no tokens.
Time a round does not depend on how much traffic there is, as tok/s does.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import RequestRow, StepRow, merge_rows

LEAST_SLOWDOWN = 0.15
"""Healthy runs drift by nearly this much."""


class Claim(NamedTuple):
    """A part of a slowdown, and the evidence that gives it to one cause."""

    kind: str
    ns: float
    evidence: str
    name: str | None = None


class Pace(NamedTuple):
    """One model's sums over a stretch of time. Those of two stretches add up."""

    steps_ns: float = 0
    between_ns: float = 0
    rounds: float = 0
    work: float = 0
    """FLOPs, or else tokens or items. It is only ever compared with the same model's."""
    requests: float = 0
    """Those that ended, and whose wait for a first step is known."""
    waiting_ns: float = 0

    @property
    def ns(self) -> float:
        return self.steps_ns + self.between_ns

    @property
    def round_ns(self) -> float:
        return self.ns / self.rounds

    @property
    def round_work(self) -> float:
        return self.work / self.rounds


def pace_of(rows: Sequence[StepRow], profile: Aggregates, model: str) -> Pace:
    """The pace of some of a model's steps, with its time between steps and its requests' waits."""
    # A draft step gives its caller nothing until a draft is accepted.
    giving = [row for row in rows if row.step != "draft"] or rows
    requests = requests_of(profile, model)
    return Pace(
        sum(row.count * step_ns(row) for row in rows),
        between_ns(profile, model),
        sum(r.count * (1 + (r.accepted_drafts or 0) / (r.sequences or r.count)) for r in giving),
        sum(row.flops or positions(row) for row in rows),
        *((requests.waiting.count, requests.waiting.total_ns) if requests else ()),
    )


def requests_of(profile: Aggregates, model: str) -> RequestRow | None:
    """All of a model's requests as one row, whatever their operation or outcome."""
    own = (row for row in profile.requests if row.model == model)
    rows = merge_rows(replace(row, operation="", provider="", error="") for row in own)
    return next(iter(rows), None)


def step_ns(row: StepRow) -> float:
    """A step's mean time, without our overhead, or cold first steps if there are others."""
    own_ns, later = max(0, row.total_ns - row.detailing_ns), row.count - row.first_steps
    return max(0, own_ns - row.first_ns) / later if later > 0 else own_ns / row.count


def between_ns(profile: Aggregates, model: str) -> int:
    """A model's time between steps, without the overhead of `opscope record`."""
    ours = (r.recording_ns - r.detailing_ns for r in profile.steps if r.model == model)
    whole_ns = sum(row.between_steps_ns for row in profile.models if row.model == model)
    return max(0, whole_ns - sum(max(0, ns) for ns in ours))


def positions(row: StepRow) -> int:
    """How many tokens or items its steps computed."""
    others = row.sequences or row.output_tokens, row.accepted_drafts, row.rejected_drafts
    return row.computed_tokens + (row.padding_tokens or 0) + sum(filter(None, others))
