"""Builds the one OpenTelemetry resource that our spans and metrics share.

The application's own resource overrides the `OTEL_*` variables. We add `host.name` and
`process.pid`, and a `service.instance.id` if none is stated. A stated id gains `-PID` in a worker
that pushes by itself, or while another process of the machine pushes under it.
"""

import hashlib
import os
import socket
import sys
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from opentelemetry import metrics
from opentelemetry.sdk import resources
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from otel_opscope.export import otlp

_INSTANCE = "service.instance.id"


def application_attributes(tracer_provider: object) -> dict[str, Any]:
    """The resource of the application's tracer provider, or else of its meter provider."""
    found = getattr(tracer_provider, "resource", None)
    if not isinstance(found, Resource):
        config = getattr(metrics.get_meter_provider(), "_sdk_config", None)
        found = getattr(config, "resource", None)
    return _as_stated(found) if isinstance(found, Resource) else {}


def _as_stated(resource: Resource) -> dict[str, Any]:
    """A resource's attributes, less the random id of newer SDKs, which leads to no process."""
    attributes = {
        # A variable may hold bytes that are not UTF-8, which neither OTLP nor a hub would take.
        key: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for key, value in resource.attributes.items()
    }
    # Asking its detector would take a lock, on which a child forked meanwhile would hang.
    if attributes.get(_INSTANCE, "") == getattr(resources, "_service_instance_id", None):
        del attributes[_INSTANCE]
    return attributes


def standard_attributes() -> dict[str, Any]:
    """What the SDK's detectors find. They are slow, so they run anew only if variables change."""
    return _detected(frozenset(each for each in os.environ.items() if each[0].startswith("OTEL_")))


@lru_cache(1)
def _detected(variables: object) -> dict[str, Any]:
    try:
        return _as_stated(Resource.create())
    except RuntimeError:  # it uses a thread pool, which refuses work once the main thread has ended
        return {"service.name": "unknown_service", **OTELResourceDetector().detect().attributes}


class Identity:
    """Names this process, or its tree, so that no two senders ever write to one series."""

    def __init__(
        self, parent: "Identity | None" = None, tree_instance: str = "", *, pushes: bool = False
    ) -> None:
        # A fork may start us under the ledger's lock, where waiting for the detectors could hang.
        self._standard: dict[str, Any] = parent._standard if parent else standard_attributes()
        self._instance, self._pushes = tree_instance or otlp.new_instance_id(), pushes
        spawner = getattr(sys.modules.get("multiprocessing"), "parent_process", lambda: None)()
        self._is_worker = not tree_instance and bool(parent or spawner)
        self._claims: dict[str, socket.socket | None] = {}
        self._latest: tuple[Mapping[str, Any], Resource] | None = None
        self._lock = threading.Lock()

    def resource(self, application: Mapping[str, Any]) -> Resource:
        with self._lock:
            if self._latest is None or self._latest[0] != application:
                self._latest = application, self._merged(application)
            return self._latest[1]

    def release(self) -> None:
        for claim in filter(None, list(self._claims.values())):
            claim.close()

    def _merged(self, application: Mapping[str, Any]) -> Resource:
        merged = {"host.name": socket.gethostname(), **self._standard, **application}
        merged["process.pid"] = os.getpid()
        if not (stated := merged.get(_INSTANCE)):
            merged[_INSTANCE] = self._instance
        elif self._is_worker or (self._pushes and not self._claim(merged)):
            merged[_INSTANCE] = f"{stated}-{os.getpid()}"
        return Resource(merged)

    def _claim(self, attributes: Mapping[str, Any]) -> bool:
        """Whether no other process pushes under this id, which is often that of a whole pod.

        The claim is a name among Linux's abstract sockets. It needs no file, takes no connections
        and ends with its process.
        """
        if sys.platform != "linux":
            return True
        names = [attributes.get(f"service.{key}") for key in ("namespace", "name", "instance.id")]
        key = hashlib.sha256(ascii([otlp.variable("metrics", "ENDPOINT"), *names]).encode())
        if (name := f"\0opscope-{key.hexdigest()}") not in self._claims:
            claim = self._claims[name] = None
            try:
                claim = socket.socket(socket.AF_UNIX)
                claim.bind(name)
                self._claims[name] = claim
            except OSError:
                if claim:
                    claim.close()
        return self._claims[name] is not None
