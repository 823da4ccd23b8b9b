"""Makes a step of each run of one session, and gives it a cost and, now and then, bricks.

A run is profiled if its step is detailed, or if its cost cannot be worked out from earlier runs'.
The second kind is paid from a credit for each session, and after that keeps to the budget.
The profiler can take longer than the run, so its time is overhead and no part of the step.
"""

import math
import operator
import os
from typing import Any
from weakref import WeakSet

from numpy import ndarray

from otel_opscope.engines.interface import (
    Call,
    Host,
    KnownBatches,
    Model,
    Op,
    Step,
    StepCosts,
    StepCounter,
    add_upkeep,
    drop,
    guarded,
    host_now,
    innermost_brick,
    now,
    op_timer,
    open_step,
    rest_ns,
)
from otel_opscope.engines.onnxruntime import bricks, bridge
from otel_opscope.engines.onnxruntime.inputs import Batch, Inputs
from otel_opscope.engines.onnxruntime.model_file import ModelFile
from otel_opscope.engines.onnxruntime.pool import Pool, until_emptying_ns
from otel_opscope.engines.onnxruntime.profiler import HOST_PROVIDERS, Profile, Unusable
from otel_opscope.engines.onnxruntime.run_costs import MAX_KEPT, FlopsAndBytes, RunCosts
from otel_opscope.ops.allowance import pool_sizes
from otel_opscope.ops.table import UNNAMED

# Runs that are profiled only to learn a cost have the budget of so much time in advance.
_CREDIT_NS = 120e9
_LONGEST_REST_NS = 60e9
_MAX_SIZES, _MAX_ALIKE = 8192, 64
_CATEGORIES = {"MultiheadAttention": "Attention"}
_WHOLE = op_timer(Op(UNNAMED))
_joined: WeakSet[Step] = WeakSet()  # the user's own steps
_caches: dict[tuple[str, int, int], list[Model | None]] = {}  # None: a decode wrote it


class InstrumentedSession(KnownBatches):
    """Holds what we have learnt of one session, and refers to the session only weakly."""

    def __init__(self, session: Any, is_new: bool) -> None:
        options = session.get_session_options()
        self.counted: Model | None = None
        """None while its runs are not counted."""
        self.inputs = Inputs(session.get_inputs(), session.get_outputs())
        self.known, self.costs = RunCosts(), StepCosts()
        # With these, the first two terms of a charge are its FLOPs and bytes.
        self.costs.set_linear((0, 1, 0, 0, 0, 0, 0), (0, 0, 1, 0, 0, 0, 0), 0)
        self.input_name, self.masked_name = self.inputs.telling, self.inputs.masked
        self.by_shape, self.until_chore_ns = {}, until_emptying_ns()
        self.debt_ns = -_CREDIT_NS
        """How long runs without a cost must yet take, to pay for those that we learnt from."""
        self.rests_until_ns = 0.0
        """After a profile that was of no use, whose overhead the governor does not hear of."""
        self._dtypes: set[str] = set()
        self._no_formula: set[str] = set()
        self.why_no_bricks = _why_no_bricks(session, options)
        source = getattr(session, "_model_path", None) or getattr(session, "_model_bytes", None)
        self.file = ModelFile(None if self.why_no_bricks else source)
        if self.file.has_loop:  # each turn adds about 2 kB for each of its nodes
            self.why_no_bricks = "the graph has a loop, whose profile could fill the memory"
        threads = options.intra_op_num_threads
        self.pool = Pool(session, threads != 1 and not self.why_no_bricks, is_new)
        if not self.why_no_bricks:
            pool_sizes.add(threads or os.cpu_count() or 1)

    def count_as(self, name: str | None) -> None:
        self.counted, self.by_shape = None if name is None else Host.model(name), {}
        self.tell_report()

    def tell_report(self, why_not_this_run: str = "") -> None:
        """Has the report say which ops lack a formula, and why there are no bricks."""
        standing = [f"no_formula:{brick}" for brick in self._no_formula]
        standing += [f"no_bricks:{self.why_no_bricks}"] if self.why_no_bricks else []
        if self.counted:
            seen = [f"no_bricks:{why_not_this_run}"] if why_not_this_run else []
            self.counted.note_waste(standing, seen)

    def begin_plain(
        self, counted: Model, batch: Batch, has_options: bool, start_ns: int
    ) -> Step | None:
        """Begins and charges a plain step. Gives None if the run needs more than counting."""
        cost = self.known[batch.family, batch.sizes]
        if cost is None and not has_options and self.wants_to_learn(batch):
            return None
        step = counted.steps(batch.kind).begin_plain(None, start_ns)
        if step and cost:
            self.costs.charge(step, (*cost, 0, 0, 0, 0))
        elif step:
            self.debt_ns = max(-_CREDIT_NS, self.debt_ns - (step.scope.latest_ns or 0))
        return step

    def teach_recorder(self, steps: StepCounter, batch: Batch, telling: Any) -> None:
        """Lets the recorder count, with no Python, later runs whose telling input has this shape.

        Those runs do not wait at the pool's gate, so none is taught while it might be shut.
        """
        by_shape = self.by_shape  # which `learn` replaces, perhaps on another thread
        if type(telling) is not ndarray or not self.pool.is_settled:
            return
        rows_and_width = (batch.counts[0], *batch.sizes[1:2])
        is_mask = self.masked_name is not None
        if is_mask and (telling.shape != rows_and_width or telling.dtype.kind not in "biu"):
            return
        cost: FlopsAndBytes | None = (-1, -1)  # unknown
        fuller = cost
        if not self.why_no_bricks and self.known.can_learn(batch.family):
            cost = self.known[batch.family, batch.sizes]
            fuller = self.known[batch.family, batch.sizes_with_tokens(1)] if is_mask else None
        if cost:
            if len(by_shape) >= MAX_KEPT:
                by_shape.clear()
            rows, _, tokens, written = batch.counts
            a_token = map(operator.sub, fuller, cost) if fuller else (math.nan, math.nan)
            by_shape[telling.shape] = steps, rows, written, tokens, *cost, *a_token

    def note_logging(self, ns: int) -> None:
        """Counts a run's time towards the next emptying of the pool's log."""
        self.until_chore_ns -= ns
        if self.until_chore_ns < 0:
            self.do_chore()

    def do_chore(self) -> None:
        """Empties the log of the thread that has just run, and draws the time of the next chore."""
        since_ns, self.until_chore_ns = host_now(), until_emptying_ns()
        with guarded:
            self.pool.empty_log()
        add_upkeep(since_ns)

    def can_profile(self) -> bool:
        return not self.why_no_bricks and now() >= self.rests_until_ns

    def wants_to_learn(self, batch: Batch) -> bool:
        if self.debt_ns > 0 or not (batch.sizes and self.can_profile()):
            return False
        return self.known.can_learn(batch.family) and rest_ns(1) < math.inf

    def learn(self, batch: Batch, calls: list[bricks.Call]) -> FlopsAndBytes | None:
        """Takes a profiled run's cost and dtypes from its calls, and gives the cost."""
        costs = [call.cost for call in calls if call.cost]
        total = sum(each.flops or 0 for each in costs), sum(each.bytes for each in costs)
        if lacking := {call.brick for call in calls if call.lacks_formula}:
            self._no_formula = self._no_formula | lacking
            self.tell_report()
        dtypes = {call.dtype for call in calls if call.kind in bricks.PRODUCTS} or {""}
        if not dtypes <= self._dtypes:
            self._dtypes = self._dtypes | dtypes
            self.costs.run_on("cpu", self._dtypes)
        cost = total if costs and not lacking else None
        if batch.sizes and self.known.learn(batch.family, batch.sizes, cost):
            self.by_shape = {}
        return cost


def follow_cache(counted: Model, batch: Batch) -> None:
    """Counts a prefill's output token, once a decode goes on from its cache.

    Until then, its logits may have been only scored. We know a cache only by its size, so a run is
    taken to go on from the latest of that size.
    """
    if batch.masked is None:
        return
    # A decoder may be split in two files, for prompts and for decoding.
    name, rows = counted.name.partition("decoder")[0], batch.counts[0] or 0
    width, length, _ = batch.masked
    if len(_caches) >= _MAX_SIZES:
        _caches.clear()
    earlier = _caches.get((name, rows, length - width))
    if earlier and (prompted := earlier.pop()) and batch.kind == "decode":
        prompted.add_output(rows, rows)
    alike = _caches.setdefault((name, rows, length), [])
    alike.append(counted if batch.kind == "prefill" else None)
    del alike[:-_MAX_ALIKE]


def _why_no_bricks(session: Any, options: Any) -> str:
    if devices := sorted(set(session.get_providers()) - HOST_PROVIDERS):
        return f"{devices[0]} may run on a device, where the host's time says nothing of an op's"
    if options.enable_profiling:
        return "the session has ONNX Runtime's profiler on, which leaves none for us"
    if not getattr(options, "use_per_session_threads", True):
        return "profiling is not safe in a thread pool that sessions share"
    # Its nodes run on threads of ONNX Runtime's, whose logs we cannot empty.
    if options.execution_mode.name == "ORT_PARALLEL" and options.intra_op_num_threads != 1:
        return "profiling leaks memory with ORT_PARALLEL. Use ORT_SEQUENTIAL"
    return bridge.why_unusable()


class Run:
    """Times a run that is not a plain step: one that is due, profiled, async or in a user's step.

    `end` undoes as much as `begin` did, wherever that was interrupted. A caller's `RunOptions`
    cannot be copied, so a run that has them is never profiled.
    """

    options: Any = None
    """If it is profiled, what to run it with in place of the caller's None."""
    _step: Step | None = None
    _profile: Profile | None = None
    _whole: Call | None = None
    _owns_step = _holds_pool = _has_bricks = _has_ended = False
    _since_ns = _start_ns = 0
    """When we began to prepare it, and when it began."""

    def __init__(self, session: InstrumentedSession, counted: Model, batch: Batch) -> None:
        self._session, self._counted, self._batch = session, counted, batch

    def begin(self, has_options: bool, is_async: bool) -> None:
        session, batch, step = self._session, self._batch, open_step()
        # A step that has a weight, and not from us, is another model's.
        is_others = step is not None and step.weight is not None and step not in _joined
        if step is None or is_others or is_async:
            self._owns_step = True
            step = self._counted.steps(batch.kind).begin(() if is_others else None)
        else:
            _joined.add(step)
        self._step, self._since_ns = step, now()
        step.scope.engine = "ONNX Runtime"
        can_profile = session.can_profile() and not has_options
        if has_options and step.is_due:
            session.tell_report("a run that is given RunOptions cannot be profiled")
        if step.weight is None:
            step.weight = step.plan() if can_profile else 0
        is_new = session.known[batch.family, batch.sizes] is None
        if can_profile and (step.weight or (is_new and session.wants_to_learn(batch))):
            self._prepare_profile()
        if self._owns_step:
            step.start_after(now() - self._since_ns)
        elif self.options:
            step.add_overhead(now() - self._since_ns)
        # A user's timer round the run must not get its time, whether or not it is detailed.
        if not (is_async or session.why_no_bricks) and (not self._owns_step or innermost_brick()):
            self._whole = _WHOLE._begin(step.weight if self.options else 0)
        self._start_ns = now()

    def end(self, error: BaseException | None) -> None:
        if self._has_ended:  # and then an interrupt came
            return
        session, batch, end_ns, self._has_ended = self._session, self._batch, now(), True
        if self._holds_pool:
            session.pool.release(self.options is not None and error is None)
        cost = None
        try:
            if error is None:
                cost = session.known[batch.family, batch.sizes]
            if self._profile and self._step:
                cost = self._end_profile(self._step, self._profile, error) or cost
            elif cost is None:
                session.debt_ns = max(-_CREDIT_NS, session.debt_ns - end_ns + self._start_ns)
        finally:
            if self._whole:
                if not self._has_bricks:
                    self._whole._count_as(None)
                self._whole.end()
            if self._step:
                session.costs.charge(self._step, cost and (*cost, 0, 0, 0, 0))
                self._count(self._step, error)

    def _count(self, step: Step, error: BaseException | None) -> None:
        rows, context, read, written = self._batch.counts
        if self._owns_step:
            step.weight = step.weight if self._has_bricks else 0
            if error is None:
                step.end(rows, context, read, written, padding_tokens=self._batch.padding)
            else:
                step.end(error=error)
        elif error is None and read is not None:
            step.imply_tokens(read, written or 0)

    def _prepare_profile(self) -> None:
        pool = self._session.pool
        try:
            self._profile = Profile()  # first, so that no run waits for one that is not profiled
            self._holds_pool = not pool.is_settled and pool.hold()
            if not (self._holds_pool or pool.is_settled):
                raise Unusable("busy", "the first profiled run has to be alone, and none was")
        except Unusable as failure:
            self._give_up(failure)
        else:
            pool.empty_log()  # or writing it out would be timed as part of the first node
            self.options = self._profile.options()

    def _end_profile(
        self, step: Step, profile: Profile, error: BaseException | None
    ) -> FlopsAndBytes | None:
        session, own_end_ns = self._session, now()
        try:
            if error is not None or self.options is None:
                return None
            calls = bricks.calls_in(profile.read(session.file), session.file, self._batch.masked)
            own_end_ns, self._has_bricks = _add_calls(calls, step.weight, self._start_ns), True
            return session.learn(self._batch, calls)
        except Unusable as failure:
            self._give_up(failure)
            return None
        except Exception:
            session.rests_until_ns = now() + _LONGEST_REST_NS
            raise
        finally:
            profile.discard()
            overhead_ns = max(0, now() - own_end_ns)
            step.add_overhead(overhead_ns)
            if self._whole:
                self._whole.nested_ns += overhead_ns
            elif self._has_bricks:  # the profiler can take longer than the run, and is left out
                step.wall_ns, step.overhead_ns = own_end_ns - step.start_ns, 0
                step.detail_ns += overhead_ns
            if not step.weight:
                session.debt_ns += rest_ns(overhead_ns + self._start_ns - self._since_ns)

    def _give_up(self, failure: Unusable) -> None:
        session, (label, reason) = self._session, failure.args
        drop("detail", label)
        session.rests_until_ns = now() + min(rest_ns(now() - self._since_ns), _LONGEST_REST_NS)
        if label in ("too_large", "device"):
            session.why_no_bricks = reason
        session.tell_report(reason)


def _add_calls(calls: list[bricks.Call], weight: int | None, at_ns: int) -> int:
    """Counts the calls end to end, as they would be without the profiler. Gives the last's end."""
    for call in calls:
        ns = max(0, call.ns)
        if weight:
            op = Op(call.brick, _CATEGORIES.get(call.brick), call.module, call.dtype or None)
            op_timer(op, call.cost)._add_timed(weight, at_ns, ns)
        at_ns += ns
    return at_ns
