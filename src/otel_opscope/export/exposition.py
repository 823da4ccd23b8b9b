"""Answers a scrape as prometheus_client would, in a fraction of its time.

The library makes an object of each line, and escapes every label again for it. Here our own lines
are written from their points, with labels that were escaped once. The library writes all the rest.
"""

import gzip
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import choose_encoder, gzip_accepted
from prometheus_client.metrics_core import Metric as Family

from otel_opscope.data.distribution import Distribution
from otel_opscope.export.catalogue import Labels, Metric
from otel_opscope.export.prometheus import (
    PointFamily,
    empty_family,
    named_labels,
    needs_samples,
    number_text,
)

App = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]
_REMEMBERED_LABELS = 4096
_KNOWN_VERSIONS = ("version=0.0.4", "version=1.0.0")
_END = b"# EOF\n"
_Headings = dict[tuple[Metric, bool], bytes]


def metrics_app(registry: CollectorRegistry) -> App:
    general: App = make_wsgi_app(registry)
    headings: _Headings = {}

    def app(environ: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        encode, kind = choose_encoder(environ.get("HTTP_ACCEPT", ""))
        if environ.get("QUERY_STRING") or not any(each in kind for each in _KNOWN_VERSIONS):
            return general(environ, respond)
        token = needs_samples.set(False)
        try:
            body = b"".join(_parts(registry.collect(), encode, "openmetrics" in kind, headings))
        finally:
            needs_samples.reset(token)
        headers = [("Content-Type", kind)]
        if gzip_accepted(environ.get("HTTP_ACCEPT_ENCODING", "")):
            body, headers = gzip.compress(body, 1), [*headers, ("Content-Encoding", "gzip")]
        respond("200 OK", headers)
        return [body]

    return app


def _parts(
    families: Iterable[Family], encode: Any, is_open_metrics: bool, headings: _Headings
) -> Iterator[bytes]:
    def encoded(some: list[Family]) -> Any:
        return encode(SimpleNamespace(collect=some.copy))

    others: list[Family] = []
    for family in families:
        if not isinstance(family, PointFamily):
            others.append(family)
            continue
        if others:
            yield encoded(others).removesuffix(_END)
            others.clear()
        if (key := (family.metric, is_open_metrics)) not in headings:
            headings[key] = encoded([empty_family(family.metric)]).removesuffix(_END)
        yield headings[key]
        yield "".join(_lines(family, is_open_metrics)).encode()
    yield encoded(others)


def _lines(family: PointFamily, has_exemplars: bool) -> Iterator[str]:
    name = family.sample_name
    for labels, value in family.points:
        whole, before, after = _label_texts(family.metric, labels)
        if not isinstance(value, Distribution):
            yield f"{name}{whole} {number_text(value)}\n"
            continue
        bounds, counts, exemplars = family.buckets(labels, value)
        start = f"{name}_bucket{before}"
        lines = [f"{start}{le}{after} {n}.0" for le, n in zip(bounds, counts, strict=True)]
        for at, each in exemplars.items() if has_exemplars else ():
            lines[at] += f" # {{{_pairs(each.labels)}}} {each.value} {each.timestamp}"
        yield "\n".join(lines)
        yield f"\n{name}_count{whole} {value.count}.0\n{name}_sum{whole} {value.total_ns / 1e9}\n"


@lru_cache(_REMEMBERED_LABELS)
def _label_texts(metric: Metric, labels: Labels) -> tuple[str, str, str]:
    """A series' labels as text: whole, and the parts before and after a bucket's bound."""
    named = named_labels(metric, labels)
    before, _, after = _pairs(named | {"le": "+Inf"}).partition('le="+Inf"')
    return f"{{{_pairs(named)}}}" if named else "", f'{{{before}le="', f'"{after}}}'


def _pairs(labels: dict[str, str]) -> str:
    escaped = (
        (name, value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\""))
        for name, value in sorted(labels.items())
    )
    return ",".join(f'{name}="{value}"' for name, value in escaped)
