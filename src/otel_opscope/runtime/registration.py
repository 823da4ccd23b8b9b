"""Our metrics' place in a prometheus_client registry, which may be the host's."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.metrics_core import Metric

from otel_opscope.core.guard import guarded
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.prometheus import CatalogueCollector
from otel_opscope.runtime.overhead import counted_as_overhead

_log = logging.getLogger("otel_opscope")


class Registration(CatalogueCollector):
    may_double = False
    """Whether metrics are pushed too, and no setting says that this is meant."""

    def __init__(self, read: Callable[[], Reading], registry: CollectorRegistry | None) -> None:
        super().__init__(read)
        self.registry = registry or REGISTRY
        try:
            self.registry.register(self)
        except ValueError as error:
            _log.warning("Metrics are not in the Prometheus registry: %s", error)

    def collect(self) -> Iterator[Metric]:
        if self.may_double:
            self.may_double = False
            _log.warning(
                "Metrics are both pushed and scraped, so a backend that gets both counts them "
                "twice. Set OPSCOPE_PUSH_METRICS=off, or on if both are meant"
            )
        with counted_as_overhead(), guarded:  # the registry may hold the host's metrics too
            return iter(list(super().collect()))
        return iter(())

    def forked(self) -> None:
        if isinstance(self.registry, CollectorRegistry) and self.registry._lock.locked():
            self.registry._lock = threading.Lock()  # its holder did not survive the fork

    def end(self) -> None:
        with contextlib.suppress(KeyError):
            self.registry.unregister(self)
