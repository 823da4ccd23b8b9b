"""Works out from their times which op ran inside which.

An op that counts as a whole, as one with a cost does, takes in the ops nested in it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import compress, islice
from operator import attrgetter, eq

from otel_opscope.formats.torch_trace.records import TracedOp

MAX_OP_DEPTH = 5000
_START, _DUR = attrgetter("start"), attrgetter("dur")


def nested(ops: list[TracedOp]) -> Iterator[TracedOp]:
    """One thread's ops in order, each with its parent. The list empties as they are taken."""
    _sort_outermost_first(ops)
    ops.reverse()
    parent, depth = None, 0
    while ops:
        op = ops.pop()
        # Rounded times make neighbours overlap a little, so an op is where its middle is.
        middle = op.start + op.dur * 0.5
        while parent is not None and parent.start + parent.dur < middle:
            parent, depth = parent.parent, depth - 1
        op.parent = parent
        if op.is_runtime:
            pass
        elif parent is not None and parent.kind.whole:
            op.absorbed = True
            # A tensor subclass runs the op again on what it really holds, such as one shard.
            if op.kind.source == parent.kind.source:
                parent.kind = op.kind
        elif depth < MAX_OP_DEPTH:
            parent, depth = op, depth + 1
        else:
            raise ValueError(f"at ts {op.start}: ops are nested more than {MAX_OP_DEPTH} deep")
        yield op


def _sort_outermost_first(ops: list[TracedOp]) -> None:
    """Ties are settled afterwards, since a key of two parts would take half again the memory."""
    ops.sort(key=_START)
    starts = list(map(_START, ops))
    for start in set(compress(starts, map(eq, starts, islice(starts, 1, None)))):
        tied = slice(bisect_left(starts, start), bisect_right(starts, start))
        ops[tied] = sorted(ops[tied], key=_DUR, reverse=True)
