"""Reads the Chrome-trace JSON that `torch.profiler` writes.

A trace may be gigabytes, with its events in any order, so it is read in two moves. First the
text goes by once, and a small record is kept of each event that matters:

    document (schema, repairs) -> trace (naming, costs)

Then the records are joined, and summed or laid out in time:

    attribution (nesting) -> steps (marks) -> totals, close_up, timeline (roofs)
"""

import re
from typing import BinaryIO

from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.options import ReadOptions

_SIGNS = (
    (rb'"traceEvents"\s*:(?!\s*\{)',),
    (rb'"schemaVersion"\s*:', rb'"deviceProperties"\s*:'),
    (rb"\A\s*\[\s*\{", rb'"ph"\s*:', rb'"ts"\s*:'),
)


def recognises(head: bytes) -> bool:
    return any(all(re.search(sign, head) for sign in signs) for signs in _SIGNS)


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    # Every source is shown to `recognises`; only traces should pay for importing the parser.
    from otel_opscope.formats.torch_trace.reading import read_trace

    return read_trace(stream, options)
