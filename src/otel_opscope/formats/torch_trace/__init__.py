"""Reads the Chrome-trace JSON that `torch.profiler` writes for CPUs and for NVIDIA and AMD GPUs.

It needs no torch. A file holds one process. This is what becomes of each event:

    an op, with the kernels it launched     a call of a brick on the device's clock
    a kernel with no op                     such a call, named from the kernel, with no FLOPs
    an op, in a trace with no kernels       a call of a brick on the host's clock, with self time
    a launch, such as cudaLaunchKernel      a thunk
    a memset or a copy                      a phase
    a step mark                             a step
    a Python frame, or another annotation   nothing
    any other event with a duration         a warning, and a drop with the reason `unread`
    an op or kernel with no ts or dur       a warning, and a drop with the reason `untimed`

`ops/table.py` names and costs the ops. Costs need `record_shapes=True`. A trace does not say which
weights a product used, so every projection is `Linear`. Nor does it have a mask's values, so
attention with a mask tensor has no cost. If ops only issued work to a device whose events we do not
read, their bricks are host time with no floors, and a warning says so.

A trace may be gigabytes, with its events in any order, so it is read in two passes. First the text
streams by, and a small record is kept of each event that matters, so memory grows with their count:

    document (schema, repairs) -> trace (inputs, marks, records)

Then `reading` has the records joined, and summed or laid out in time:

    attribution (nesting) -> steps -> totals, close_up, timeline (roofs)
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
