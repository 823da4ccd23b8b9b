"""The C recorder against its reference in Python, whichever of them this process uses."""

import contextlib
import contextvars
import gc
import os
import random
import subprocess
import sys
import threading
import weakref
from collections import Counter
from itertools import pairwise

import pytest

from otel_opscope.core.ledger import ledger
from otel_opscope.core.native import reference
from otel_opscope.data.distribution import BOUNDS_NS

native = pytest.importorskip("otel_opscope.core.native._recorder")

PEAKS = [(0.0, 0.0), (1e11, 0.0), (0.0, 1e10), (1e11, 1e10), (1e11, 1e10), (3.3e14, 7e11)]
COSTS = [None, None, 0, 1, 10, 100, 2.5, 12_345_678, 2**62]
NO_COST = (None,) * 5


@pytest.fixture(autouse=True)
def reconnect():
    yield
    for recorder in (native, reference):
        recorder.set_clock(None)
        recorder.set_enabled(True)
    ledger.connect()


def read(series):
    totals, *rest = series.read()
    return sorted(totals.items()), rest


class Program:
    """Random use of one recorder. What it does depends on the seed alone."""

    def __init__(self, recorder, seed):
        self.recorder, self.random = recorder, random.Random(seed)
        self.now_ns, self.series, self.log, self.calls, self.unleft = 10**15, {}, [], [], []
        self.generators = []
        recorder.connect(BOUNDS_NS, "none", {}, self.resolve, self.note, self.note)
        recorder.set_clock(lambda: self.now_ns)
        recorder.take_overheads()

    def note(self, *event):
        self.log.append(repr(event))

    def resolve(self, scope, site):
        if (scope, site) not in self.series:
            series = self.recorder.Series()
            series.peak_flops, series.peak_bytes = PEAKS[site % len(PEAKS)]
            self.series[scope, site] = series
        return self.series[scope, site]

    def key_of(self, series):
        return next(key for key, each in self.series.items() if each is series)

    def timer(self):
        site = self.random.randrange(12)
        kind = (0, 0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 5)[site]
        return self.recorder.Timer(site, kind, None, *self.random.choices(COSTS, k=5))

    def duration_ns(self):
        near_a_bound = self.random.choice(BOUNDS_NS[:150]) + self.random.choice((-1, 0, 1))
        return max(0, near_a_bound)

    def body(self, depth):
        actions = [self.enter] * 3 + [self.probe] * 3 + [self.model, self.step, self.task]
        actions += [self.record, self.abandon, self.leave_late, self.read]
        actions += [self.leave_unentered, self.leave_elsewhere, self.drop_generator, self.disable]
        for _ in range(self.random.randrange(5) if depth < 5 else 0):
            self.now_ns += self.duration_ns()
            self.random.choice(actions)(depth + 1)
        self.now_ns += self.duration_ns()

    def enter(self, depth):
        with self.timer() as call:
            self.calls.append(call)
            self.body(depth)
            if self.random.random() < 0.3:
                call.bytes = self.random.choice(COSTS)

    def probe(self, depth):
        def target():
            self.body(depth)
            if self.random.random() < 0.2:
                raise KeyError

        def cost(*_):
            self.now_ns += 17
            return self.random.choice([self.timer, lambda: None, lambda: 1 / 0])()

        with contextlib.suppress(KeyError):
            self.recorder.Probe(self.timer(), target, self.random.choice([cost, None]), None)()

    def model(self, depth):
        call = self.timer()._begin(self.random.choice((0, 1, 50)))
        self.body(depth)
        self.calls += [call, call.end()]

    def step(self, depth):
        step = self.recorder.StepBuffer(self.random.choice("ab"), {})
        token = self.recorder.current_step.set(step)
        self.body(depth)
        calls, totals, cost, floor = step.seal()
        self.body(depth + 2)  # a task may still hold a step that has ended
        self.recorder.current_step.reset(token)
        self.calls += calls
        cells = sorted((self.key_of(series), count, ns) for series, count, ns in totals)
        self.note(cells, cost, floor, step.omitted, step.overhead_ns)

    def task(self, depth):
        contextvars.copy_context().run(self.body, depth)

    def record(self, _):
        self.calls.append(self.timer()._add(self.duration_ns()))

    def abandon(self, _):
        self.unleft.append(self.timer())
        self.calls.append(self.unleft[-1].__enter__())

    def leave_late(self, _):
        if self.unleft:
            self.calls.append(self.unleft.pop(self.random.randrange(len(self.unleft)))._leave())

    def leave_unentered(self, _):
        self.timer().__exit__(None, None, None)
        if call := self.calls and self.random.choice(self.calls):
            self.calls.append(call.end())  # most have ended already, and some are another's

    def leave_elsewhere(self, depth):
        self.abandon(depth)
        thread = threading.Thread(target=lambda: (self.leave_late(depth), self.body(depth)))
        thread.start()
        thread.join()

    def drop_generator(self, depth):
        def stream():
            with self.timer() as call:
                yield call

        self.generators.append(stream())
        self.calls.append(next(self.generators[-1]))
        self.body(depth)
        if self.random.random() < 0.7:  # not always the newest, nor in the lane where it began
            del self.generators[self.random.randrange(len(self.generators))]

    def disable(self, depth):
        self.recorder.set_enabled(False)
        self.body(depth + 2)
        self.recorder.set_enabled(True)

    def read(self, _):
        series = self.resolve("a", self.random.randrange(12))
        self.note(read(self.recorder.freeze((series,), self.random.random() < 0.5)[0]))
        self.calls.append(self.recorder.innermost(self.random.randrange(6)))
        self.note(self.recorder.swap_finished(self.now_ns))

    def run(self):
        for _ in range(25):
            contextvars.Context().run(self.model, 0)
        contextvars.Context().run(self.generators.clear)
        names = ("start_ns", "end_ns", "nested_ns", "weight", "parent", "ended", "flops", "bytes")
        for call in self.calls:
            self.note(call and [getattr(call, name) for name in names])
        for key, series in self.series.items():
            self.note(key, series.sampled, read(series))
        self.note(self.recorder.take_overheads())
        return self.log


@pytest.mark.parametrize("seed", range(30))
def test_both_recorders_agree_on_random_programs(seed):
    expected = Program(reference, seed).run()
    assert len(expected) > 200
    assert repr(("call", "unmatched_exit")) in expected
    assert Program(native, seed).run() == expected


class SteppingProgram(Program):
    """Random use of counters, steps and requests, with timers inside them."""

    KINDS = ("prefill", "decode", "mixed", "forward")
    COUNTS = (
        *("cached_tokens", "padding_tokens", "accepted_drafts", "rejected_drafts", "wall_ns"),
    )

    def __init__(self, recorder, seed):
        super().__init__(recorder, seed)

        class Step(recorder.Step):
            def end_watched(step, error, end_ns):
                self.note("watched", step.is_due, error, end_ns, step.scope.take_unseen())
                step.scope.countdown = self.random.randrange(6)
                step.scope.slow_ns = self.duration_ns() * 1000
                step.scope.usual_ns, step.scope.patience_ns = self.duration_ns(), self.duration_ns()
                self.random.choice([lambda: step.count(end_ns), lambda: 1 / 0, bool])()

        self.models = [recorder.Activity() for _ in range(2)]
        self.scopes, self.requests, self.steps, self.counters = {}, [], [], []
        for model in range(2):
            for kind in self.KINDS:
                self.counters.append(recorder.StepCounter(model, kind, self.find_scope, Step))
        self.costs = [recorder.StepCosts() for _ in range(4)]
        for costs in self.costs:
            costs.peak_flops, costs.peak_bytes = self.random.choice(PEAKS)
            if self.random.random() < 0.8:
                costs.set_linear(*(self.random.choices([0, 0, 3, 0.625], k=7) for _ in "fb"), 0)
                costs.set_table({"known": (2**40, 7.5), "unknown": None})

    def resolve(self, scope, site):
        return super().resolve(scope if isinstance(scope, str) else "a", site)

    def find_scope(self, model, kind):
        if (model, kind) not in self.scopes or not self.scopes[model, kind].is_live:
            self.scopes[model, kind] = self.recorder.Scope(kind, self.models[model])
        return self.scopes[model, kind]

    def count(self):
        return self.random.choice([None, 0, 1, 7, 4096])

    def body(self, depth):
        actions = [self.whole_step] * 5 + [self.enter, self.probe, self.task, self.request] * 2
        actions += [self.end_request, self.leave_open, self.end_late, self.look]
        for _ in range(self.random.randrange(5) if depth < 4 else 0):
            self.now_ns += self.duration_ns()
            self.random.choice(actions)(depth + 1)
        self.now_ns += self.duration_ns()

    def begin(self):
        counter, served = self.random.choice(self.counters), self.requests[-3:]
        step = counter.begin_plain("owner", self.now_ns - 5)
        if step is None:
            some = tuple(self.random.sample(served, self.random.randint(0, len(served))))
            step = counter.begin(self.random.choice([None, some]))
            if self.random.random() < 0.5 and not step.pass_over():
                step.weight = self.random.choice([0, 1, 30])
        self.note(step.weight, step.is_due, step.owner, len(step.requests), step.outer is None)
        self.steps.append(step)
        return step

    def end(self, step):
        step.implied_input = step.implied_output = self.count()
        step.is_counted_elsewhere = self.random.random() < 0.1
        named = {name: self.count() for name in self.random.sample(self.COUNTS, 4)}
        for costs in self.random.sample(self.costs, self.random.randrange(3)):
            if self.random.random() < 0.3:
                costs.charge_shapes(step, self.random.choice(["known", "known", "unknown"]))
            else:
                work = tuple(self.count() or 0 for _ in range(6))
                costs.charge(step, work if self.random.random() < 0.9 else None)
        error = "failed" if self.random.random() < 0.1 else None
        step.end(*(self.count() for _ in range(self.random.randint(0, 4))), error=error, **named)
        self.note(step.wall_ns, step.input_tokens, step.ended, step.seal()[2:])

    def whole_step(self, depth):
        step = self.begin()
        self.body(depth)
        self.end(step)

    def leave_open(self, _):
        self.begin().set_aside()

    def end_late(self, _):
        if self.steps:
            self.end(self.random.choice(self.steps[-8:]))

    def request(self, depth):
        self.requests.append(request := self.recorder.RequestClock())
        request.open(self.random.choice(self.models), self.now_ns, self.random.random() < 0.5)
        request.counts_own_tokens = self.random.random() < 0.3
        token = self.recorder.current_request.set(request)
        self.body(depth)
        request.count_tokens(1, self.count() or 0, self.count(), self.now_ns)
        self.recorder.current_request.reset(token)

    def end_request(self, _):
        self.note(self.requests and self.random.choice(self.requests).close(self.now_ns))

    def look(self, _):
        for scope in self.scopes.values():
            (frozen,) = self.recorder.freeze((scope,), self.random.random() < 0.1)
            self.note(read(frozen), scope.oldest_start_ns(), scope.retire(), scope.latest_ns)
        for model in self.models:
            self.note(model.read(False), model.requests, model.waiting, model.open_steps)
        finished = self.recorder.swap_finished(None)
        self.note(finished and self.steps.index(finished), self.recorder.open_step() is None)

    def run(self):
        for _ in range(60):  # with nothing open round them, as plain steps need
            contextvars.Context().run(self.whole_step, 3)
        log = super().run()
        contextvars.Context().run(self.look, 0)
        names = ("served_ns", "first_token_ns", "last_end_ns", "input_tokens", "output_tokens")
        names += ("held_in_prefill_ns", "held_in_decode_ns", "tokens_a_sequence", "ended")
        for request in self.requests:
            self.note([getattr(request, name) for name in names])
        return log


@pytest.mark.parametrize("seed", range(20))
def test_both_recorders_agree_on_random_steps_and_requests(seed):
    expected = SteppingProgram(reference, seed).run()
    assert sum("watched" in each for each in expected) > 20
    assert sum("'owner'" in each for each in expected) > 1
    assert SteppingProgram(native, seed).run() == expected


def test_both_recorders_agree_past_their_limits():
    def overflow(recorder):
        program = Program(recorder, 0)
        step = recorder.StepBuffer("a", {})
        recorder.current_step.set(step)
        timer = recorder.Timer(0, 0, None, *NO_COST)
        for _ in range(5000):
            program.now_ns += 1
            timer.__enter__()
        for _ in range(5000):
            timer.__exit__(None, None, None)
        parents = [call.parent for call in step.seal()[0]]
        return parents, step.omitted, Counter(program.log), read(program.series["a", 0])

    found, expected = (contextvars.Context().run(overflow, each) for each in (native, reference))
    assert found == expected
    assert found[1] > 0


@pytest.mark.skipif(not sys.getallocatedblocks(), reason="Python's own allocator is turned off")
def test_random_programs_leak_no_memory():
    def blocks_after(rounds):
        for _ in range(rounds):
            Program(native, 1).run()
            SteppingProgram(native, 1).run()
        gc.collect()
        return sys.getallocatedblocks()

    blocks = [blocks_after(20)]  # which fills the lists of spare objects
    blocks += (blocks_after(10) for _ in range(3))
    # Each round makes hundreds of every object. A leak shows each time, and other threads do not.
    assert min(after - before for before, after in pairwise(blocks)) < 50


def test_every_reference_is_given_back():
    site, scope, origin, subject, result, note = (object() for _ in range(6))
    series, table, error = native.Series(), {}, KeyError()
    timer = native.Timer(site, 0, origin, 1, 2, 3, 4, 5)
    native.connect(BOUNDS_NS, scope, {}, lambda *_: series, lambda *_: None, lambda _: None)

    def target(*_, fail=False):
        if fail:
            raise error
        return result

    def use():
        step = native.StepBuffer(scope, table)
        native.current_step.set(step)
        native.swap_finished(note)
        root = timer._begin(2)
        for cost in (None, lambda *_: timer, lambda *_: result, lambda *_: 1 / 0):
            probe = native.Probe(timer, target, cost, subject)
            probe(subject)
            with contextlib.suppress(KeyError):
                probe(subject, fail=True)
        with timer as call:
            call.note = note
            native.innermost(0)
            timer._add(5)
            with contextlib.suppress(TypeError):
                call.flops = note
        with contextlib.suppress(ValueError):
            native.Timer(site, 0, origin, -1, 0, 0, 0, 0)
        root.end()
        timer._leave()
        step.seal()
        native.freeze((series,), True)[0].read()
        native.current_step.set(native.StepBuffer(scope, table))
        timer._add(5)
        timer.__enter__().note = note  # never left, in a step that never ends
        error.__traceback__ = None

    def references_after(rounds):
        for _ in range(rounds):
            contextvars.Context().run(use)
        gc.collect()
        watched = (site, scope, origin, subject, result, note, series, table, error, timer, target)
        return [sys.getrefcount(each) for each in watched]

    assert references_after(0) == references_after(20)


@pytest.mark.parametrize("recorder", [native, reference], ids=lambda each: each.NAME)
def test_a_method_probe_times_only_its_own_object_and_gives_its_references_back(recorder):
    class Tensor:
        def __init__(self, *shape):
            self.shape, self.dtype = shape, "float32"

    class Layer:
        def __call__(self, given):
            return self.slot(given)

        def work(self, given):
            return self, given

    def cost(subject, args, kwargs, result):
        return recorder.Timer(0, 0, None, args[0].shape[0], *NO_COST[1:])

    def use():
        whole = recorder.Timer(1, 0, None, *NO_COST)._begin(1)
        for rows in (2, 2, 3):
            assert layer(given := Tensor(rows)) is given
            assert twin(given) == (twin, given)
        whole.end()

    program, layer, twin = Program(recorder, 0), Layer(), Layer()
    layer.work = lambda given: given
    timer, costing = recorder.Timer(0, 0, None, *NO_COST), recorder.ByShapes(cost, Tensor)
    layer.slot = twin.slot = recorder.MethodProbe(
        timer, "work", costing, weakref.ref(layer), "slot"
    )
    before = [sys.getrefcount(each) for each in (layer, twin, timer)]
    for _ in range(5):
        contextvars.Context().run(use)
    assert [sys.getrefcount(each) for each in (layer, twin, timer)] == before
    totals = program.series["none", 0].read()[0]
    assert (totals["count"], totals["flops"]) == (5 * 3, 5 * (2 + 2 + 3))


def test_a_cost_is_asked_for_again_when_any_tensor_that_matters_changes():
    class Tensor:
        def __init__(self, *shape, dtype="f"):
            self.shape, self.dtype = shape, dtype

    def asked(options, *calls):
        found = []
        costing = native.ByShapes(lambda *_: found.append(number), Tensor, *options)
        probe = native.Probe(timer, lambda *args, **_: (args[-1], None), costing, None)
        whole = timer._begin(1)
        for number, (args, kwargs) in enumerate(calls):  # noqa: B007 (the cost reads it)
            probe(*args, **kwargs)
        whole.end()
        return found

    Program(native, 0)
    timer, a, b = native.Timer(0, 0, None, *NO_COST), Tensor(2, 600), Tensor(600, 2)
    halves = Tensor(2, 600, dtype="h")
    calls = [(a, a), (Tensor(2, 600), 7, a), (a, b), (b, a), (halves, a), (a, [b], a), (a, [b], a)]
    assert contextvars.Context().run(asked, (), *((each, {}) for each in calls)) == [
        0,
        *range(2, 7),
    ]
    calls = [(([], a, a, b), {"more": a}), (([], a, a, a), {"more": b}), (([], a, b, a), {})]
    assert contextvars.Context().run(asked, (2,), *calls) == [0, 2]
    one = Tensor(4, 1, 8)
    plain, many = ((one, a, None), {}), ((b, a), {})
    masked = [((one, a, b), {}), ((one, a), {"mask": b})]
    calls = [plain, ((one, a), {"mask": None}), *masked, plain, many, many]
    assert contextvars.Context().run(asked, (2, "mask"), *calls) == [0, 2, 3, 5, 6]


@pytest.mark.parametrize("recorder", [native, reference], ids=lambda each: each.NAME)
def test_a_fingerprint_changes_with_what_it_names_and_probes_take_only_empty_slots(recorder):
    class Part:
        def __init__(self):
            self.weights, self.slot = {"w": object(), "bias": None}, None

    parts = [Part() for _ in range(40)]  # which the C takes 16 at a time
    references, names = tuple(map(weakref.ref, parts)), ("weights", "slot")
    first, weights = recorder.fingerprint(references, names)
    assert weights == [each.weights["w"] for each in parts]
    parts[0].other = 1
    assert recorder.fingerprint(references, names)[0] == first
    seen = {first}
    parts[0].weights["w"] = object()
    seen.add(recorder.fingerprint(references, names)[0])
    parts[38].slot = print
    seen.add(recorder.fingerprint(references, names)[0])
    del parts[39]
    assert len(seen | {recorder.fingerprint(references, names)[0]}) == 4

    timer = recorder.Timer(0, 0, None, *NO_COST)
    probes = tuple(recorder.MethodProbe(timer, "work", None, each, "slot") for each in references)
    assert recorder.swap_probes(probes, True) == [38]
    assert [each.slot for each in parts] == [*probes[:38], print]
    recorder.swap_probes(probes, False)
    assert [each.slot for each in parts] == [None] * 38 + [print]


def test_remembered_timers_give_their_references_back():
    site, label, amount = object(), object(), 10**12
    make = native.Remembering(lambda *_, **__: native.Timer(site, 0, None, *NO_COST))

    def references_after(rounds):
        for _ in range(rounds):
            make("known", flops=amount, device=label).__enter__  # noqa: B018 (bound, never called)
            make("known", **{"".join("flops"): amount})
            with contextlib.suppress(TypeError):
                make("known", flops=label, device=label)
            with contextlib.suppress(TypeError):
                make("known", device=[label])
        return [sys.getrefcount(each) for each in (site, label, amount)]

    assert references_after(1) == references_after(20)


@pytest.mark.parametrize("recorder", [native, reference], ids=lambda each: each.NAME)
def test_a_task_is_freed_even_if_its_last_step_refers_to_it(recorder):
    context = contextvars.Context()
    context.run(recorder.swap_finished, [context])
    freed = weakref.ref(context)
    del context
    gc.collect()
    assert freed() is None


UNBUILT = "import sys; sys.modules['otel_opscope.core.native._recorder'] = None"


@pytest.mark.parametrize(
    ("setting", "prelude", "name", "warnings"),
    [("", "", "native", 0), (" Python", UNBUILT, "python", 0), ("", UNBUILT, "python", 1)],
    ids=["built", "asked for Python", "not built"],
)
def test_the_c_recorder_is_used_unless_missing_or_declined(setting, prelude, name, warnings):
    script = f"""{prelude}
import otel_opscope as opscope
from otel_opscope.core.native import recorder
opscope.start(), opscope.shutdown(), opscope.start()
print(recorder.NAME)"""
    environment = {**os.environ, "OPSCOPE_RECORDER": setting}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, text=True, capture_output=True, check=True)
    assert (done.stdout.strip(), done.stderr.count("slower Python recorder")) == (name, warnings)
