"""The rules as shipped, with their real windows, under `promtool test rules`."""

import shutil

import pytest
from alert_scenes import (
    IDLE,
    RULES,
    USUAL,
    firing,
    replica,
    run_promtool,
    silent_until,
    unbroken,
    value,
)

HISTORY = (25, USUAL)
STUCK = USUAL.but(busy=0)
DROPPED = ("TokenRateDropped", {})
GRAFANA = "http://localhost:3000"
OVERVIEW = GRAFANA + "/d/opscope-overview?var-job={}&var-model={}&var-baseline=1h"
RATE = "instance:opscope_sequence_tokens:rate5m"


def brick(name):
    return "BrickRegressed", {"brick": name}


def on(instance, name):
    return name, {"instance": instance}


@pytest.fixture
def check(program, tmp_path):
    promtool = program("promtool")
    return lambda series, *checks, **more: run_promtool(promtool, tmp_path, series, checks, **more)


def test_idle_is_silent_and_shows_no_stale_rate(check):
    series = replica("a", HISTORY, (21, IDLE))
    check(series, value(RATE, 20, 1 / 0.020), value(RATE, 31, None), silent_until(45))


def test_traffic_falling_by_nine_tenths_is_silent(check):
    series = replica("a", HISTORY, (21, USUAL.but(busy=0.1, active=1)))
    check(series, value("job:opscope_slowdown:rate5m", 45, 1), silent_until(45))


@pytest.mark.parametrize(
    "change", [{"batch": 16}, {"batch": 1}, {"context": 8000}, {"context": 50}], ids=str
)
def test_batches_and_contexts_growing_and_shrinking_are_silent(check, change):
    changed = (20, USUAL.but(**change))
    check(replica("a", HISTORY, changed, (15, USUAL), changed), silent_until(79))


def test_load_that_creeps_up_is_silent(check):
    creep = [(2, USUAL.but(batch=4 + n // 4, context=500 + 40 * n)) for n in range(30)]
    check(replica("a", HISTORY, *creep), silent_until(84))


@pytest.mark.parametrize("minutes_down", [0.5, 4])
def test_a_restart_and_its_counter_reset_are_silent(check, minutes_down):
    warming_up = (0.5, USUAL.but(slowdown=50))
    check(replica("a", HISTORY, (minutes_down, None), warming_up, (21, USUAL)), silent_until(45))


def test_a_rolling_update_is_silent(check):
    series = []
    for n in range(3):
        series += replica(f"old-{n}", (25 + 2 * n, USUAL), (1, None))
        series += replica(f"new-{n}", (24 + 2 * n, None), (30, USUAL))
    check(series, silent_until(50))


def test_a_scale_down_is_silent_though_the_rest_get_larger_batches(check):
    series = replica("a", HISTORY, (21, USUAL.but(batch=12)))
    for gone in "bc":
        series += replica(gone, HISTORY, (5, USUAL.but(frozen=True)), (1, None))
    check(series, silent_until(45))


def test_a_first_deployment_is_silent(check):
    series = replica("a", (10, None), (1, IDLE), (1, USUAL.but(slowdown=50)), (30, USUAL))
    check(series, silent_until(40))


def test_a_rollout_of_replicas_of_half_the_speed_fires_and_blames_no_brick(check):
    series = []
    for n in range(2):
        series += replica(f"old-{n}", HISTORY, (1, None))
        series += replica(f"new-{n}", (25, None), (21, USUAL.but(slowdown=2)))
    check(series, silent_until(25), firing(40, DROPPED))


def test_time_between_steps_fires_the_alerts_on_speed_and_blames_no_brick(check):
    series = replica("a", (25, USUAL.but(between=0.005)), (16, USUAL.but(between=0.230)))
    check(
        series,
        value(RATE, 20, 1 / 0.025),
        silent_until(28),
        value("job:opscope_slowdown:rate5m", 40, 0.250 / 0.025),
        firing(40, DROPPED, on("a", "TokenRateLow")),
    )


def test_one_replica_that_is_slow_between_steps_is_named(check):
    series = replica("slow", (16, USUAL.but(between=0.020)))
    for name in "bc":
        series += replica(name, (16, USUAL))
    check(series, firing(15, on("slow", "SlowReplica")))


def test_an_upgrade_does_not_take_the_usual_time_between_steps_for_a_slowdown(check):
    earlier = 'load:opscope_seconds_per_advance:healthy{job="chat",model="tiny",step="decode",batch="4",context="2048"}'  # noqa: E501
    series = replica("a", (10, None), (16, USUAL.but(between=0.020)))
    series.append({"series": earlier, "values": "0.02+0x18"})
    check(series, value("job:opscope_slowdown:rate5m", 12, 1), silent_until(25))


@pytest.mark.parametrize("cause", ["waiting", "throttled", "stolen", "workers", "gc", "gil"])
def test_a_brick_is_not_blamed_for_time_that_the_host_took(check, cause):
    # The delays land in the longest brick: 20 ms of a step's 40.
    held_up = USUAL.but(slow_brick=("UpProjection", 32 / 12), host=(cause, 0.5))
    series = replica("a", HISTORY, (16, held_up))
    check(series, value("job:opscope_host_share:rate5m", 40, 0.5), firing(40, DROPPED))


@pytest.mark.parametrize(
    ("before", "after"),
    [(("waiting", 0.4), ("waiting", 0.4)), (("asleep", 0), ("asleep", 0.5))],
    ids=["always contended", "the brick itself sleeps"],
)
def test_a_brick_is_blamed_where_the_host_has_not_changed(check, before, after):
    slow = USUAL.but(slow_brick=("UpProjection", 32 / 12), host=after)
    series = replica("a", (25, USUAL.but(host=before)), (16, slow))
    check(series, firing(40, DROPPED, brick("UpProjection")))


def test_a_brick_that_is_far_slower_than_its_slow_neighbours_is_blamed(check):
    series = replica("a", HISTORY, (16, USUAL.but(slowdown=2, slow_brick=("FusedAttention", 3))))
    check(series, firing(40, DROPPED, brick("FusedAttention")))


def test_decode_at_half_speed_names_the_brick_and_fires_while_it_lasts(check):
    # 12 of the step's 20 ms become 32. The fault lasts six times as long as the history.
    slow = USUAL.but(slow_brick=("UpProjection", 32 / 12))
    check(
        replica("a", HISTORY, (150, slow), (16, USUAL)),
        silent_until(30),
        firing(37, DROPPED, brick("UpProjection")),
        unbroken("TokenRateDropped", 37, 175),
        unbroken("BrickRegressed", 37, 175),
        value("job:opscope_slowdown:rate5m", 170, 2),
        value('job_brick:opscope_floor_slowdown:rate5m{brick="UpProjection"}', 170, 2.67),
        firing(190),
    )


def test_mixed_steps_at_half_speed_fire_too(check):
    mixed = USUAL.but(kind="mixed")
    series = replica("a", (25, mixed), (16, mixed.but(slowdown=2)))
    check(series, value(RATE, 40, 1 / 0.040), firing(40, DROPPED))


@pytest.mark.parametrize(("name", "is_judged"), [("FusedAttention", True), ("Sampling", False)])
def test_in_mixed_steps_only_a_brick_with_a_floor_is_judged(check, name, is_judged):
    mixed = USUAL.but(kind="mixed")
    series = replica("a", (25, mixed), (16, mixed.but(slow_brick=(name, 2))))
    check(series, firing(40, *[brick(name)] * is_judged))


def test_fewer_accepted_drafts_are_a_drop_that_no_brick_explains(check):
    series = replica("a", (25, USUAL.but(accepted=3)), (16, USUAL))
    check(series, value(RATE, 20, 3 / 0.020), firing(40, DROPPED))


def test_a_brick_is_named_where_no_peaks_are_known(check):
    usual = USUAL.but(floors=False)
    series = replica("a", (25, usual), (16, usual.but(slow_brick=("FusedAttention", 2))))
    check(series, firing(40, brick("FusedAttention")))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"slow_brick": ("UpProjection", 1.7), "floor_scale": 1.7}, id="more work"),
        pytest.param({"floor_scale": 0.5}, id="higher peaks"),
        pytest.param({"slow_brick": ("RmsNorm", 3)}, id="1% of the step"),
        pytest.param({"slow_brick": ("Sampling", 2), "detail_every": 10_000}, id="few samples"),
    ],
)
def test_a_brick_is_not_blamed_for(check, change):
    check(replica("a", HISTORY, (16, USUAL.but(**change))), silent_until(40))


def test_a_sampled_brick_is_judged_by_what_was_measured_and_not_by_a_prediction(check):
    measured = USUAL.but(slow_brick=("FusedAttention", 2))
    later = USUAL.but(slow_brick=("Sampling", 2), measured=measured)
    series = replica("a", (25, USUAL.but(measured=USUAL)), (16, later))
    check(series, firing(40, brick("FusedAttention")))


@pytest.mark.parametrize("healthy_minutes", [0, 25])
def test_one_slow_replica_of_eight_fires_for_that_replica(check, healthy_minutes):
    slow = (51 - healthy_minutes, USUAL.but(slowdown=2))
    series = replica("slow", (healthy_minutes, USUAL), slow)
    for n in range(7):
        series += replica(f"fine-{n}", (51, USUAL))
    check(series, firing(38, on("slow", "SlowReplica")), firing(50, on("slow", "SlowReplica")))


def test_a_replica_with_larger_batches_is_not_slow(check):
    series = replica("busy", (31, USUAL.but(batch=16)))
    for n in range(3):
        series += replica(f"fine-{n}", (31, USUAL))
    check(series, silent_until(30))


@pytest.mark.parametrize("before", [USUAL, IDLE], ids=["mid-way", "before any token"])
def test_active_requests_with_no_tokens_fire(check, before):
    series = replica("a", (10, before), (10, STUCK), (3, USUAL))
    check(series, silent_until(11), firing(13, on("a", "GenerationStalled")), firing(22))


def test_a_prefill_of_minutes_is_no_stall_until_its_limit(check):
    series = replica("a", (10, USUAL), (15, STUCK.but(prefill_began=10)))
    check(series, silent_until(20), firing(22, on("a", "GenerationStalled")))


@pytest.mark.parametrize(
    "change", [{"kind": "forward"}, {"requests_named": "alias"}], ids=["no tokens", "another name"]
)
def test_requests_whose_tokens_cannot_be_counted_stall_only_when_steps_stop(check, change):
    series = replica("a", (10, USUAL.but(**change)), (5, STUCK.but(**change)))
    check(series, silent_until(11), firing(13, on("a", "GenerationStalled")))


def test_one_model_may_stall_beside_another_that_runs(check):
    series = replica("a", (5, USUAL), (5, STUCK))
    series += [
        each for each in replica("a", (10, USUAL), model="other") if "model" in each["series"]
    ]
    check(series, firing(9, on("a", "GenerationStalled")))


def test_a_dead_process_that_a_collector_still_serves_is_no_stall(check):
    series = replica("dead", (10, USUAL), (1, STUCK), (5, USUAL.but(frozen=True)), (1, None))
    check(series + replica("alive", (26, USUAL)), silent_until(25))


@pytest.mark.parametrize("served_on", [0, 5], ids=["scraped", "pushed"])
def test_a_job_whose_instances_all_stop_fires(check, served_on):
    series = replica("elsewhere", (61, USUAL), job="other")
    for name in "ab":
        series += replica(name, (10, USUAL), (served_on, USUAL.but(frozen=True)), (1, None))
    check(series, firing(18, ("TelemetryMissing", {})), unbroken("TelemetryMissing", 18, 60))


def test_the_floor_is_for_each_sequence_and_a_model_may_have_its_own(check, tmp_path):
    rules = shutil.copytree(RULES, tmp_path / "rules")
    own = """
      - {record: "opscope:threshold:token_rate_floor", expr: vector(60), labels: {model: quick}}
      - {record: "opscope:threshold:token_rate_floor", expr: vector(1), labels: {model: large}}
    """
    with (rules / "thresholds.yml").open("a") as file:
        file.write(own)
    crawling = (11, USUAL.but(slowdown=12.5))  # 4 tok/s for each of 4 sequences
    series = replica("slow", crawling) + replica("fine", (11, USUAL), job="other")
    series += replica("quick", (11, USUAL), model="quick")
    series += replica("large", crawling, model="large")
    check(series, firing(10, on("slow", "TokenRateLow"), on("quick", "TokenRateLow")), rules=rules)


@pytest.mark.parametrize(
    ("gpu_share", "encode_share", "alerts"),
    [(0.2, 0.8, [("EncodeBound", {})]), (0.2, 0.3, []), (0.7, 0.9, [])],
    ids=["encode-bound", "host-bound", "GPU-bound"],
)
@pytest.mark.parametrize("has_phases", [True, False], ids=["phases", "whole steps"])
def test_encode_bound_needs_a_wide_gap_full_of_thunks(
    check, gpu_share, encode_share, alerts, has_phases
):
    load = USUAL.but(gpu_share=gpu_share, encode_share=encode_share, has_phases=has_phases)
    check(replica("a", (21, load)), firing(20, *alerts))


@pytest.mark.parametrize("minutes_before", [1, 15])
def test_even_a_first_and_only_drop_fires_and_then_clears(check, minutes_before):
    series = replica("a", (minutes_before, USUAL), (0.5, USUAL.but(drops=7)), (15, USUAL))
    check(
        series,
        value("instance:opscope_dropped:increase10m", minutes_before + 3, 7),
        firing(minutes_before + 6, on("a", "DataDropped")),
        firing(minutes_before + 12),
    )


@pytest.mark.parametrize(
    ("dropped", "alerts"),
    [
        (("request_span", "sampled"), []),
        (("link", "limit"), []),
        (("twin", "calibrating"), []),
        (("detail", "busy"), []),
        (("recorded_call", "limit"), []),
        (("request_span", "queue_full"), [on("a", "DataDropped")]),
    ],
)
def test_what_is_left_out_by_design_is_no_drop(check, dropped, alerts):
    dropping = USUAL.but(drops=900, dropped=dropped)
    # At 8 minutes the series is new, and at 14 it has an increase.
    check(replica("a", (1, USUAL), (14, dropping)), firing(8, *alerts), firing(14, *alerts))


@pytest.mark.parametrize(
    ("resource", "place"),
    [
        ('host_name="gpu-7"', " (host gpu-7)"),
        ('host_name="node-1",k8s_pod_name="chat-x2x"', " (pod chat-x2x)"),
        ('os_type="linux"', ""),
    ],
    ids=["host", "pod", "neither"],
)
def test_a_slow_replica_that_pushes_under_a_random_id_is_placed(check, resource, place):
    slow = "0b9d2f4e-6c1a-4e57-9a3b-5d8c7e2f1a60"
    series = replica(slow, (16, USUAL.but(slowdown=2)))
    for name in "bc":
        series += replica(name, (16, USUAL))
    for name, labels in ((slow, resource), ("b", 'host_name="gpu-8"')):
        info = f'target_info{{job="chat",instance="{name}",{labels}}}'
        series.append({"series": info, "values": "1+0x32"})
    annotations = {
        "summary": f"{slow}{place} is 2.0 times slower than the median replica of tiny",
        "runbook": "docs/guides/alerts.md#opscopeslowreplica",
        "runbook_url": f"{GRAFANA}/d/opscope-runbook?viewPanel=5",
        "dashboard_url": OVERVIEW.format("chat", "tiny"),
    }
    labels = {"job": "chat", "instance": slow, "model": "tiny", "severity": "warning"}
    alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
    expected = {"eval_time": "15m", "alertname": "OpscopeSlowReplica", "exp_alerts": alerts}
    check(series, alert_checks=[expected])


def test_links_carry_the_job_and_model_whatever_their_text(check):
    job, model = "shop/chat & co", 'org/"é"#1'
    series = replica("a", (1, USUAL), (5, STUCK), (10, None), job=job, model=model)
    panels = {"OpscopeGenerationStalled": 3, "OpscopeTelemetryMissing": 7}

    def expected(minute, name, labels, summary, model_in_link):
        annotations = {
            "summary": summary,
            "runbook": f"docs/guides/alerts.md#{name.lower()}",
            "runbook_url": f"{GRAFANA}/d/opscope-runbook?viewPanel={panels[name]}",
            "dashboard_url": OVERVIEW.format("shop%2Fchat+%26+co", model_in_link),
        }
        labels = {"job": job, "severity": "critical", **labels}
        alerts = [{"exp_labels": labels, "exp_annotations": annotations}]
        return {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": alerts}

    stalled = f"{model} on a has requests in flight (4) and makes no tokens"
    labels = {"instance": "a", "model": model}
    alert_checks = [
        expected(5, "OpscopeGenerationStalled", labels, stalled, "org%2F%22%C3%A9%22%231"),
        expected(
            15, "OpscopeTelemetryMissing", {}, f"No instance of {job} is reporting", "%24__all"
        ),
    ]
    check(series, alert_checks=alert_checks)
