"""Expected values are the arithmetic of `replica.py`, or a process's own profile."""

import math
from dataclasses import replace

import pytest
from grafana.replica import AWKWARD, LLAMA
from grafana.views import DASHBOARDS
from pytest import approx  # noqa: PT013

import otel_opscope as opscope
from otel_opscope.report.losses import sections


def cells(row, *columns):
    return [row[column] for column in columns]


def in_bucket_of(seconds, found):
    """Steps and requests have a bound at each half of a doubling."""
    upper = 2 ** (math.ceil(2 * math.log2(seconds)) / 2)
    return upper / 2**0.5 <= found <= upper


def spells_a_second(served, instance):
    """Prometheus's rate of something that happened once in the window."""
    steps = f'opscope_step_duration_seconds_count{{instance="{instance}", step="decode"}}'
    return served.value(f"rate({steps}[{served.window}])") / 8


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_query_answers_with_finite_numbers(view, name):
    for title, panel in view(name, brick="RmsNorm").items():
        # Those steps have no bricks.
        assert all(panel.answered) != (title in ("Roofline: draft", "Roofline: mixed")), title
        assert all(map(math.isfinite, panel.numbers)), title


@pytest.mark.parametrize("name", DASHBOARDS)
def test_no_data_is_never_a_number(view, served, name):
    for title, panel in view(name, at=served.time - 3600).items():
        assert (panel.numbers, any(panel.answered)) == ([], False), title


@pytest.mark.parametrize("name", DASHBOARDS)
def test_a_dead_process_whose_values_linger_shows_nothing(view, name):
    shown = {title for title, panel in view(name, instance="dead").items() if any(panel.numbers)}
    assert shown == ({"Firing alerts"} if name == "overview" else set())
    zeros = {title for title, panel in view(name, instance="dead").items() if panel.numbers} - shown
    # An empty cell of a heat map is not drawn.
    assert zeros == (
        {"Step latency", "Brick latency: GateProjection"} if name == "roofline" else set()
    )


def test_variables_list_what_the_earlier_ones_leave(view):
    everything = view("roofline").options
    assert everything["namespace"] == ["prod"]
    assert everything["job"] == ["accelerator", "engine", "llama", "oddities", "sampled"]
    assert set(everything["model"]) == {"toy", "gpu", "busy", "drawn", "mixing", LLAMA, *AWKWARD}
    narrowed = view("roofline", namespace="prod", step="decode").options
    assert narrowed["job"] == ["engine"]
    assert narrowed["instance"] == ["a", "b", "c", "dead"]
    assert narrowed["step"] == ["decode", "prefill"]
    assert narrowed["brick"] == ["GateProjection", "RmsNorm", "Sampling"]


@pytest.mark.parametrize("quotes", [False, True])
def test_a_models_name_is_text_and_not_a_pattern(view, quotes):
    names = AWKWARD if quotes else AWKWARD[:-1]
    for chosen in (names[:1], names[2:]):
        shown = view("overview", model=chosen, quotes=quotes)
        assert set(shown["Speed now"].rows("model")) == set(chosen)
        assert shown.options["step"] == ["forward"]


def test_speed_is_set_against_what_the_roofs_allow(view):
    shown = view("overview", instance="a")
    rows = shown["Speed now"].rows("step")
    columns = "tok/s", "allowed", "of allowed", "step time"
    # Decoding's floors are 1 + 5 of its 20 ms, and a prefill's half of its 200.
    assert cells(rows["decode"], *columns) == approx([2 / 0.020, 2 / 0.006, 0.3, 0.020])
    assert rows["decode"]["has a floor"] == approx((2 + 10) / 20)
    assert cells(rows["prefill"], *columns) == approx([100 / 0.2, 100 / 0.1, 0.5, 0.2])
    assert shown["Speed against what the hardware allows"].latest == approx(
        {"toy decode": 100, "toy decode allowed": 2 / 0.006}
        | {"toy prefill": 500, "toy prefill allowed": 1000}
    )
    texts = shown["Speed now"].rows("step", part="texts")["decode"]
    assert cells(texts, "tok/s", "allowed") == ["100 tok/s", "333 tok/s"]


def test_a_window_with_one_heavy_detailed_step_is_still_true(view):
    shown = view("overview", job="sampled")
    row = shown["Speed now"].rows("step")["prefill"]
    # Of its 160 tokens, 60 came from a cache.
    assert cells(row, "tok/s", "allowed", "of allowed") == approx([100 / 0.08, 100 / 0.02, 1 / 4])
    shares = "has a floor", "of peak FLOP/s", "of peak bandwidth"
    assert cells(row, *shares) == approx([1, 2e9 / 0.08 / 1e11, 5e7 / 0.08 / 1e10])
    assert shown["Step time in bricks"].latest == approx({"drawn prefill": 1})
    brick = shown["Bricks by lost time"].rows("brick")["UpProjection"]
    assert cells(brick, "time a token", "of roof") == approx([0.08 / 100, 1 / 4])


def test_a_mixed_step_is_rated_by_all_the_tokens_that_it_computed(view):
    row = view("overview", job="sampled")["Speed now"].rows("step")["mixed"]
    assert row["tok/s"] == approx((50 - 20 + 4) / 0.1)


def test_a_real_models_figures_are_those_of_its_report(view, served):
    shown = view("overview", job="llama")
    speeds = shown["Speed now"].rows("step")
    bricks = shown["Bricks by lost time"].rows("step", "brick")
    profile = opscope.load(served.profiles / "torch.json")
    # Every step was detailed. The report would still scale bricks up by our own time in them.
    steps = tuple(replace(row, represented_ns=row.total_ns) for row in profile.steps)
    found = sections(replace(profile, steps=steps))
    assert {section.kind for section in found} == set(speeds) == {"prefill", "decode"}
    assert len(bricks) == sum(len(section.main_bricks) for section in found) > 20
    for section in found:
        rates = [section.tokens * 1e9 / ns for ns in (section.time_ns, section.allowed_ns)]
        assert cells(speeds[section.kind], "tok/s", "allowed") == approx(rates, rel=1e-3)
        for loss in section.main_bricks:
            row = bricks[f"{section.kind} {loss.name}"]
            times = [
                ns and approx(ns / 1e9 / section.tokens, rel=1e-3)
                for ns in (loss.time_ns, loss.lost_ns)
            ]
            assert cells(row, "time a token", "lost a token") == times, loss.name


def test_what_has_no_floor_is_not_lost(view):
    panel = view("overview", instance="a")["Bricks by lost time"]
    columns = "time a token", "lost a token", "of roof"
    assert cells(panel.rows("brick")["GateProjection"], *columns) == approx([0.005, 0.0025, 0.5])
    assert cells(panel.rows("brick")["QkvProjection"], *columns) == approx([0.002, 0.001, 0.5])
    assert cells(panel.rows("brick", part="texts")["Sampling"], *columns[1:]) == ["-", "-"]


def test_without_peaks_or_tokens_time_is_for_a_step_and_nothing_is_allowed(view):
    shown = view("overview", job="oddities")
    rows = shown["Bricks by lost time"].rows("model")
    assert {model: row["time a token"] for model, row in rows.items()} == approx(
        dict(zip((*AWKWARD, "-"), (0.001, 0.002, 0.003, 0.004, 0.005), strict=True))
    )
    assert {row["lost a token"] for row in rows.values()} == {None}
    assert shown["Speed now"].answered == [*[False] * 6, True, True]


def test_clocks_are_kept_apart_and_inclusive_times_left_out(view):
    shown = view("overview", job="accelerator")
    expected = {"FFN (device)": 3 / 8, "Other (device)": 5 / 8, "Other (host)": 1}
    assert shown["Categories now"].latest == approx(expected)
    history = shown["Categories over time"]
    assert history.latest == approx(expected)
    stacks = {
        each["name"]: each["config"]["custom"]["stacking"]["group"] for each in history.fields
    }
    assert stacks == {"FFN (device)": "device", "Other (device)": "device", "Other (host)": "host"}
    # Each of the three moves 100 MB at an L4's 300 GB/s, and the step's other 2 ms are a gap.
    allowed = shown["Speed now"].rows("step")["decode"]["allowed"]
    assert allowed == approx(1 / (3e8 / 300e9), rel=1e-5)  # floors are whole nanoseconds


def test_a_step_with_no_phases_has_a_gap(view):
    shown = view("host-and-device", job="accelerator")
    step = shown["Steps"].rows("step")["decode"]
    assert cells(step, "wall", "GPU", "gap", "GPU idle") == approx([0.010, 0.008, 0.002, 0.2])
    assert step["thunks ÷ gap"] is None
    assert shown["GPU idle"].latest == approx({"gpu decode": 0.2})


def test_what_changed_names_the_brick_that_slowed(view):
    shown = view("overview", instance="c")
    rows = shown["What changed"].rows("brick")
    columns = "before", "now", "change", "now ÷ before", "of roof before", "of roof now"
    assert cells(rows.pop("GateProjection"), *columns) == approx(
        [0.005, 0.015, 0.01, 3, 1 / 2, 1 / 6]
    )
    assert [row["now ÷ before"] for row in rows.values()] == approx([1, 1, 1])
    load = shown["Load before and now"].rows("step")["decode"]
    assert list(load.values())[2:] == approx([100, 50, 2, 2, 150, 150])


def test_latency_quantiles_leave_out_rows_with_no_distribution(view):
    shown = view("overview", instance=("a", "file"))
    for title, line, seconds in (
        ("Step latency", "toy decode", 0.020),
        ("Step latency", "toy prefill", 0.2),
        ("Time to first token", "toy", 0.3),
        ("Time per output token", "toy", 0.020),
        ("Request waiting", "toy", 0.1),
        ("Request prefill", "toy", 0.2),
        ("Request decode", "toy", 4 * 0.020),
    ):
        for quantile in ("p50", "p99"):
            assert in_bucket_of(seconds, shown[title].latest[f"{line} {quantile}"]), title


def test_cached_tokens_and_drafts_are_shown_only_where_they_are_known(view):
    shown = view("overview", model=("drawn", "toy"))
    shares = shown["Cache hits and accepted drafts"].latest
    assert shares == approx({"drawn cached": 60 / 160, "drawn accepted": 3 / 4})
    rates = shown["Prompt tokens"].latest | shown["Draft tokens"].latest
    each_step = {name: rate / rates["drawn rejected"] for name, rate in rates.items()}
    assert each_step == approx(
        {"drawn cached": 60, "drawn computed": 100, "drawn accepted": 3, "drawn rejected": 1}
    )


def test_load_is_that_of_the_live_replicas(view, served):
    fleet = view("overview", job="engine")
    assert fleet["Requests in flight"].latest == {"toy active": 15, "toy waiting": 6}
    assert fleet["Cache in use"].latest == {"toy": 0.25}
    assert fleet["Sequences in a step"].latest == approx({"toy decode": 2, "toy prefill": 1})
    spells = sum(spells_a_second(served, instance) for instance in "abc")
    assert fleet["Output of all replicas"].latest == approx({"toy": 2 * (1 + 4 * 2) * spells})
    assert fleet["Requests ended"].latest == approx({"toy": spells, "toy TimeoutError": spells})
    assert fleet["Preemptions"].latest == approx({"toy": 3 * spells})
    assert fleet["Time between steps"].latest == approx({"toy": 2 * 0.1 * spells / 3})
    detailed = view("overview", instance="a")["Speed now"].rows("step")["decode"]["detailed steps"]
    assert detailed == round(8 * spells_a_second(served, "a") * int(served.window[:-2]) / 1000)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({}, {"OpscopeBrickRegressed", "OpscopeTelemetryMissing"}),
        ({"instance": "a"}, {"OpscopeBrickRegressed", "OpscopeTelemetryMissing"}),
        ({"job": "engine"}, {"OpscopeBrickRegressed"}),
        ({"model": AWKWARD[:1]}, {"OpscopeTelemetryMissing"}),
    ],
)
def test_our_alerts_show_unless_they_are_about_something_else(view, chosen, expected):
    shown = view("overview", **chosen)
    assert set(shown["Firing alerts"].rows("alertname")) == expected
    assert {labels["alertname"] for labels in shown.annotations} == expected


def test_phases_thunks_and_tiles(view):
    shown = view("host-and-device", instance="a")
    assert shown["Steps"].rows("step")["decode"]["thunks ÷ gap"] == approx(2 / 18)
    phase = shown["Phases"].rows("phase")["commands"]
    assert cells(phase, "wall", "GPU", "gap", "GPU idle") == approx([0.005, 0.002, 0.003, 0.6])
    for title, seconds in (("Wall time", 0.005), ("GPU time", 0.002), ("Gap", 0.003)):
        assert shown[title].latest == approx({"toy decode commands": seconds})
    thunk = shown["Thunks"].rows("thunk")["matmul"]
    assert cells(thunk, "time a step", "calls a step", "time a call") == approx([0.002, 2, 0.001])
    assert shown["Encoding as a share of step time"].latest == approx({"toy decode": 0.1})
    tile = shown["Tiles"].rows("level")["macro"]
    assert cells(tile, "time a tile", "FLOP/s", "elements/s") == approx([0.003, 1e9, 200_000])
    assert shown["Tile rate"].latest == approx({"macro": 1e9})


def test_the_slow_replica_stands_out(view):
    shown = view("fleet", job="engine", step="decode")
    rows = shown["Replicas by slowness"].rows("instance")
    columns = "÷ median", "step time", "sequences", "tok/s"
    assert set(rows) == {"a", "b", "c"}
    assert cells(rows["a"], *columns) == approx([1, 0.020, 2, 100])
    assert cells(rows["c"], *columns) == approx([2, 0.040, 2, 50])
    expected = {"a toy decode": 1, "b toy decode": 1, "c toy decode": 2}
    assert shown["Step time against the median"].latest == approx(expected)
    assert shown["Oldest open step"].latest == dict.fromkeys(expected, 0)
    assert shown["Live replicas"].latest == {"engine": 3}


def test_health_shows_each_live_process(view, served):
    shown = view("fleet")
    rows = shown["Processes"].rows("instance")
    assert set(rows) == {"a", "b", "c", "l4", "odd", "drawn", "torch"}
    # Three spells of two requests, each of 380 ms.
    assert cells(rows["a"], "version", "uptime") == [opscope.__version__, approx(6 * 0.38)]
    scraped = served.value('scrape_samples_scraped{instance="a"}')
    assert rows["a"]["series"] == scraped
    assert 0 < rows["torch"]["overhead"] == shown["Overhead"].latest["llama torch"] < 1
    dropped = opscope.load(served.profiles / "odd.json").dropped
    assert {row.reason == "sampled" for row in dropped} == {True, False}
    assert shown["Dropped"].latest == {
        f"odd {row.what}: {row.reason}": 3 * row.count for row in dropped if row.reason != "sampled"
    }
