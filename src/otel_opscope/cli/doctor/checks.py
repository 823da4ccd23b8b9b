"""The checks of `opscope doctor`. Each gives a `Finding`: one line, and a fix if it needs one."""

import errno
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from otel_opscope.cli.diagnostics import Complaints, cause_of_exit
from otel_opscope.cli.options import PEAK_VARIABLES, port_of
from otel_opscope.cli.peaks.measuring import has_kernel
from otel_opscope.cli.run.preloading import why_not_preloaded
from otel_opscope.core.native import recorder
from otel_opscope.data.profile import Aggregates, Peaks
from otel_opscope.engines import vllm
from otel_opscope.export import otlp
from otel_opscope.ops.peaks import PeakFinder
from otel_opscope.report.text import known_roofs
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import Settings, read_settings

REINSTALL = "with a C compiler, reinstall with --no-cache-dir, in a folder with a plain name"
_EXPORT_SECONDS = 3
_TRIAL_SECONDS = 300
_LIBRARIES = {
    "transformers": "`generate`, pipelines, continuous batching and `transformers serve` are timed",
    "sglang": "its steps, requests, cache and layers are timed",
    "sentence-transformers": "each `encode`, `predict` or `rank` is a request",
    "llama-cpp-python": "the steps, requests and ops of each `Llama` are timed",
    "diffusers": "each call of a pipeline is a request",
    "opentelemetry-instrumentation": "`opentelemetry-instrument` attaches us too",
}
# The trial runs in a child process, since torch may take long to load, or crash.
_TRIAL = """
from otel_opscope.runtime.attach.activation import activate
activate()
import torch, otel_opscope
torch.nn.Linear(2, 2)(torch.ones(1, 2))
assert otel_opscope.snapshot().bricks, "a model's call was not timed"
print(*map(torch.cuda.get_device_name, range(torch.cuda.device_count())), sep="\\n")
"""


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    fix: str = ""


def findings(*, with_python: bool = True) -> Iterator[Finding]:
    """Runs every check. Without `with_python`, those of Python libraries are left out."""
    try:
        settings = read_settings({})
    except ValueError as error:
        yield Finding("FAIL", "settings", str(error), "correct that variable, or unset it")
        settings = process.settings
    if not settings.enabled:
        yield Finding("FAIL", "settings", "nothing is timed", "unset OPSCOPE_ENABLED")
    yield _recorder()
    accelerators: list[str] = []
    if with_python:
        if why_not := why_not_preloaded():
            yield Finding("note", "llama.cpp", why_not, REINSTALL)
        yield _torch(accelerators)
        yield from _libraries()
        yield from _patches()
    yield from _peaks(settings, accelerators)
    yield _port(settings)
    yield from (Finding("note", "OTEL_* variables", text) for text in otlp.complaints())
    yield _endpoint("traces", None)
    yield _endpoint("metrics", settings.push_metrics)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _recorder() -> Finding:
    if recorder.NAME == "native":
        return Finding("ok", "recorder", "native")
    fix = "install a C compiler and Python's headers, then reinstall with --no-cache-dir"
    if os.environ.get("OPSCOPE_RECORDER", "").strip().lower() == "python":
        fix = "unset OPSCOPE_RECORDER"
    return Finding("note", "recorder", "python, which is slower, so fewer steps are detailed", fix)


def _torch(accelerators: list[str]) -> Finding:
    """Times a trial model, and adds the names of the GPUs that torch sees to `accelerators`."""
    if (version := _version("torch")) is None:
        text = f"not installed for {sys.executable}, so only your own timers would count"
        return Finding("note", "torch", text, "install otel-opscope where the server's torch is")
    fix = "check that torch itself runs; if so, use a release that docs/support.md lists"
    try:
        trial = _in_a_child("-c", _TRIAL)
    except subprocess.TimeoutExpired:
        return Finding("FAIL", f"torch {version}", f"no answer in {_TRIAL_SECONDS} s", fix)
    if trial.returncode:
        return Finding("FAIL", f"torch {version}", cause_of_exit(trial), fix)
    accelerators += dict.fromkeys(filter(None, trial.stdout.splitlines()))
    return Finding("ok", f"torch {version}", "a trial model was found at its first call, and timed")


def _patches() -> Iterator[Finding]:
    try:
        listing = _in_a_child("-m", "otel_opscope.cli.doctor.patch_list")
    except subprocess.TimeoutExpired:
        yield Finding("note", "patches", f"not listed: no answer in {_TRIAL_SECONDS} s")
        return
    for purpose, names in re.findall(r"^patch\t(.*)\t(.*)$", listing.stdout, re.M):
        yield Finding("ok", f"patched for {purpose}", names)
    if listing.returncode:
        yield Finding("note", "patches", f"not listed: {cause_of_exit(listing)}")


def _in_a_child(*arguments: str) -> subprocess.CompletedProcess[str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OTEL_", "OPSCOPE_"))}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=kept, capture_output=True, text=True, timeout=_TRIAL_SECONDS)


def _libraries() -> Iterator[Finding]:
    for package, text in _LIBRARIES.items():
        if version := _version(package):
            yield Finding("ok", f"{package} {version}", text)
    if (version := _version("vllm")) and vllm.is_known(version):
        yield Finding("ok", f"vllm {version}", "its steps, requests, cache and layers are timed")
    elif version:
        text = f"attached to as far as it fits; we have run {' and '.join(vllm.KNOWN_RELEASES)}"
        yield Finding("note", f"vllm {version}", text, "look for `opscope leaves out` in its log")


def _peaks(settings: Settings, accelerators: list[str]) -> Iterator[Finding]:
    finder = PeakFinder(settings.peak_flops_per_second, settings.peak_bytes_per_second)
    cpu_fix = f"run `opscope peaks` on an idle machine, or set {PEAK_VARIABLES}"
    if settings.measure_peaks and has_kernel():
        cpu_fix += "; `opscope run` also measures them by itself, once for each number of cores"
    yield _roofs("the CPU", finder.find("cpu", "float32", "host"), cpu_fix)
    for name in accelerators:
        yield _roofs(name, finder.find(name, "bfloat16", "device"), f"set {PEAK_VARIABLES}")


def _roofs(device: str, peaks: Peaks | None, fix: str) -> Finding:
    subject = f"peaks of {device}"
    if peaks is None:
        return Finding("note", subject, "unknown, so its bricks have no floor or bottleneck", fix)
    if len(known := known_roofs(peaks)) < 2:
        return Finding("note", subject, f"only {known[0]}", fix)
    return Finding("ok", subject, f"{' and '.join(known)} in {peaks.dtype}")


def _port(settings: Settings) -> Finding:
    from prometheus_client import CollectorRegistry

    from otel_opscope.runtime.server import MetricsServer

    port = port_of(settings)
    subject = f"port {port} on {settings.host}"
    try:
        MetricsServer((settings.host, port), CollectorRegistry(), Aggregates, 0).release_port()
    except OSError as error:
        fix = "choose another with --port and --host, or OPSCOPE_PORT and OPSCOPE_HOST"
        if error.errno == errno.EADDRINUSE:
            fix += "; if your server is running with us now, that is why"
        return Finding("FAIL", subject, error.strerror or str(error), fix)
    return Finding("ok", subject, "free for /metrics")


def _endpoint(signal: otlp.Signal, push: bool | None) -> Finding:
    subject = f"OTLP {signal}"
    if otlp.sdk_disabled():
        return Finding("note", subject, "not sent", "unset OTEL_SDK_DISABLED")
    if not otlp.wants_otlp(signal, only_if_named=signal == "metrics", push=push):
        if otlp.exporter_names(signal, push=push) == ["console"]:
            return Finding("note", subject, "not sent, but printed by the console exporter")
        if signal == "metrics":
            return _unpushed(subject, push)
        fix = "set OTEL_EXPORTER_OTLP_ENDPOINT, and leave OTEL_TRACES_EXPORTER unset or otlp"
        return Finding("note", subject, "sent only if the program has a provider of its own", fix)
    try:
        where = otlp.address(signal)
        failure = _try_export(signal)
    except Exception as error:
        return Finding("FAIL", subject, str(error), "correct the OTEL_EXPORTER_OTLP_* variables")
    if failure is None:
        return Finding("ok", subject, f"{where} took an empty export")
    fix = (
        "start the Collector, or correct OTEL_EXPORTER_OTLP_ENDPOINT, _PROTOCOL and _HEADERS; "
        "it usually takes grpc on port 4317 and http/protobuf on 4318"
    )
    return Finding("FAIL", subject, f"{where}: {failure}", fix)


def _unpushed(subject: str, push: bool | None) -> Finding:
    if push is False or not otlp.variable("metrics", "ENDPOINT"):
        return Finding("ok", subject, "not pushed, so Prometheus must scrape the port")
    fix = "set OPSCOPE_PUSH_METRICS=on, or off if Prometheus scrapes the port"
    return Finding("note", subject, "an endpoint is set, but no metrics are sent to it", fix)


def _try_export(signal: otlp.Signal) -> str | None:
    """Sends an empty export. Returns why it failed, or None."""
    from opentelemetry.sdk.metrics.export import MetricsData

    from otel_opscope.export.sender import Sender

    try:
        with Complaints("opentelemetry") as complaints:
            sender = Sender(signal, timeout=_EXPORT_SECONDS)
            rejected = sender.send([] if signal == "traces" else MetricsData([]), 0)
            sender.shutdown()
    except OSError as error:
        return str(error)
    return None if rejected is not None else complaints.first or "it was refused"
