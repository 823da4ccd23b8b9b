"""Works out where each model's steps lose time. The text report, `top` and the page rank by this.

A `Section` is one model's steps of one kind. Its bricks are ranked in one list with the time that
is in no brick. A brick with a floor loses its time less that floor, and one without loses at most
its time. What the hardware allows comes from floors alone, so time with no floor lowers the
measured rate and leaves that figure as it is. Nothing is clamped: data in the cache can beat the
roof.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from otel_opscope.data.close_up import KeptStep, Part
from otel_opscope.data.profile import Aggregates, Peaks
from otel_opscope.data.rows import POSTPROCESS, PREPROCESS, BrickRow, RegionRow, StepRow, merge_rows
from otel_opscope.data.vocabulary import NO_STEP, OTHER_CATEGORY
from otel_opscope.ops.roofline import gap_bottleneck
from otel_opscope.report.requests import request_phases
from otel_opscope.report.sample import Sample, tokens_of

Timed = TypeVar("Timed", bound=RegionRow | Part | KeptStep)
GAP, BETWEEN, UNEXPLAINED, OUTSIDE = "(gap)", "(between steps)", "(unexplained)", "(outside bricks)"
BEFORE, AFTER = f"({PREPROCESS})", f"({POSTPROCESS})"
IDLE = (BETWEEN, BEFORE, AFTER)
"""Time in which no step runs. It is in no rate."""
CONV = "Conv"
_NOTES = {
    BEFORE: "Requests were tokenising, decoding or resizing their inputs, and no step was running. "
    "It is not in the rate.",
    AFTER: "Requests were making results of the model's output, and no step was running. "
    "It is not in the rate.",
    GAP: "The step's wall time less its GPU time: the GPU had nothing to run.",
    BETWEEN: "A request was active and no step was running: a streamer, a tokeniser or a "
    "scheduler had the time. It is not in the rate.",
    UNEXPLAINED: "The steps took this much longer than the detailed ones predict. No brick gets "
    "that time until a detailed step shows which it is.",
    OUTSIDE: "Time inside the steps that no brick timed.",
}
_AMOUNTS = ("time_ns", "lost_ns", "at_most_ns", "floor_ns", "flops", "bytes", "calls")
# Less than this share of the time is rounding, or our own timers, and gets no row.
_LEAST_SHARE = 0.05
# Bricks that hold no matrix, so that a floor which leaves them out is still near the true one.
_LIGHT = frozenset(
    {"Sampling", "Residual", "AttentionGlue", "TensorGlue", "Collective", "KvCache"}
    | {"Activation", "RopeEmbedding", "AttentionSoftmax", "Pooling", "Interpolate"}
)
PRODUCTS = frozenset(
    {"QkvProjection", "OutputProjection", "GateProjection", "UpProjection", "DownProjection"}
    | {"GateUpProjection", "LmHead", "Linear", "MoeExperts"}
)
_HEAVY = PRODUCTS | {
    *(CONV, "FusedAttention", "AttentionScore", "AttentionOutput", "MoeRouter", "MatMul"),
    *("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "Bilinear", "TransformerEncoderLayer"),
}
_TABLES = ("Embedding", "EmbeddingBag")
# The categories are a transformer's. In a CNN, these bricks are shown as groups of their own.
_GROUPS = {CONV: "Convolution", "Activation": "Activations", "Residual": "Residuals"}


@dataclass(frozen=True)
class Loss:
    """A brick's totals over a section's steps, or those of some time that is in no brick."""

    name: str
    category: str
    time_ns: float
    lost_ns: float | None = None
    """Time above the floor, of the calls that have one. Below 0 when data was in cache."""
    floor_ns: float | None = None
    flops: float | None = None
    bytes: float | None = None
    bottleneck: str = "unknown"
    intensity: float | None = None
    calls: float = 0
    is_gap: bool = False
    """Whether it is no brick, but time outside them, such as that for which the GPU idled."""
    at_most_ns: float | None = None
    """Its time less its floor, where some of its calls, or all, have no floor."""
    share_error: float | None = None
    """Half the 95% interval of its share of the bricks' time, where that comes from a sample."""
    note: str = ""
    group: str = ""
    """What a report sums it under: its category, unless that would say nothing of this model."""
    is_partial: bool = False
    """Whether its FLOPs and bytes are those of only some of its calls."""

    @property
    def floored_ns(self) -> float:
        return (self.lost_ns or 0) + (self.floor_ns or 0)

    @property
    def ranked_ns(self) -> float:
        """What it is ranked by: its lost time, or the most that it may be losing."""
        return self.lost_ns or 0 if self.at_most_ns is None else self.at_most_ns

    def per(self, count: int) -> "Loss":
        """Its amounts for one of so many tokens or steps."""
        amounts = {name: getattr(self, name) for name in _AMOUNTS}
        return replace(self, **{k: v / count for k, v in amounts.items() if v is not None})


class Allowed(NamedTuple):
    """What the hardware allows a section's steps. It comes from floors alone."""

    ns: float
    covers: float
    """The share of their time that has a floor."""
    of_peak_flops: float | None
    of_peak_bytes: float | None


@dataclass(frozen=True)
class Section:
    """One model's steps of one kind, with its bricks and thunks scaled up to all of those steps."""

    model: str
    kind: str
    steps: StepRow | None
    bricks: dict[str, list[Loss]]
    """By clock, the device's first; ranked by lost time, then by time."""
    thunks: list[Loss]
    detailed_alone: "Section | None" = None
    """The sampled rows and their own steps, where those are too unlike the rest to be scaled up."""
    gpu: StepRow | None = None
    """The row with its GPU time. A trace that marks no steps has one too."""
    is_sampled: bool = False
    unexplained_ns: float = 0
    idle_ns: Mapping[str, float] = field(default_factory=dict)
    """The model's time between steps, by name, if this is the kind that it has most steps of."""
    no_formula: tuple[str, ...] = ()
    """The model's layers that have weights or products, and no cost."""
    no_bricks: tuple[str, ...] = ()
    """Why ops could not be timed, in its engine's words."""
    at_peaks_ns: tuple[float | None, float | None] = (None, None)
    """What its bricks' FLOPs would take at the peak rate, and their bytes."""

    @property
    def timed(self) -> "Section":
        """The section that holds the sampled bricks and thunks: this one, or `detailed_alone`."""
        return self.detailed_alone or self

    @property
    def main_bricks(self) -> list[Loss]:
        """The bricks of the first clock, which the verdict is about."""
        return next(iter(self.bricks.values()), [])

    @property
    def is_estimate(self) -> bool:
        """Whether its bricks were timed on only some of its steps."""
        return self.is_sampled and self.steps is not None and not Sample(self.steps).is_whole

    @property
    def time_ns(self) -> float:
        if self.steps:
            return self.steps.total_ns
        if self.gpu:
            return self.gpu.gpu_wall_ns
        return sum(loss.time_ns for loss in self.main_bricks or self.thunks)

    @property
    def tokens(self) -> int:
        return tokens_of(self.steps)[0] if self.steps else 0

    @property
    def items(self) -> int:
        return self.steps.items if self.steps else 0

    @property
    def left_out(self) -> list[str]:
        """The layers and bricks that have weights or products, and are missing from the floor."""
        has_floors = bool(self.steps and self.steps.floor_ns)
        bricks = [] if has_floors else self.timed.main_bricks
        heavy = [x.name for x in bricks if x.name in _HEAVY and (x.flops is None or x.is_partial)]
        heavy += (x.name for x in bricks if x.name in _TABLES and (x.bytes is None or x.is_partial))
        is_costed = any(loss.flops or loss.bytes for loss in bricks)
        return list(dict.fromkeys([*self.no_formula, *(heavy if is_costed else ())]))

    @property
    def title(self) -> str:
        outside = self.steps is None and self.kind == NO_STEP
        return f"{self.model} {'outside steps' if outside else self.kind}".strip()

    @property
    def unit(self) -> tuple[int, str]:
        """What its figures are divided by, and the words for that."""
        if self.tokens:
            return self.tokens, "a token"
        return (self.steps.count, "a step") if self.steps else (1, "in all")

    @property
    def gpu_thunk_ns(self) -> float:
        """The thunks' time in the steps whose GPU time is known."""
        if self.steps and (self.steps.gpu_steps < self.steps.count or self.detailed_alone):
            return self.steps.gpu_thunk_ns
        return sum(thunk.time_ns for thunk in self.thunks)

    @property
    def gap(self) -> Loss | None:
        """The GPU's idle time. Steps with no GPU time are taken to idle as much as the rest."""
        if not (self.gpu and self.gpu.gap_ns):
            return None
        ns = self.gpu.gap_ns * self.time_ns / self.gpu.gpu_wall_ns
        return _no_brick(GAP, ns, gap_bottleneck(self.gpu.gap_ns, self.gpu_thunk_ns))

    @property
    def outside_ns(self) -> float:
        """The time of steps on the host that their bricks leave out."""
        steps = self.steps
        if steps is None or list(self.bricks) != ["host"] or self.gpu or self.detailed_alone:
            return 0
        own_ns = steps.total_ns - steps.detailing_ns - self.unexplained_ns
        if steps.detailed == steps.represented == steps.count:
            own_ns = steps.represented_ns
        return max(0, own_ns - sum(loss.time_ns for loss in self.main_bricks))

    @property
    def ranked(self) -> list[Loss]:
        """The main bricks, and all the time that is in none, by what each may be losing."""
        others = [self.gap] if self.gap else []
        times = {**self.idle_ns, OUTSIDE: self.outside_ns}
        for name, ns in {**times, UNEXPLAINED: self.unexplained_ns}.items():
            if ns > _LEAST_SHARE * self.time_ns:
                others.append(_no_brick(name, ns))
        return _ranked([*self.main_bricks, *others])

    @property
    def ranked_by_clock(self) -> dict[str, list[Loss]]:
        """The bricks of each clock. The first clock's list also has the time outside bricks."""
        return {k: self.ranked if v is self.main_bricks else v for k, v in self.bricks.items()}

    @property
    def allowed(self) -> Allowed | None:
        """What the hardware allows, from the steps' floors, or else from the bricks'.

        A step with no floor counts as the mean of the others. The bricks' floors give no figure if
        `unknowns` hold over half of the time, since their sum may then be far too low.
        """
        steps, bricks = self.steps, [] if self.detailed_alone else self.main_bricks
        timed_ns = sum(loss.time_ns for loss in bricks) + self.outside_ns
        covers = sum(loss.floored_ns for loss in bricks) / timed_ns if timed_ns else 0
        if steps and steps.floor_ns and steps.floored_ns and steps.total_ns:
            known = min(1, steps.floored_ns / steps.total_ns)
            by = steps.count / steps.floored_steps if steps.floored_steps else 1 / known
            # Bricks on the host may be only the user's own, round work on a device.
            inside = covers if covers and self.is_sampled else 1
            shares = _shares((steps.computing_ns, steps.moving_ns), steps.floored_ns)
            return Allowed(steps.floor_ns * by, min(known, inside), *shares)
        floor_ns = sum(loss.floor_ns or 0 for loss in bricks)
        if not floor_ns or 2 * sum(loss.time_ns for loss in self.unknowns) > timed_ns:
            return None
        return Allowed(floor_ns, covers, *_shares(self.at_peaks_ns, self.time_ns))

    @property
    def allowed_ns(self) -> float | None:
        return allowed.ns if (allowed := self.allowed) else None

    @property
    def unknowns(self) -> list[Loss]:
        """The rows that have no floor, and may be hiding a large one. The longest comes first."""
        return [
            loss
            for loss in self.ranked
            if loss.floor_ns is None and loss.name not in _LIGHT and loss.category != "Norm"
            if loss.name == OUTSIDE or not loss.is_gap
        ]


def sections(profile: Aggregates) -> list[Section]:
    """A section for each model and step kind, the longest first."""
    steps = {(row.model, row.step): row for row in profile.steps if row.count}
    gpu = {(row.model, row.step): row for row in profile.steps if row.gpu_wall_ns}
    bricks, thunks = by_scope(profile.bricks), by_scope(profile.thunks)
    phases = request_phases(profile)
    idle = {x.model: _idle_ns(x.between_steps_ns, phases.get(x.model, ())) for x in profile.models}
    by_count = sorted(steps.values(), key=lambda row: (row.count, row.total_ns))
    commonest = {row.model: row.step for row in by_count}
    found = [
        replace(
            _section(scope, steps.get(scope), bricks[scope], thunks[scope], profile.peaks),
            gpu=gpu.get(scope),
            idle_ns=idle.get(scope[0], {}) if commonest.get(scope[0]) == scope[1] else {},
            no_formula=_noted(profile, scope[0], "no_formula:"),
            no_bricks=_noted(profile, scope[0], "no_bricks:"),
        )
        for scope in sorted({*steps, *bricks, *thunks})
    ]
    return sorted(
        found, key=lambda each: (each.steps is None, -each.time_ns - sum(each.idle_ns.values()))
    )


def _noted(profile: Aggregates, model: str, prefix: str) -> tuple[str, ...]:
    """What engines have noted of a model under this prefix."""
    notes = (each.what for each in profile.close_up.waste if each.model == model)
    return tuple(what.removeprefix(prefix) for what in notes if what.startswith(prefix))


def _idle_ns(between_ns: int, phases: Iterable[RegionRow]) -> dict[str, float]:
    """Divides the time between a model's steps among pre-processing, post-processing and the rest.

    A phase that ran beside another request's step kept nothing waiting, so phases are scaled down
    where they would not fit.
    """
    named = {f"({row.name})": row.total_ns for row in phases if f"({row.name})" in IDLE}
    by = min(1, between_ns / (sum(named.values()) or 1))
    idle = {name: ns * by for name, ns in named.items()}
    return {**idle, BETWEEN: max(0, between_ns - sum(idle.values()))}


def by_scope(rows: Iterable[Timed]) -> dict[tuple[str, str], list[Timed]]:
    grouped: dict[tuple[str, str], list[Timed]] = defaultdict(list)
    for row in rows:
        grouped[row.model, row.step].append(row)
    return grouped


def _section(
    scope: tuple[str, str],
    steps: StepRow | None,
    bricks: list[BrickRow],
    thunks: list[RegionRow],
    peaks: Sequence[Peaks],
) -> Section:
    """Scales the sampled rows up to all steps, or keeps them apart if they are unlike those."""
    if not (steps and any(row.sampled for row in (*bricks, *thunks)) and Sample(steps).is_unlike):
        return _scaled(scope, steps, bricks, thunks, peaks)
    exact, alone = (
        _scaled(
            scope,
            own_steps,
            [row for row in bricks if row.sampled == sampled],
            [row for row in thunks if row.sampled == sampled],
            peaks,
        )
        for own_steps, sampled in ((steps, False), (Sample(steps).alone(), True))
    )
    return replace(exact, detailed_alone=alone)


_EXACT = Sample(StepRow(model="", step=""))


def _scaled(
    scope: tuple[str, str],
    steps: StepRow | None,
    bricks: list[BrickRow],
    thunks: list[RegionRow],
    peaks: Sequence[Peaks],
) -> Section:
    sample = Sample(steps) if steps else _EXACT
    merged = merge_rows(replace(each, device="", dtype="") for each in bricks)
    by_clock = {}
    for clock in sorted({row.clock for row in merged}):
        rows = [row for row in merged if row.clock == clock]
        pairs = zip(rows, sample.share_errors(rows), strict=True)
        by_clock[clock] = _grouped(_ranked(_loss(row, sample, error) for row, error in pairs))
    launches = [
        Loss(row.name, "", sample.time_ns(row) if row.sampled else row.total_ns) for row in thunks
    ]
    main = [row for row in bricks if row.clock == min(by_clock)]
    unexplained_ns = 0.0
    if any(row.sampled and row.clock == "host" for row in main):
        # A brick that is timed on every step may hold some of it already.
        rest_ns = sample.steps.total_ns - sum(loss.time_ns for loss in by_clock["host"])
        unexplained_ns = max(0, min(sample.unexplained_ns, rest_ns - sample.steps.detailing_ns))
    return Section(
        *scope,
        steps,
        by_clock,
        _ranked(launches),
        is_sampled=any(row.sampled for row in main or thunks),
        unexplained_ns=unexplained_ns,
        at_peaks_ns=_at_peaks_ns(main, sample, peaks),
    )


def _loss(row: BrickRow, sample: Sample, share_error: float | None) -> Loss:
    """Scales a brick: FLOPs by tokens, and bytes by steps, as each step reads the weights once."""
    sample = sample if row.sampled else _EXACT
    time_ns, note = sample.time_ns(row), ""
    floored = row.floored_ns / row.total_ns if row.total_ns else 1
    by_floor = sample.by_tokens if row.bottleneck == "compute" else sample.by_steps
    floor_ns = None if row.floor_ns is None else row.floor_ns * by_floor
    is_partial = 0 < row.costed_ns < row.total_ns
    if floor_ns is None and is_partial:
        costed = row.costed_ns / row.total_ns
        note = f"Only the calls that take {costed:.1%} of its time have FLOPs and bytes."
    elif floor_ns is not None and floored < 1:
        note = (
            f"Only the calls that take {floored:.1%} of its time have a floor. "
            'FLOPs, bytes and "of roof" are of those.'
        )
    return Loss(
        row.name,
        row.category,
        time_ns=time_ns,
        lost_ns=None if floor_ns is None else time_ns * floored - floor_ns,
        floor_ns=floor_ns,
        flops=None if row.flops is None else row.flops * sample.by_tokens,
        bytes=None if row.bytes is None else row.bytes * sample.by_steps,
        bottleneck=row.bottleneck,
        intensity=row.intensity,
        calls=row.count * sample.by_steps,
        at_most_ns=time_ns - (floor_ns or 0) if floor_ns is None or note else None,
        share_error=share_error,
        note=note,
        is_partial=is_partial,
    )


def _grouped(losses: list[Loss]) -> list[Loss]:
    """Gives each brick the group that reports sum it under. Metrics keep its own category."""
    convolving_ns = sum(loss.time_ns for loss in losses if loss.name == CONV)
    feeding_ns = sum(x.time_ns for x in losses if x.category == "FFN" and x.name in PRODUCTS)

    def group(loss: Loss) -> str:
        is_usual = loss.category == ("FFN" if loss.name == "Activation" else OTHER_CATEGORY)
        if is_usual and (loss.name == CONV or convolving_ns > feeding_ns):
            return _GROUPS.get(loss.name, "Pooling" if "Pool" in loss.name else loss.category)
        return loss.category

    return [replace(loss, group=group(loss)) for loss in losses]


def _at_peaks_ns(
    rows: list[BrickRow], sample: Sample, peaks: Sequence[Peaks]
) -> tuple[float | None, float | None]:
    """The time that these bricks' FLOPs would take at the peak, and that their bytes would.

    Each is None unless every brick with a floor has exactly one known peak for it.
    """
    roofs: dict[tuple[str, str], Peaks | None] = {}
    for each in peaks:
        roofs[each.device, each.dtype] = None if (each.device, each.dtype) in roofs else each
    computing: list[float | None] = []
    moving: list[float | None] = []
    for row in (row for row in rows if row.floor_ns):
        roof, by = roofs.get((row.device, row.dtype)), sample if row.sampled else _EXACT
        for times, amount, scale, peak in (
            (computing, row.flops, by.by_tokens, roof and roof.flops_per_second),
            (moving, row.bytes, by.by_steps, roof and roof.bytes_per_second),
        ):
            if amount:
                times.append(amount * scale * 1e9 / peak if peak else None)
    return _known_sum(computing), _known_sum(moving)


def _known_sum(terms: list[float | None]) -> float | None:
    return sum(filter(None, terms)) if terms and None not in terms else None


def _shares(
    times_ns: tuple[float | None, float | None], whole_ns: float
) -> tuple[float | None, float | None]:
    first, second = (ns / whole_ns if ns and whole_ns else None for ns in times_ns)
    return first, second


def _no_brick(name: str, ns: float, bottleneck: str = "unknown") -> Loss:
    """A row for time outside bricks. Idle time is all lost; other time loses that much at most."""
    found = Loss(name, "", ns, bottleneck=bottleneck, is_gap=True, note=_NOTES[name])
    return replace(found, lost_ns=ns) if name in (GAP, *IDLE) else replace(found, at_most_ns=ns)


def _ranked(losses: Iterable[Loss]) -> list[Loss]:
    return sorted(losses, key=lambda loss: (-loss.ranked_ns, -loss.time_ns, loss.name))
