"""Reads the memory that our library writes its events to. native/*.h has the same layouts."""

import mmap
import struct
from functools import lru_cache

from otel_opscope.ops.ggml_graph import Node, Tensor

STEP, TOKEN, EMBEDDED, WAITED, RELEASED, COPIED, GRAPH, OPENED, CLOSED = range(9)
PLAIN, TIMED, NOT_TIMED = range(3)
ON_CPU, ON_BLAS, ON_DEVICE, ON_OTHER_DEVICE = range(4)

EVENT = struct.Struct("6q")
"""The start of every event: its type, size, context, sequence, start and end."""
STEP_REST = struct.Struct("10q")
"""Then, for a step: how it was detailed, our overhead, if it has a prompt, thread and `Work`."""
ROW = struct.Struct("4i")
"""A sequence, its first position, its tokens, and how many of those have an output."""
OPENED_REST = struct.Struct("4q128s128s")
_DEVICE_BYTES, _STAMP_BYTES = 128, 24
_OP, _OPERAND = struct.Struct("24s2hi"), struct.Struct("4i2q8s48s")
_WRITTEN, _READ, _LOST_STEPS, _LOST_EVENTS, _PROBLEMS, _LANES = range(6)
_HEADER_BYTES = 4096

_STEPS_ONLY = ", so only its steps, tokens and requests are counted"
_NO_OPS = ", so its ops are not timed"
_PROBLEM_TEXTS = (
    "this release is too old, or its batches have changed, so nothing of it is timed",
    f"this release's tensors are not as we know them{_STEPS_ONLY}",
    f"this build's CPU back end cannot be reached, or has changed{_NO_OPS}",
    f"this build's graphs cannot be reached{_NO_OPS}",
    f"this build's threads cannot be seen waiting for each other{_NO_OPS}",
    "this release runs some graphs in a way that we do not know, and their ops are not timed",
    "this release builds some batches in a way that we do not know, and those are not counted",
    "it has over 32 contexts, and the later ones are not counted",
)
STOPS_OPS = 0b11111
"""The problems that no later step will be free of."""


class Ring:
    """The reader's end of one process's shared memory: events come in, and orders go out."""

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, 0)
        self._header = memoryview(self._memory)[:_HEADER_BYTES].cast("q")
        self._size = len(self._memory) - _HEADER_BYTES

    def take(self) -> bytes:
        """Returns the events since the last call, all whole, and frees their room."""
        read, written = self._header[_READ], self._header[_WRITTEN]
        start = _HEADER_BYTES + read % self._size
        events = self._memory[start : start + written - read]
        events += self._memory[_HEADER_BYTES : _HEADER_BYTES + written - read - len(events)]
        self._header[_READ] = written
        return events

    def open_step(self, context: int) -> tuple[int, int]:
        """When the context's running step began, or 0 if none is; and whether it has a prompt."""
        return max((self._header[_lane(context, each) + 2], each) for each in (0, 1))

    @property
    def lost(self) -> tuple[int, int]:
        """How many steps, and other events, have not fitted since the start."""
        return self._header[_LOST_STEPS], self._header[_LOST_EVENTS]

    @property
    def problems(self) -> int:
        return self._header[_PROBLEMS]

    def order(self, context: int, has_prompt: int, steps: int, gap: int) -> None:
        """Asks for so many detailed steps, one in every `gap`. It replaces the last order."""
        at = _lane(context, has_prompt)
        self._header[at + 1], self._header[at] = gap, steps


def _lane(context: int, has_prompt: int) -> int:
    return _LANES + 3 * (2 * context + has_prompt)


def problem_texts(problems: int) -> list[str]:
    return [text for bit, text in enumerate(_PROBLEM_TEXTS) if problems >> bit & 1]


@lru_cache(8192)
def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def split_graph(event: bytes) -> tuple[str, list[int], bytes]:
    """A GRAPH event's device, each op's start, end and chosen experts, and its description."""
    start = EVENT.size + _DEVICE_BYTES
    end = start + _STAMP_BYTES * EVENT.unpack_from(event)[3]
    stamps = memoryview(event)[start:end].cast("q").tolist()
    return text_of(event[EVENT.size : start]), stamps, event[end:]


def read_nodes(description: bytes) -> list[tuple[Node, int, int]]:
    """Each node, where it ran, and whether it has a time. Without one, it shares the next one's."""
    nodes, at = [], 0
    while at < len(description):
        op, place, is_timed, operands = _OP.unpack_from(description, at)
        start, at = at + _OP.size, at + _OP.size + operands * _OPERAND.size
        out, *sources = [
            _tensor(description[each : each + _OPERAND.size])
            for each in range(start, at, _OPERAND.size)
        ]
        nodes.append((Node(text_of(op), out, tuple(sources)), place, is_timed))
    return nodes


@lru_cache(8192)
def _tensor(operand: bytes) -> Tensor:
    *shape, size, whole_rows, kind, name = _OPERAND.unpack(operand)
    # An operand that was copied from another back end is called `BACKEND#name#number`.
    name = (text_of(name).split("#")[1:] or [text_of(name)])[0]
    return Tensor(name, text_of(kind), tuple(shape), size, whole_rows)
