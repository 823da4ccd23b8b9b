"""The stack's files agree with each other, with the catalogue, and with their own programs."""

import json
import re
import subprocess

import pytest
import yaml
from commands import run

from collector.local import programs, prometheus_rule
from collector.local.services import ROOT, ServiceError, Stack
from otel_opscope.export.catalogue import METRICS

COLLECTOR = ROOT / "collector"
GROUPS = [
    group
    for file in sorted(COLLECTOR.glob("rules/*.yml"))
    for group in yaml.safe_load(file.read_text())["groups"]
]
RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = [rule for rule in RULES if "alert" in rule]
EXPRESSIONS = "\n".join(rule["expr"] for rule in RULES)


def test_rules_read_only_the_catalogues_metrics_and_labels():
    suffixes = {"counter": ["_total"], "gauge": [""], "histogram": ["_sum", "_count"]}
    labels = {m.prometheus_name + end: m.labels for m in METRICS for end in suffixes[m.kind]}
    used = re.findall(r"(?<![:\w])(opscope_\w+)(?:\{(.*?)\})?", EXPRESSIONS)
    assert used
    for name, matchers in used:
        assert set(re.findall(r'(\w+)[=!~]+"', matchers)) <= set(labels[name])


def test_every_record_is_read_and_every_one_read_is_recorded():
    read = set(re.findall(r"\w+:\w+:\w+", EXPRESSIONS))
    read |= set(re.findall(r'(?:query|printf) \\"([\w:]+)', json.dumps(ALERTS)))
    assert read == {rule["record"] for rule in RULES if "record" in rule}


def test_each_alert_has_a_runbook_entry_and_a_link_and_no_threshold_of_its_own():
    runbook = (ROOT / "docs/guides/alerts.md").read_text()
    assert re.findall(r"^## (Opscope\w+)", runbook, re.M) == [each["alert"] for each in ALERTS]
    for alert in ALERTS:
        assert alert["annotations"]["runbook"] == f"docs/guides/alerts.md#{alert['alert'].lower()}"
        assert "/d/opscope-overview?" in alert["annotations"]["dashboard_url"]
        assert set(re.findall(r"[<>]=? ([\d.]+)", alert["expr"])) <= {"0"}
    for name in re.findall(r"opscope:threshold:(\w+)", EXPRESSIONS):
        assert f"`{name}`" in runbook


def test_each_runbook_url_opens_the_alerts_own_section():
    board = json.loads((ROOT / "grafana/dashboards/opscope-runbook.json").read_text())
    titles = {f"/d/{board['uid']}?viewPanel={p['id']}": p["title"] for p in board["panels"]}
    for alert in ALERTS:
        assert titles[alert["annotations"]["runbook_url"].rpartition("}}")[2]] == alert["alert"]
    entry = board["panels"][0]["options"]["content"]
    assert (
        f"## OpscopeTokenRateLow\n\n{entry}\n\n## " in (ROOT / "docs/guides/alerts.md").read_text()
    )


def test_the_prometheus_rule_holds_the_same_rules():
    text = prometheus_rule.PATH.read_text()
    assert text == prometheus_rule.generated(), "run python -m collector.local.prometheus_rule"
    groups = yaml.safe_load(text)["spec"]["groups"]
    assert {each["name"]: each for each in groups} == {each["name"]: each for each in GROUPS}


def test_the_pod_monitor_finds_the_deployments_port():
    deployment, monitor = yaml.safe_load_all((COLLECTOR / "kubernetes/example.yml").read_text())
    pod, wanted = deployment["spec"]["template"], monitor["spec"]
    assert wanted["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert wanted["jobLabel"] in pod["metadata"]["labels"]
    (server,) = pod["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    served = server["command"][server["command"].index("--port") + 1]
    assert ports[wanted["podMetricsEndpoints"][0]["port"]] == int(served)


def test_the_images_are_the_versions_that_are_built_for_tests():
    version = programs.COLLECTOR_VERSION
    assert f"-contrib:{version} " in (COLLECTOR / "Dockerfile").read_text()
    assert f"-contrib:{version}\n" in (COLLECTOR / "kubernetes/parts/collector.yml").read_text()
    assert yaml.safe_load(programs.MANIFEST.read_text())["dist"]["version"] == version
    assert f"/jaeger:{programs.JAEGER_VERSION}\n" in (ROOT / "docker-compose.yml").read_text()


@pytest.mark.parametrize("written_out", [False, True], ids=["clone", "opscope stack"])
def test_compose_takes_the_file_and_all_that_it_names_is_there(program, tmp_path, written_out):
    folder = tmp_path if written_out else ROOT
    assert run("stack", tmp_path).status == 0
    command = [program("docker-compose"), "--profile=demo", "config", "--format=json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    demo = set() if written_out else {"demo-server", "demo-load"}
    assert set(services) == {"collector", "prometheus", "alertmanager", "jaeger", "grafana", *demo}
    for name, service in services.items():
        if build := service.get("build"):
            assert (folder / build["context"] / build["dockerfile"]).exists()
        else:
            assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert "healthcheck" in service or name == "demo-load"
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert not [key for key in service.get("environment", {}) if "PASSWORD" in key]
        mounts = {
            v["target"]: v["source"] for v in service.get("volumes", []) if v["type"] == "bind"
        }
        named = json.dumps([service.get("command"), service.get("environment")])
        for target, source in mounts.items():
            for rest in ["", *re.findall(rf'{target}/([^"]+)', named)]:
                assert (folder / source / rest).exists()


def test_a_taken_port_is_named(program, tmp_path):
    program("alertmanager")
    with Stack(tmp_path / "first") as first:
        first.start("alertmanager")
        port = int(first.address("alertmanager", 9093).split(":")[1])
        second = Stack(tmp_path / "second", {("alertmanager", 9093): port})
        with second, pytest.raises(ServiceError, match=f"alertmanager cannot have port {port}"):
            second.start("alertmanager")
