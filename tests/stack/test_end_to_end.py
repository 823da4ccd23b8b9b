"""A real model through the real Collector, Prometheus, Alertmanager and Jaeger.

The config files are the shipped ones, but a minute in Prometheus's and Alertmanager's is a second.
"""

import contextlib
import json
import math
import re
import shutil
import time

import pytest
import torch
import yaml
from live import PATIENCE, ask, eventually, get, query, spans_in_jaeger
from prometheus_client import CollectorRegistry
from tiny_models import HIDDEN, LAYERS, VOCABULARY, WIDTH, exactly, ids, tiny

import otel_opscope as opscope
from collector.local.services import KINDS, Stack
from otel_opscope.core.models import Model
from otel_opscope.export.catalogue import METRICS
from otel_opscope.runtime.recording.calls import Recording

PEAKS = {"peak_flops_per_second": 1e11, "peak_bytes_per_second": 1e10}
_DURATION = re.compile(
    r"(?:(?<=\[)|(?<=offset )|(?<=for: )|(?<=interval: )|(?<=wait: ))(\d+)([smd])\b"
)
_SECONDS = {"s": 1, "m": 60, "d": 86400}


def sixty_times_faster(text):
    return _DURATION.sub(lambda at: f"{int(at[1]) * _SECONDS[at[2]] * 1000 // 60}ms", text)


@pytest.fixture(scope="module")
def stack(program, tmp_path_factory):
    for name, *_ in KINDS.values():
        program(name)
    folder = tmp_path_factory.mktemp("stack")
    with Stack(folder) as stack:
        stack.configs = configs = shutil.copytree(stack.configs, folder / "configs")
        for file in [*configs.glob("rules/*"), configs / "alertmanager.yml"]:
            file.write_text(sixty_times_faster(file.read_text()))
        # A scrape's timeout cannot be longer than its interval, and a busy machine needs a second.
        file = configs / "prometheus.yml"
        file.write_text(file.read_text().replace("scrape_interval: 15s", "scrape_interval: 1s"))
        target = {"targets": [stack.address("model", 9464)], "labels": {"job": "scraped"}}
        (configs / "targets.yml").write_text(json.dumps([target]))
        for name in KINDS:
            stack.start(name)
        yield stack


SCHEDULED = Model("tiny")


@pytest.fixture
def serve(stack, monkeypatch):
    def start(job, endpoint=4318, **settings):
        monkeypatch.setenv("OTEL_SERVICE_NAME", job)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stack.url("collector", endpoint))
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc" if endpoint == 4317 else "")
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "500")
        opscope.start(registry=CollectorRegistry(), **PEAKS, **settings)
        return opscope.instrument(model, name="tiny")

    # On a busy machine, threads that wait for each other are slower than the slowed module.
    model, threads = tiny(), torch.get_num_threads()
    torch.set_num_threads(1)
    yield start
    torch.set_num_threads(threads)
    opscope.uninstrument(model)
    SCHEDULED.unload()  # a reset keeps what a running engine reports


def use_the_other_timers():
    with opscope.step("forward", model='odd "name" \\ é\n', sequences=1):
        opscope.brick("Own", elements=3, bytes_in=4, bytes_out=5).record(seconds=1e-3)
        with opscope.phase("issue") as phase, opscope.thunk("matmul"):
            phase.gpu_seconds = 1e-7
        opscope.tile("macro", elements=8, flops=2**62).record(seconds=1e-3)
    SCHEDULED.steps("draft").begin().end(cached_tokens=1, padding_tokens=2, accepted_drafts=3)
    with contextlib.suppress(KeyError), opscope.request(model="tiny", waiting=True):
        raise KeyError
    opscope.step("decode").__exit__(None, None, None)  # never entered, so it is a drop


def test_scraping_and_pushing_give_the_same_names_labels_and_values(stack, serve):
    model = serve("pushed", port=int(stack.address("model", 9464).split(":")[1]), trace_every=2)
    model.generate(ids(2, 5), **exactly(4))
    (recording := Recording(time.time_ns())).run_for(PATIENCE)
    use_the_other_timers()
    recording.run_for(0)
    SCHEDULED.load(cache_used=0.25, preempted=2)
    assert opscope.flush(PATIENCE)

    def stored(job):
        series = {}
        for labels, value in query(stack, f'{{job="{job}", __name__=~"(opscope|gen_ai)_.*"}}'):
            del labels["job"], labels["instance"]
            # A push before the first step knows no device, and a Collector goes on serving it.
            if "_peak_" in labels["__name__"] and "device" not in labels:
                continue
            # These never stand still.
            ticking = re.search("uptime|overhead|_host_", labels["__name__"])
            series[frozenset(labels.items())] = value > 0 if ticking else value
        return series

    finished = 'count(opscope_preemptions_total{job=~"scraped|pushed"}) == 2'
    eventually(lambda: query(stack, finished), "both to be stored")
    with contextlib.suppress(AssertionError):  # the comparison below says more
        eventually(lambda: stored("pushed") == stored("scraped"), "the last push")
    pushed = stored("pushed")
    assert pushed == stored("scraped")
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_sum", "_count"]}
    names = {each.prometheus_name + suffix for each in METRICS for suffix in suffixes[each.kind]}
    assert {dict(labels)["__name__"] for labels in pushed} == names
    tokens = query(stack, 'sum by (type) (opscope_tokens_total{job="pushed", model="tiny"})')
    assert {labels["type"]: value for labels, value in tokens} == {"input": 2 * 5, "output": 2 * 4}


@pytest.mark.parametrize("endpoint", [4317, 4318], ids=["gRPC", "HTTP"])
def test_an_exemplar_leads_to_its_trace_in_jaeger(stack, serve, endpoint):
    job = f"traced-{endpoint}"
    serve(job, endpoint, trace_every=1).generate(ids(1, 5), **exactly(2))
    assert opscope.flush(PATIENCE)
    series = f'opscope_brick_duration_seconds_bucket{{job="{job}", step="decode", brick="LmHead"}}'
    found = eventually(lambda: ask(stack, "query_exemplars", query=series), "an exemplar")
    exemplar = found[0]["exemplars"][0]

    def whole_trace():
        spans = spans_in_jaeger(stack, exemplar["labels"]["trace_id"])
        kinds = [tags(span)["opscope.kind"] for span in spans]
        return spans if (kinds.count("request"), kinds.count("step")) == (1, 2) else None

    spans = eventually(whole_trace, "the trace")
    (head,) = [span for span in spans if span["spanID"] == exemplar["labels"]["span_id"]]
    assert head["operationName"] == "LmHead"
    assert head["duration"] / 1e6 == pytest.approx(float(exemplar["value"]), abs=2e-6)
    expected = {
        "opscope.kind": "brick",
        "opscope.module": "lm_head",
        "opscope.flops": 2 * HIDDEN * VOCABULARY,
        "opscope.bytes": 4 * (HIDDEN + HIDDEN * VOCABULARY + VOCABULARY),
        "opscope.bottleneck": "memory",
    }
    assert expected.items() <= tags(head).items()
    ups = [tags(span)["opscope.flops"] for span in spans if span["operationName"] == "UpProjection"]
    assert sorted(ups) == [2 * HIDDEN * WIDTH] * LAYERS + [5 * 2 * HIDDEN * WIDTH] * LAYERS


def tags(span):
    return {tag["key"]: tag["value"] for tag in span["tags"]}


def test_a_slowed_module_is_named_to_alertmanager_and_every_rule_has_data(
    stack, serve, monkeypatch
):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.pod.name=chat-x2x")
    model = serve("slowed", trace_every=3)

    def work():
        model.generate(ids(2, 5), **exactly(8))
        use_the_other_timers()

    def values(record):
        """Over the last moments, since a busy machine can miss a scrape."""
        found = query(stack, f'last_over_time({record}{{job=~"slowed|"}}[20s])')
        return [value for _, value in found]

    rules = yaml.safe_load((stack.configs / "rules/recording.yml").read_text())
    for record in (rule["record"] for group in rules["groups"] for rule in group["rules"]):
        found = eventually(lambda record=record: values(record), record, work)
        assert all(math.isfinite(value) and value >= 0 for value in found), record
    assert query(stack, 'instance:opscope_place:info{job="slowed", place="pod chat-x2x"}')
    # A decode step has 2 sequences, whose 6 to 12 tokens are 18 on average: nearest to 2^4.
    assert query(
        stack, 'load:opscope_seconds_per_advance:median7d{job="slowed", batch="2", context="16"}'
    )
    history = 'load:opscope_brick_seconds_per_floor:median7d{job="slowed", step="decode"}'
    eventually(lambda: query(stack, history), "the bricks' history", work)

    layer = model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda *_: time.sleep(0.1))

    def alerts():
        found = get(f"{stack.url('alertmanager')}/api/v2/alerts", filter='job="slowed"').json()
        by_name = {
            (each["labels"]["alertname"], each["labels"].get("brick")): each for each in found
        }
        wanted = {("OpscopeBrickRegressed", "DownProjection"), ("OpscopeTokenRateDropped", None)}
        return by_name if wanted <= by_name.keys() else None

    alert = eventually(alerts, "the alerts", work)["OpscopeBrickRegressed", "DownProjection"]
    slowest = 'topk(1, job_brick:opscope_call_slowdown:rate5m{job="slowed", step="decode"})'
    ((labels, _),) = eventually(lambda: query(stack, slowest), "the slowest brick", work)
    assert labels["brick"] == "DownProjection"
    link = "http://localhost:3000/d/opscope-overview?var-job=slowed&var-model=tiny&var-baseline=1h"
    assert alert["annotations"]["dashboard_url"] == link
    evaluated = [rule for group in ask(stack, "rules")["groups"] for rule in group["rules"]]
    assert [rule for rule in evaluated if rule["health"] != "ok"] == []
