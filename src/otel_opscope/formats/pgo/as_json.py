"""Reads and writes a PGO profile as JSON."""

import json
import re
from dataclasses import asdict
from typing import Any, BinaryIO

from otel_opscope.data.pgo import SECTIONS, PgoProfile
from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.pgo.bricks import as_aggregates
from otel_opscope.formats.pgo.document import from_document
from otel_opscope.formats.text.embedded_json import matching_objects
from otel_opscope.formats.text.log_noise import document_text

_KEYS = {"module_name", "total_samples", *SECTIONS}
# Any one of those keys is common in other JSON, so it takes two, or a field of an entry.
_KEY = re.compile(rb'"(%b)"\s*:' % "|".join(_KEYS).encode(), re.IGNORECASE)
_FIELD = re.compile(
    rb'"(call_count|total_cycles|avg_cycles|taken_count|total_iterations|execution_count|targets)"',
    re.IGNORECASE,
)
_ONLY_A_NAME = re.compile(rb'\s*\{\s*"module_name"\s*:\s*"[^"]*"\s*\}\s*')


def recognises(head: bytes) -> bool:
    keys = {key.lower() for key in _KEY.findall(head)}
    return len(keys) > 1 or bool(keys and (_FIELD.search(head) or _ONLY_A_NAME.fullmatch(head)))


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    found = matching_objects(document_text(stream), _is_profile, _KEY, "a PGO profile")
    if len(found) > 1:
        raise ValueError("it holds more than one PGO profile; save each to its own file")
    return as_aggregates(from_document(found[0]))


def _is_profile(document: dict[str, Any]) -> bool:
    named = "module_name" in document and document.keys() <= {*_KEYS, "metadata"}
    return named or not document.keys().isdisjoint(SECTIONS)


def pgo_json(profile: PgoProfile) -> str:
    return json.dumps(asdict(profile), indent=2, sort_keys=True)
