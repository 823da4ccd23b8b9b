import dataclasses
import inspect
import math
import re
import threading

import pytest

import otel_opscope as opscope
from otel_opscope import testing
from otel_opscope.core.settings import Settings
from otel_opscope.runtime.process import process
from otel_opscope.writers import WRITERS


def test_the_documented_names_are_exported():
    timers = {"brick", "step", "thunk", "tile", "phase", "kernel", "request"}
    lifecycle = {"start", "flush", "shutdown", "instrument", "uninstrument"}
    results = {"take_step", "snapshot", "reset", "load", "Profile"}
    assert timers | lifecycle | results <= set(opscope.__all__) <= set(vars(opscope))


def test_a_snapshot_never_changes_and_reset_starts_the_next_afresh():
    opscope.brick("Op").record(0.001)
    first = opscope.snapshot()
    opscope.brick("Op").record(0.002)
    second = opscope.snapshot()
    opscope.reset()
    opscope.brick("Op").record(0.004)
    totals = [profile.bricks[0].total_ns for profile in (first, second, opscope.snapshot())]
    assert totals == [1_000_000, 3_000_000, 4_000_000]
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.bricks = ()


def test_a_step_that_is_open_across_a_reset_counts_afterwards():
    with opscope.step("decode"):
        opscope.reset()
        opscope.brick("Op").record(0.001)
    profile = opscope.snapshot()
    assert [(row.step, row.count) for row in (*profile.steps, *profile.bricks)] == [
        ("decode", 1)
    ] * 2


def test_taking_a_step_clears_it_and_other_threads_do_not_see_it():
    opscope.step("prefill").record(0.25)
    opscope.step("decode").record(0.5)
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(opscope.take_step()))
    thread.start()
    thread.join()
    taken = opscope.take_step()
    assert (taken.kind, taken.wall_seconds) == ("decode", 0.5)
    assert (elsewhere, opscope.take_step()) == ([None], None)


def test_flush_and_shutdown_are_harmless_without_start():
    opscope.step().record(0)
    opscope.shutdown()
    assert opscope.flush(0) is True
    assert opscope.snapshot().steps[0].count == 1


def test_flush_may_wait_for_ever(seen):
    opscope.step().record(0)
    assert opscope.flush(math.inf) is True


@pytest.mark.parametrize(
    ("timeout", "error"),
    [(-1, ValueError), (math.nan, ValueError), ("5", TypeError), (None, TypeError)],
)
def test_a_wrong_timeout_raises(timeout, error):
    with pytest.raises(error, match="timeout"):
        opscope.flush(timeout)


@pytest.mark.parametrize("name", ["tracer_provider", "registry"])
def test_a_wrong_destination_raises_and_starts_nothing(name):
    with pytest.raises(TypeError, match=name):
        opscope.start(**{name: "text"})
    assert process.started is None


def test_a_wrong_setting_raises_even_when_already_started():
    opscope.start()
    with pytest.raises(ValueError, match="budget"):
        opscope.start(budget=2)


def test_settings_last_until_shutdown():
    opscope.start(enabled=False)
    opscope.brick("Unseen").record(0.001)
    opscope.shutdown()
    opscope.brick("Seen").record(0.001)
    assert [row.name for row in opscope.snapshot().bricks] == ["Seen"]


def public_callables():
    timers = (opscope.brick("a"), opscope.step(), opscope.phase("a"), opscope.request())
    yield from (
        getattr(opscope, name) for name in opscope.__all__ if name.islower() and "__" not in name
    )
    yield from (timer.record for timer in timers)
    yield from (
        opscope.Profile.save,
        testing.capture,
        testing.Capture.brick,
        testing.Capture.metric,
    )


def test_help_names_every_argument_setting_and_format():
    def missing(names, function):
        return set(names) - {"self", *re.findall(r"[\w-]+", function.__doc__)}

    for function in public_callables():
        assert not missing(inspect.signature(function).parameters, function), function
    assert not missing(vars(Settings()), opscope.start)
    assert not missing(WRITERS, opscope.Profile.save)
