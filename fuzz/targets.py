"""What is fuzzed, from which seeds, and what must hold of any input."""

import gzip
import linecache
import logging
import os
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import generate_latest

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.step import StepRecord
from otel_opscope.export.catalogue import Reading
from otel_opscope.export.otlp_metrics import metric_messages
from otel_opscope.export.prometheus import CatalogueCollector
from otel_opscope.export.spans import SpanWriter
from otel_opscope.formats.following.follower import Follower
from otel_opscope.formats.gguf import parse_header
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.readers import read_stream
from otel_opscope.formats.text.streams import plain_stream
from otel_opscope.ops import measured_peaks
from otel_opscope.ops.allowance import usable_cores
from otel_opscope.report.phases import median_tables
from otel_opscope.report.warnings import find_warnings
from otel_opscope.writers import WRITERS, render

_SAMPLES = Path(__file__).parents[1] / "tests" / "formats" / "samples"
_TRACE = Path(__file__).with_name("trace.json")
_RESOURCE = Resource({})
logging.disable(logging.WARNING)


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


def check_file(content: bytes) -> None:
    """It is refused with a `ValueError`, or else everything that we do with a file works."""
    steps: list[StepRecord] = []
    try:
        profile = _read(content, ReadOptions(on_step=steps.append))
    except ValueError as error:
        _require_our_refusal(error)
        return
    _use(profile)
    assert _read(render(profile, "json"), ReadOptions()) == profile, "saving it changes it"
    median_tables(steps)
    provider = TracerProvider(resource=_RESOURCE, shutdown_on_exit=False)
    spans = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    for step in steps:
        if step.start_unix_ns:
            list(SpanWriter().write_step(provider.get_tracer("fuzz"), step))
    encode_spans(spans.get_finished_spans())


def check_followed_log(content: bytes) -> None:
    """No line, however it is cut between two writes, stops a follower that has seen a step."""
    with tempfile.NamedTemporaryFile(buffering=0) as log:
        follower = Follower(log.name, ReadOptions(), max_label_sets=8)
        middle = len(content) // 2
        for part in (b'{"opscope":1,"wall_seconds":1}\n', content[:middle], content[middle:]):
            if log.write(part):
                follower.advance()
        follower.finish()
        assert follower.profile().steps
        _use(follower.profile())


def check_peaks_file(content: bytes) -> None:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        os.environ["OPSCOPE_PEAKS_FILE"] = file.name
        sheet = measured_peaks.read_measured()
        assert sheet is None or 0 < sheet.bytes_per_second < float("inf")
        measured_peaks.with_measured(measured_peaks.measured(1, 1.0, {}))


def check_gguf_header(content: bytes) -> None:
    try:
        assert all(tensor.bytes > 0 for tensor in parse_header(content).tensors.values())
    except ValueError as error:
        _require_our_refusal(error)


def _read(content: bytes, options: ReadOptions) -> Aggregates:
    return read_stream(plain_stream(iter([content])), options)


def _use(profile: Aggregates) -> None:
    for format in WRITERS:
        try:
            render(profile, format)
        except ValueError as error:
            _require_our_refusal(error)
    find_warnings(profile)
    Aggregates.merge([profile, profile])
    reading = Reading(profile)
    generate_latest(CatalogueCollector(lambda: reading))
    for message, _ in metric_messages(reading, _RESOURCE, 1, 2):
        encode_metrics(message)


def _require_our_refusal(error: ValueError) -> None:
    """A `ValueError` that escaped from `int` or a codec names no place, and no cause of ours."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    path = last.tb_frame.f_code.co_filename
    if "otel_opscope" not in path or "raise " not in linecache.getline(path, last.tb_lineno):
        raise error


def _sample(name: str) -> bytes:
    return (_SAMPLES / name).read_bytes()


def _written(format: str, *contents: bytes) -> list[bytes]:
    return [render(_read(content, ReadOptions()), format) for content in contents]


def _saved() -> list[bytes]:
    names = ("steps.jsonl", "bricks.json", "tiles.json", "pgo.json")
    return _written("json", _TRACE.read_bytes(), *map(_sample, names))


def _logs() -> list[bytes]:
    return [_sample("steps.jsonl"), _sample("encode.log")]


def _wrapped() -> list[bytes]:
    texts = [_sample("bricks.json"), _sample("pgo.json"), _TRACE.read_bytes(), *_logs()]
    prefix = b"\n\x1b[36m10:00:01.5 INFO [rank0]\x1b[0m "
    return [
        *(b'config {"a": 1}' + prefix + text.replace(b"\n", prefix) for text in texts),
        gzip.compress(texts[0], mtime=0),
        texts[0].decode().encode("utf-16"),
    ]


def _peaks() -> list[bytes]:
    return [
        measured_peaks.with_measured(
            measured_peaks.measured(cores, 1e10, {"float32": 1e11})
        ).encode()
        for cores in (1, usable_cores())
    ]


def _gguf() -> list[bytes]:
    """A number, a list of texts, and a Q8_0 matrix."""
    start = struct.pack("<4sIQQ", b"GGUF", 3, 1, 2)
    settings = struct.pack("<QcII", 1, b"a", 4, 7) + struct.pack(
        "<QcIIQQc", 1, b"b", 9, 8, 1, 1, b"x"
    )
    return [start + settings + struct.pack("<QcI2QIQ", 1, b"w", 2, 32, 4, 8, 0)]


TARGETS = {
    "saved": Target(check_file, _saved),
    "steps": Target(check_file, lambda: [_sample("steps.jsonl")]),
    "encode": Target(check_file, lambda: [_sample("encode.log")]),
    "pmat": Target(check_file, lambda: [_sample("bricks.json"), _sample("tiles.json")]),
    "pgo": Target(check_file, lambda: [_sample("pgo.json")]),
    "pickle": Target(check_file, lambda: _written("pgo-binary", _sample("pgo.json"))),
    "trace": Target(check_file, lambda: [_TRACE.read_bytes()]),
    "wrapped": Target(check_file, _wrapped),
    "follow": Target(check_followed_log, _logs),
    "gguf": Target(check_gguf_header, _gguf),
    "peaks": Target(check_peaks_file, _peaks),
}
