"""One workload, and the values that each way of exporting it must show."""

import json
import math
import re
import shutil
import subprocess
from collections import Counter
from itertools import accumulate
from urllib.parse import urlencode

import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, Decision, StaticSampler
from otlp_receiver import attributes, free_port, wait_until
from prometheus_client import CollectorRegistry
from runtime.rig import (
    EXPOSITIONS,
    OPENMETRICS,
    PATIENCE,
    PEAKS,
    get,
    memory_provider,
    points,
    pushed,
    scrape,
    scrape_families,
)

import otel_opscope as opscope
from otel_opscope.core.models import Model
from otel_opscope.core.native import recorder
from otel_opscope.core.step_costs import StepCosts
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.prometheus import CatalogueCollector
from otel_opscope.ops.measured_peaks import cpu_name
from otel_opscope.ops.step_cost import Work

CUMULATIVE = 2
MODEL = {"model": "tiny"}
STEP = {**MODEL, "step": "decode"}
BRICK = {**STEP, "brick": "RmsNorm", "category": "Norm", "clock": "host"}
BRICK |= {"device": "cpu", "dtype": "float32"}
PHASE = {**STEP, "phase": "cb1"}
TILE = {"level": "macro"}
DEVICE = {"device": "cpu", "name": cpu_name(), "source": "configured"}
REQUEST = {
    "gen_ai_operation_name": "text_completion",
    "gen_ai_provider_name": "self_hosted",
    "gen_ai_request_model": "tiny",
}
INFO = {"version": opscope.__version__, "recorder": recorder.NAME}


def work(clock):
    """Three steps of 10 ms, each after a pause of 1 ms; then a step that has run for 2 s."""
    cost = {"flops": 4000, "bytes": 10**7, "elements": 5, "bytes_in": 6, "bytes_out": 7}
    with opscope.request("tiny"):
        for input_tokens in (7, 0, 0):
            clock.advance(0.001)
            with opscope.step("decode", sequences=1, context_tokens=100) as step:
                with opscope.brick("RmsNorm", dtype="float32", **cost):
                    clock.advance(0.002)
                with opscope.brick("RmsNorm", dtype="float32"):
                    clock.advance(0.001)
                with opscope.phase("cb1") as phase, opscope.thunk("matmul"):
                    clock.advance(0.004)
                    phase.gpu_seconds = 0.001
                with opscope.tile("macro", elements=16, flops=32):
                    clock.advance(0.003)
                step.add_tokens(input=input_tokens, output=1)
    opscope.step().__exit__(None, None, None)  # the one loss


@pytest.fixture
def worked(clock):
    """Call it after `start()`. It leaves a step open, two requests active and one waiting."""
    stuck, requests = opscope.step("decode", model="tiny", requests=[]), []

    def run():
        work(clock)
        requests.extend(opscope.request("tiny", waiting=wait).start() for wait in (True, False))
        stuck.__enter__()
        clock.advance(2)

    yield run
    stuck.__exit__(None, None, None)
    for request in requests:
        request.end()


# name, labels, and a value or a histogram's durations
COUNTERS = [
    ("opscope_step_sequences_total", STEP, 3),
    ("opscope_step_context_tokens_total", STEP, 300),
    ("opscope_steps_detailed_total", STEP, 3),
    ("opscope_step_gpu_known_seconds_total", STEP, 0.030),
    ("opscope_step_gap_seconds_total", STEP, 0.027),
    ("opscope_step_encode_seconds_total", STEP, 0.012),
    ("opscope_between_steps_seconds_total", MODEL, 0.003),
    ("opscope_tokens_total", {**STEP, "type": "input"}, 7),
    ("opscope_tokens_total", {**STEP, "type": "output"}, 3),
    ("opscope_brick_flops_total", BRICK, 12_000),
    ("opscope_brick_bytes_total", BRICK, 3e7),
    ("opscope_brick_floor_seconds_total", BRICK, 3e7 / 1e10),
    ("opscope_brick_costed_seconds_total", BRICK, 0.006),
    ("opscope_brick_elements_total", BRICK, 15),
    ("opscope_brick_input_bytes_total", BRICK, 18),
    ("opscope_brick_output_bytes_total", BRICK, 21),
    ("opscope_tile_flops_total", TILE, 96),
    ("opscope_tile_elements_total", TILE, 48),
    ("opscope_dropped_total", {"what": "step", "reason": "unmatched_exit"}, 1),
]
GAUGES = [
    ("opscope_step_running_seconds", STEP, 2),
    ("opscope_requests_active", MODEL, 2),
    ("opscope_requests_waiting", MODEL, 1),
    ("opscope_device_peak_flops_per_second", {**DEVICE, "dtype": "float32"}, 1e11),
    ("opscope_device_peak_bytes_per_second", DEVICE, 1e10),
    ("opscope_uptime_seconds", {}, 2.033),
    ("opscope_info", INFO, 1),
]
HISTOGRAMS = [
    ("opscope_step_duration_seconds", STEP, [0.01] * 3),
    ("opscope_brick_duration_seconds", BRICK, [0.002, 0.001] * 3),
    ("opscope_thunk_encode_duration_seconds", {**STEP, "thunk": "matmul"}, [0.004] * 3),
    ("opscope_phase_duration_seconds", PHASE, [0.004] * 3),
    ("opscope_phase_gpu_seconds", PHASE, [0.001] * 3),
    ("opscope_phase_gap_seconds", PHASE, [0.003] * 3),
    ("opscope_tile_duration_seconds", TILE, [0.003] * 3),
    ("opscope_request_prefill_seconds", REQUEST, [0.010]),
    ("opscope_request_decode_seconds", REQUEST, [0.022]),
    ("gen_ai_server_request_duration_seconds", REQUEST, [0.033]),
    ("gen_ai_server_time_to_first_token_seconds", REQUEST, [0.011]),
    ("gen_ai_server_time_per_output_token_seconds", REQUEST, [0.022 / 2]),
]
OVERHEAD = "opscope_overhead_seconds_total"
TYPES = {
    name: kind
    for kind, table in (("counter", COUNTERS), ("gauge", GAUGES), ("histogram", HISTOGRAMS))
    for name, _, _ in table
} | {OVERHEAD: "counter"}


def check_the_workload(samples):
    """`samples` are (name, labels, value), as Prometheus would store them."""
    values, buckets = {}, {name: {} for name, _, _ in HISTOGRAMS}
    for name, labels, value in samples:
        if name.endswith("_bucket"):
            labels = dict(labels)
            buckets[name.removesuffix("_bucket")][float(labels.pop("le"))] = labels, value
        elif name.startswith(("opscope_", "gen_ai_")):
            assert (name, frozenset(labels.items())) not in values
            values[name, frozenset(labels.items())] = value
    assert values.pop((OVERHEAD, frozenset())) > 0

    expected = COUNTERS + GAUGES
    for name, labels, durations in HISTOGRAMS:
        expected += [(f"{name}_count", labels, len(durations))]
        expected += [(f"{name}_sum", labels, sum(durations))]
        assert math.inf in buckets[name]
        for bound, found in buckets[name].items():
            assert found == (labels, sum(each <= bound for each in durations)), (name, bound)
    assert values == pytest.approx({(n, frozenset(ls.items())): v for n, ls, v in expected})


@pytest.mark.parametrize("exposition", EXPOSITIONS)
def test_a_scrape_shows_every_metric(worked, exposition):
    port = free_port()
    opscope.start(registry=CollectorRegistry(), port=port, **PEAKS)
    worked()
    families = scrape_families(port, exposition)
    check_the_workload(sample[:3] for family in families for sample in family.samples)
    suffix = {"counter": "_total"}
    assert {each.name + suffix.get(each.type, ""): each.type for each in families} == TYPES


def collector_name(metric):
    """The name by the specification's rules for OTLP to Prometheus."""
    words = re.split("[._]", metric.name)
    unit, _, per = metric.unit.partition("/")
    if unit and not unit.startswith("{"):
        word = {"s": "seconds", "By": "bytes"}[unit]
        words += [] if word in words else [word]
    if per:
        words += ["per", {"s": "second"}[per]]
    return "_".join(words + ["total"] * metric.sum.is_monotonic)


def as_samples(metric):
    name = collector_name(metric)
    for point in points(metric):
        labels = {key.replace(".", "_"): value for key, value in attributes(point).items()}
        if not metric.HasField("histogram"):
            yield name, labels, point.as_double
            continue
        yield f"{name}_count", labels, point.count
        yield f"{name}_sum", labels, point.sum
        bounds = [*point.explicit_bounds, math.inf]
        for bound, count in zip(bounds, accumulate(point.bucket_counts), strict=True):
            yield f"{name}_bucket", {**labels, "le": bound}, count


def test_a_push_becomes_the_same_metrics_in_a_collector(receiver, worked):
    opscope.start(**PEAKS)
    worked()
    assert opscope.flush(PATIENCE)
    metrics = {metric.name: metric for metric in receiver.metrics}
    check_the_workload(sample for metric in metrics.values() for sample in as_samples(metric))
    kinds = {"sum": "counter", "gauge": "gauge", "histogram": "histogram"}
    assert {collector_name(m): kinds[m.WhichOneof("data")] for m in metrics.values()} == TYPES
    for metric in metrics.values():
        if (kind := metric.WhichOneof("data")) != "gauge":
            assert getattr(metric, kind).aggregation_temporality == CUMULATIVE
    units = {"opscope.step.duration": "s", "opscope.device.peak.bytes": "By/s", "opscope.info": ""}
    assert {name: metrics[name].unit for name in units} == units
    (request,) = points(metrics["gen_ai.server.request.duration"])
    assert "gen_ai.request.model" in attributes(request)


@pytest.mark.parametrize("has_peaks", [True, False])
def test_steps_costs_and_special_tokens_are_exported_where_known(http_receiver, clock, has_peaks):
    registry = CollectorRegistry()
    opscope.start(registry=registry, **PEAKS if has_peaks else {})
    costs = StepCosts()
    costs.set_linear((0, 1e6, *[0] * 5), (1e6, *[0] * 6), 0)
    costs.run_on("cpu", ["float32"])
    for kind, positions in (("decode", 2), ("decode", 30), ("decode", None), ("mixed", None)):
        step = Model("tiny").steps(kind).begin()
        costs.charge(step, positions and Work(positions))
        cached = 5 if kind == "decode" else None
        drafts = {"accepted_drafts": 3, "rejected_drafts": 0}
        step.end(wall_ns=10**6, cached_tokens=cached, padding_tokens=2, **drafts)
    expected = [
        ("opscope_step_flops_total", STEP, 32e6),
        ("opscope_step_bytes_total", STEP, 2e6),
        ("opscope_step_costed_seconds_total", STEP, 0.002),
        ("opscope_cached_tokens_total", STEP, 15),
        ("opscope_padding_tokens_total", MODEL, 8),
        ("opscope_draft_tokens_total", {**MODEL, "outcome": "accepted"}, 12),
        ("opscope_draft_tokens_total", {**MODEL, "outcome": "rejected"}, 0),
    ]
    floors = [  # the first step is bound by memory, and the second by compute
        ("opscope_step_floor_seconds_total", STEP, 1e6 / 1e10 + 30e6 / 1e11),
        ("opscope_step_floored_seconds_total", STEP, 0.002),
        ("opscope_step_compute_floor_seconds_total", STEP, 32e6 / 1e11),
        ("opscope_step_memory_floor_seconds_total", STEP, 2e6 / 1e10),
    ]
    names = {name for name, _, _ in expected + floors}

    def by_labels(samples):
        return {(n, frozenset(labels.items())): v for n, labels, v in samples if n in names}

    assert opscope.flush(PATIENCE)
    scraped = (sample[:3] for family in registry.collect() for sample in family.samples)
    sent = (sample for metric in http_receiver.metrics for sample in as_samples(metric))
    for samples in (scraped, sent):
        assert by_labels(samples) == pytest.approx(by_labels(expected + floors * has_peaks))


@pytest.mark.skipif(not shutil.which("prometheus"), reason="no prometheus binary on the PATH")
def test_a_real_prometheus_stores_every_metric_and_the_exemplars(worked, tmp_path):
    provider, kept = memory_provider()
    ours = free_port()
    opscope.start(provider, CollectorRegistry(), port=ours, trace_every=1, **PEAKS)
    worked()
    assert opscope.flush(PATIENCE)
    job = {"job_name": "host", "scrape_interval": "1s"}
    job["static_configs"] = [{"targets": [f"127.0.0.1:{ours}"]}]
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    theirs = free_port()

    def ask(endpoint, query):
        assert server.poll() is None, (tmp_path / "log").read_text()
        try:
            response = get(theirs, f"/api/v1/{endpoint}?{urlencode({'query': query})}")
        except ConnectionError:
            return None
        return json.loads(response.text)["data"] if response.status == 200 else None

    def stored():
        found = (ask("query", '{__name__=~"(opscope|gen_ai)_.*"}') or {}).get("result", [])
        return ask("query_exemplars", "opscope_step_duration_seconds_bucket"), found

    command = [
        "prometheus",
        "--config.file=config.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{theirs}",
        "--enable-feature=exemplar-storage",
    ]
    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_until(lambda: all(stored()), PATIENCE)
        exemplars, found = stored()
    finally:
        server.kill()
        server.wait()

    def sample(series):
        labels = {k: v for k, v in series["metric"].items() if k not in ("job", "instance")}
        return labels.pop("__name__"), labels, float(series["value"][1])

    check_the_workload(map(sample, found))
    last_step = [span for span in kept.get_finished_spans() if span.name == "decode"][-1]
    assert exemplars[0]["exemplars"][0]["labels"] == hex_ids(last_step)


def hex_ids(span):
    return {"trace_id": f"{span.context.trace_id:032x}", "span_id": f"{span.context.span_id:016x}"}


def exemplars(port):
    families = scrape_families(port, OPENMETRICS)
    return [sample for family in families for sample in family.samples if sample.exemplar]


def test_steps_and_bricks_carry_exemplars_in_the_bucket_that_counted_them(clock):
    provider, kept = memory_provider()
    port = free_port()
    opscope.start(provider, port=port, trace_every=1)
    with opscope.step("decode"), opscope.phase("cb1"), opscope.brick("Outer"):
        clock.advance(0.25)
        with opscope.brick("Inner"):
            clock.advance(0.6)
    assert opscope.flush(PATIENCE)
    spans = {span.name: hex_ids(span) for span in kept.get_finished_spans()}
    assert {
        each.labels.get("brick", "decode"): (float(each.labels["le"]), *each.exemplar[:2])
        for each in exemplars(port)
    } == {
        "decode": (1, spans["decode"], 0.85),
        "Outer": (0.25, spans["Outer"], 0.25),
        "Inner": (1, spans["Inner"], 0.6),
    }


@pytest.mark.parametrize("sampler", [ALWAYS_OFF, StaticSampler(Decision.RECORD_ONLY)])
def test_spans_that_were_not_sampled_leave_no_exemplars(clock, sampler):
    port = free_port()
    opscope.start(memory_provider(sampler=sampler)[0], port=port, trace_every=1)
    work(clock)
    assert opscope.flush(PATIENCE)
    assert scrape(port, "opscope_step_duration_seconds_count")[0].value == 3
    assert exemplars(port) == []


def test_pushed_exemplars_name_spans_that_arrived(receiver):
    opscope.start(trace_every=1)
    opscope.step("decode").record(0.5)
    assert opscope.flush(PATIENCE)
    ((exemplar,),) = (point.exemplars for point in pushed(receiver, "opscope.step.duration"))
    (span,) = receiver.spans
    assert (exemplar.trace_id, exemplar.span_id) == (span.trace_id, span.span_id)
    assert (exemplar.as_double, exemplar.time_unix_nano) == (0.5, span.end_time_unix_nano)


def test_bounds_lie_on_the_scale_from_a_microsecond_to_two_minutes(seen):
    with opscope.step():
        opscope.brick("Op").record(0)
    bounds = {}
    for family in seen.registry.collect():
        edges = [float(each.labels["le"]) for each in family.samples if "le" in each.labels]
        bounds[family.name] = edges[:-1]
    step, brick = bounds["opscope_step_duration_seconds"], bounds["opscope_brick_duration_seconds"]
    assert set(brick) < set(step)
    assert (brick[0], brick[-1]) == (step[0], step[-1]) == (2**-20, 2**7)
    assert step == pytest.approx([2 ** (round(4 * math.log2(bound)) / 4) for bound in step])


@pytest.mark.parametrize("seconds", [2e-6, 60])
def test_buckets_place_a_duration_within_a_factor_of_two_at_both_ends(seen, seconds):
    opscope.brick("Op").record(seconds)
    (family,) = (f for f in seen.registry.collect() if f.name == "opscope_brick_duration_seconds")
    first = min(float(s.labels["le"]) for s in family.samples if "le" in s.labels and s.value)
    assert first / 2 < seconds <= first


def test_what_is_unknown_is_absent_and_not_zero(seen):
    with opscope.step("decode"), opscope.phase("cb1", device="cuda:0"):
        opscope.brick("NoFormula").record(0.001)
    assert {family.name for family in seen.registry.collect()} == {
        "opscope_step_duration_seconds",
        "opscope_steps_detailed",
        "opscope_step_running_seconds",
        "opscope_brick_duration_seconds",
        "opscope_phase_duration_seconds",
        "opscope_device_peak_flops_per_second",
        "opscope_device_peak_bytes_per_second",
        "opscope_overhead_seconds",
        "opscope_uptime_seconds",
        "opscope_info",
    }
    assert seen.metric("opscope_step_running_seconds") == 0


def test_a_brick_outside_a_step_and_a_failed_request_are_labelled_so(seen):
    opscope.brick("Op").record(0.001)
    with pytest.raises(TimeoutError), opscope.request():
        raise TimeoutError
    assert seen.metric("opscope_brick_duration_seconds_count", step="none") == 1
    name = "gen_ai_server_request_duration_seconds_count"
    assert seen.metric(name, error_type="TimeoutError") == 1


@pytest.mark.parametrize("exposition", EXPOSITIONS)
def test_any_name_survives_a_scrape(exposition):
    names = ['a"b', "back\\slash\\n", "line\nbreak", "</script>", "ノルム", "a} 1 # {b", "cr\r"]
    port = free_port()
    opscope.start(port=port)
    for name in (*names, "lone\ud800"):
        opscope.brick(name).record(0.001)
    samples = scrape(port, "opscope_brick_duration_seconds_count", exposition)
    assert {sample.labels["brick"] for sample in samples} == {*names, "lone\\ud800"}


def test_names_past_the_cap_fold_and_the_totals_stay_right():
    port = free_port()
    opscope.start(port=port, max_label_sets=20)
    for number in range(500):
        opscope.brick(f"Op{number}", flops=2).record(0.001)
    flops = {s.labels["brick"]: s.value for s in scrape(port, "opscope_brick_flops_total")}
    assert len(flops) <= 20
    assert sum(flops.values()) == 1000
    assert [s.value for s in scrape(port, "opscope_dropped_total")] == [flops["_other"] / 2]


def test_the_longest_labels_at_the_cap_keep_each_message_under_4_mb(receiver):
    long = "𝕏" * 250  # noqa: RUF001
    opscope.start(trace_every=10)
    with opscope.step(long, model=long):
        for number in range(900):
            timer = opscope.brick(f"{long}{number}", category=long, device=long, dtype=long)
            timer.record(0.001)
    assert opscope.flush(PATIENCE)
    assert len(pushed(receiver, "opscope.brick.duration")) == 900
    assert max(receiver.sizes) < 4_000_000 < sum(receiver.sizes)


def test_flops_beyond_64_bits_are_pushed(receiver):
    opscope.start()
    for _ in range(8):
        opscope.brick("Op", flops=2**62).record(1)
    assert opscope.flush(PATIENCE)
    assert [point.as_double for point in pushed(receiver, "opscope.brick.flops")] == [2.0**65]


def test_a_saved_profile_gives_the_same_counters_and_no_live_gauges(seen, tmp_path):
    work(seen.clock)
    opscope.snapshot().save(tmp_path / "profile.json")
    collector = CatalogueCollector(lambda: Reading(opscope.load(tmp_path / "profile.json")))
    values = Counter()
    for family in collector.collect():
        values.update({(s.name, *sorted(s.labels.items())): s.value for s in family.samples})
    for name, labels, value in COUNTERS:
        assert values[(name, *sorted(labels.items()))] == pytest.approx(value)
    assert {key[0] for key in values} & {name for name, _, _ in GAUGES} == {
        "opscope_device_peak_flops_per_second",
        "opscope_device_peak_bytes_per_second",
    }
