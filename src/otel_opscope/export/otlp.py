"""Reads the standard `OTEL_*` variables, and words a warning for each that we do not obey.

An empty variable is an unset one. Beside a port, metrics are pushed only if that is asked for by
name, since a backend that gets both counts them twice. Importing this does not load the SDK.
"""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Iterator
from typing import Literal
from urllib.parse import urlsplit

Signal = Literal["traces", "metrics"]
_SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
_PROTOCOLS = ("grpc", "http/protobuf")
_EXPORTERS = ("otlp", "console")
# Python's own names for `otlp`, which also choose its protocol.
_OTLP_NAMES = {"otlp_proto_grpc": "grpc", "otlp_proto_http": "http/protobuf"}
# The values that each variable may have. The first is its default.
_CHOICES = {
    "OTEL_SDK_DISABLED": ("false", "true"),
    "OTEL_METRICS_EXEMPLAR_FILTER": ("trace_based", "always_on", "always_off"),
    "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": ("cumulative", "delta", "lowmemory"),
    "OTEL_EXPORTER_OTLP_METRICS_DEFAULT_HISTOGRAM_AGGREGATION": (
        "explicit_bucket_histogram",
        "base2_exponential_bucket_histogram",
    ),
}
_TIMEOUT_SECONDS, _MAX_NUMBER = 10.0, 2**31 - 1
_DEADLINES = {"traces": "OTEL_BSP_EXPORT_TIMEOUT", "metrics": "OTEL_METRIC_EXPORT_TIMEOUT"}
# The least that each may be. A timeout of 0 is no limit.
_NUMBERS = {
    "OTEL_BSP_SCHEDULE_DELAY": 0,
    "OTEL_BSP_MAX_QUEUE_SIZE": 1,
    "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 1,
    "OTEL_METRIC_EXPORT_INTERVAL": 1,
    **dict.fromkeys(_DEADLINES.values(), 0),
}
# The specification's variables that we do not obey, and what to do instead. Those for logs are not
# among them, since we send none.
_IGNORED = {
    "OTEL_CONFIG_FILE": "use the other OTEL_* variables",
    "OTEL_EXPERIMENTAL_CONFIG_FILE": "use the other OTEL_* variables",
    "OTEL_ENTITIES": "use OTEL_RESOURCE_ATTRIBUTES",
    "OTEL_LOG_LEVEL": "set the level of the logger `otel_opscope`",
    "OTEL_EXPORTER_PROMETHEUS_HOST": "use OPSCOPE_HOST",
    "OTEL_EXPORTER_PROMETHEUS_PORT": "use OPSCOPE_PORT",
    "OTEL_EXPORTER_OTLP_SPAN_INSECURE": "use OTEL_EXPORTER_OTLP_TRACES_INSECURE",
    "OTEL_EXPORTER_OTLP_METRIC_INSECURE": "use OTEL_EXPORTER_OTLP_METRICS_INSECURE",
}
_ZIPKIN = ("OTEL_EXPORTER_ZIPKIN_ENDPOINT", "OTEL_EXPORTER_ZIPKIN_TIMEOUT")
NOT_PUSHED = (
    "Metrics are not sent to the OTLP endpoint, since a port serves them. Set "
    "OPSCOPE_PUSH_METRICS=on to push them, or off if Prometheus scrapes the port"
)


def choice(name: str) -> str:
    """A variable's value if it is one of those allowed, or else its default."""
    value = os.environ.get(name, "").strip().lower()
    return value if value in _CHOICES[name] else _CHOICES[name][0]


def number(name: str, default: float) -> float:
    """A numeric variable's value if it is valid, or else `default`. Times are in milliseconds."""
    with contextlib.suppress(ValueError):
        if (value := float(os.environ.get(name, ""))) >= _NUMBERS[name]:
            return min(value, _MAX_NUMBER)
    return default


def wants_deltas() -> bool:
    return choice("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE") != "cumulative"


def sdk_disabled() -> bool:
    return choice("OTEL_SDK_DISABLED") == "true"


def variable(signal: Signal, name: str) -> str:
    """An `OTEL_EXPORTER_OTLP_` variable: the signal's own, or else the one that all share."""
    names = (f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, (os.environ.get(each, "").strip() for each in names)), "")


def _named(signal: Signal) -> list[str]:
    names = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().split(",")
    return [name for name in map(str.strip, names) if name]


def exporter_names(
    signal: Signal, *, only_if_named: bool = False, push: bool | None = None
) -> list[str]:
    """The exporters to send through. `push` is the `push_metrics` setting.

    With `only_if_named`, the endpoint that all signals share does not ask for this one.
    """
    if sdk_disabled() or push is False:
        return []
    if push:
        return ["otlp"]
    if named := _named(signal):
        names = dict.fromkeys("otlp" if name in _OTLP_NAMES else name for name in named)
        return [name for name in names if name in _EXPORTERS]
    is_asked = has_own_endpoint(signal) if only_if_named else variable(signal, "ENDPOINT")
    return ["otlp"] if is_asked else []


def wants_otlp(signal: Signal, *, only_if_named: bool = False, push: bool | None = None) -> bool:
    return "otlp" in exporter_names(signal, only_if_named=only_if_named, push=push)


def holds_back_metrics(*, is_served: bool, push: bool | None) -> bool:
    """Whether an endpoint gets no metrics though nobody chose that. `NOT_PUSHED` says so."""
    return (
        push is None
        and wants_otlp("metrics")
        and not wants_otlp("metrics", only_if_named=is_served)
    )


def protocol(signal: Signal) -> str:
    """The protocol that is set, or else gRPC for its usual port and HTTP for any other."""
    for name in _named(signal):
        if name in _OTLP_NAMES:
            return _OTLP_NAMES[name]
    if named := variable(signal, "PROTOCOL").lower():
        if named not in _PROTOCOLS:
            raise ValueError(
                f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {named!r}"
            )
        return named
    stated = variable(signal, "ENDPOINT")
    return "grpc" if (urlsplit(stated).netloc or stated).endswith(":4317") else "http/protobuf"


def endpoint(signal: Signal) -> str:
    port = 4317 if protocol(signal) == "grpc" else 4318
    return variable(signal, "ENDPOINT") or f"http://localhost:{port}"


def has_own_endpoint(signal: Signal) -> bool:
    return bool(os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT", "").strip())


_OF_A_ROUTE = re.compile(r"OTEL_(\w*EXPORT|SDK_DISABLED)|\w*_(proxy|ca_bundle)$", re.IGNORECASE)


def span_route() -> str:
    """A hash that two processes share if they would send spans to one place in one way."""
    given = [each for each in os.environ.items() if each[1] and _OF_A_ROUTE.match(each[0])]
    for_spans = sorted(each for each in given if not ("_METRIC" in each[0] or "_LOG" in each[0]))
    return hashlib.sha256(ascii(for_spans).encode()).hexdigest()[:16]


def address(signal: Signal) -> str:
    """The endpoint and protocol in words, without any password or query."""
    shown = re.sub(r"[^/]*@|\?.*", "", endpoint(signal))
    return f"{shown} over {protocol(signal)}"


def where_data_goes(*, is_served: bool, push: bool | None) -> list[str]:
    """A line for metrics and one for spans. `push` is the `push_metrics` setting."""
    if sdk_disabled():
        return ["metrics are not pushed, and no spans are made: OTEL_SDK_DISABLED is set"]
    metrics = _places("metrics", exporter_names("metrics", only_if_named=is_served, push=push))
    spans = _places("traces", exporter_names("traces"))
    return [
        f"metrics are pushed to {metrics}" if metrics else "metrics are not pushed",
        f"spans go to {spans}, or to the program's own provider if it has one"
        if spans
        else "spans go nowhere, unless the program has a provider of its own",
    ]


def _places(signal: Signal, names: list[str]) -> str:
    try:
        return " and ".join(address(signal) if n == "otlp" else f"the {n} exporter" for n in names)
    except ValueError:  # the exporter warns of it as it fails to start
        return ""


def _stated_seconds(signal: Signal) -> float | None:
    """The exporters' own timeout, which Python's read in seconds. None if it is not a valid one."""
    with contextlib.suppress(ValueError):
        if (seconds := float(variable(signal, "TIMEOUT") or _TIMEOUT_SECONDS)) >= 0:
            return seconds
    return None


def export_seconds(signal: Signal) -> float:
    """How long one export may take, with its retries."""
    stated = _stated_seconds(signal)
    limits = _TIMEOUT_SECONDS if stated is None else stated, number(_DEADLINES[signal], 0) / 1000
    return min(filter(None, (*limits, _MAX_NUMBER / 1000)))


def complaints(*, has_provider: bool = False) -> list[str]:
    """A sentence for each standard variable that is set and not obeyed.

    `has_provider` says that the application sends spans, and so reads their variables itself.
    """
    return [] if sdk_disabled() else list(dict.fromkeys(_complaints(has_provider)))


def _complaints(has_provider: bool) -> Iterator[str]:
    given = {name: text for name, value in os.environ.items() if (text := value.strip())}
    for name, allowed in _CHOICES.items():
        if given.get(name, allowed[0]).lower() not in allowed:
            yield f"{name} must be one of {', '.join(allowed)}; using {allowed[0]}"
    for name, least in _NUMBERS.items():
        if name in given and number(name, -1) < 0:
            yield f"{name} must be a number from {least}, not {given[name]!r}; using the default"
    ignored = _IGNORED | dict.fromkeys(() if has_provider else _ZIPKIN, "send spans over OTLP")
    yield from (f"opscope ignores {name}: {fix}" for name, fix in ignored.items() if name in given)
    for signal in _SIGNALS[has_provider:]:
        # Our metrics are in the Prometheus registry whatever is named.
        known = {*_EXPORTERS, *_OTLP_NAMES, "none", "prometheus" * (signal == "metrics")}
        for name in (each for each in _named(signal) if each not in known):
            source = f"OTEL_{signal.upper()}_EXPORTER"
            yield f"opscope ignores {name!r} in {source}: use otlp, console or none"
        if (seconds := _stated_seconds(signal)) is None:
            yield "OTEL_EXPORTER_OTLP_TIMEOUT must be a number of seconds; using 10"
        elif seconds >= 1000:
            yield "Python's exporters read OTEL_EXPORTER_OTLP_TIMEOUT in seconds, not milliseconds"
        with contextlib.suppress(ValueError):  # the exporter warns of that as it fails to start
            if protocol(signal) == "grpc":
                yield from _grpc_complaints(signal, given)


def _grpc_complaints(signal: Signal, given: dict[str, str]) -> Iterator[str]:
    if variable(signal, "COMPRESSION").lower() not in ("", "none", "gzip"):
        yield "Over gRPC, OTEL_EXPORTER_OTLP_COMPRESSION must be gzip or none; using none"
    own, shared = f"OTEL_EXPORTER_OTLP_{signal.upper()}", "OTEL_EXPORTER_OTLP"
    read = next((each for each in (own, shared) if f"{each}_CERTIFICATE" in given), None)
    for name in ("CLIENT_KEY", "CLIENT_CERTIFICATE"):
        prefix = own if f"{own}_{name}" in given else shared
        if f"{prefix}_{name}" in given and prefix != read:
            yield f"Over gRPC, {prefix}_{name} is read only beside {prefix}_CERTIFICATE"


def new_instance_id() -> str:
    """A `service.instance.id` of host, process and a random part, as containers may share both."""
    return f"{socket.gethostname()}-{os.getpid()}-{os.urandom(2).hex()}"
