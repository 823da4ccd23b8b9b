"""Has ONNX Runtime time the nodes of one run, and reads what it wrote."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import msgspec

from otel_opscope.engines.interface import after_fork, at_shutdown
from otel_opscope.engines.onnxruntime import bridge
from otel_opscope.engines.onnxruntime.model_file import ModelFile, Stated
from otel_opscope.ops.onnx import Node, operand
from otel_opscope.ops.operand import Operand

HOST_PROVIDERS = frozenset(
    f"{name}ExecutionProvider" for name in ("CPU", "Azure", "Xnnpack", "ACL")
)
MAX_PROFILE_BYTES = 32 * 2**20
# Writing out the pool's log takes about this for each byte, and is timed as part of the first node.
_LOG_NS_A_BYTE, _MOST_FOR_LOG = 15, 0.02
_NO_FILE = "no_file", "no profile could be written and read. Set TMPDIR to a folder with room"
_DO_NO_WORK = frozenset(("Shape", "Reshape", "Squeeze", "Unsqueeze", "Flatten"))
_HOLD_NODES = frozenset(("If", "Loop", "Scan", "SequenceMap"))
# What a node that does no work takes in a plain run, for being called.
_DISPATCH_NS = 300
_kept: set["Profile"] = set()  # those that have a folder


class Unusable(Exception):
    """A run's profile cannot be used. Its arguments are a label and a reason."""


class Timed(NamedTuple):
    node: Node
    stated: Stated
    ns: int
    """Less the profiler's own time, so it may be a little below 0."""


class Profile:
    """One run's. Give `options` to the run, then `read`, and in any case `discard`."""

    def __init__(self) -> None:
        try:
            self._folder = tempfile.mkdtemp(prefix="opscope-", dir=_memory_folder())
        except OSError:
            raise Unusable(*_NO_FILE) from None
        _kept.add(self)

    def options(self) -> Any:
        return bridge.profiling_to(os.path.join(self._folder, "run"))

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        _kept.discard(self)

    def read(self, model: ModelFile) -> list[Timed]:
        try:
            (name,) = os.listdir(self._folder)
            with open(os.path.join(self._folder, name), "rb") as file:
                if os.fstat(file.fileno()).st_size > MAX_PROFILE_BYTES:
                    raise Unusable("too_large", "a run has too many nodes to time")
                events = _decode_events(file.read())
        except (OSError, ValueError, msgspec.DecodeError):  # as when the disk is full
            raise Unusable(*_NO_FILE) from None
        events = list(_innermost(events))
        if any(event.args.provider not in HOST_PROVIDERS for event in events):
            raise Unusable("device", "some nodes run on a device")
        own_ns, timed = _profilers_ns(events), []
        for event in events:
            args, stated = event.args, model.find(event.name.removesuffix("_kernel_time"))
            node = Node(
                args.op_name,
                _operands(bytes(args.input_type_shape)),
                _operands(bytes(args.output_type_shape)),
                int(args.parameter_size),
                stated.weights,
                stated.equation,
            )
            timed.append(Timed(node, stated, event.dur * 1000 - own_ns))
        return _without_log(timed, events)


class _Arguments(msgspec.Struct, gc=False):
    op_name: str = ""
    provider: str = ""
    parameter_size: str = "0"
    input_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    output_type_shape: msgspec.Raw = msgspec.Raw(b"[]")
    thread_scheduling_stats: msgspec.Raw = msgspec.Raw(b"")


class _Event(msgspec.Struct, gc=False):
    name: str
    ts: int
    dur: int
    """Both are in microseconds."""
    args: _Arguments


_decode_events = msgspec.json.Decoder(list[_Event]).decode
_decode_tensors = msgspec.json.Decoder(list[dict[str, tuple[int, ...]]]).decode


@lru_cache(maxsize=1024)
def _operands(text: bytes) -> tuple[Operand, ...]:
    return tuple(operand(*pair) for each in _decode_tensors(text) for pair in each.items())


def _discard_all() -> None:
    """The process may end in the middle of a run."""
    for profile in list(_kept):
        profile.discard()


def _memory_folder() -> str | None:
    """A container's root is often read-only, and a disk may stall."""
    return "/dev/shm" if "TMPDIR" not in os.environ and os.access("/dev/shm", os.W_OK) else None


def _innermost(events: list[_Event]) -> Iterator[_Event]:
    """Events are in the order of their ends, so one that holds others follows them."""
    last_start = -1
    for event in events:
        if (op := event.args.op_name) and not (op in _HOLD_NODES and event.ts <= last_start):
            last_start = event.ts
            yield event


def _profilers_ns(events: list[_Event]) -> int:
    """What it adds to each node's time. It spends about as long again between two nodes."""
    idle = sorted(event.dur for event in events if event.args.op_name in _DO_NO_WORK)
    if len(idle) >= 4:
        middle = idle[len(idle) // 4 : -len(idle) // 4]
        return max(0, 1000 * sum(middle) // len(middle) - _DISPATCH_NS)
    gaps = [later.ts - event.ts - event.dur for event, later in pairwise(events)]
    return max(0, round(1000 * median(gaps))) if gaps else 0


def _without_log(timed: list[Timed], events: list[_Event]) -> list[Timed]:
    """`run_async` runs on any thread of the pool, whose log we cannot empty beforehand."""
    log_ns = len(events[0].args.thread_scheduling_stats) * _LOG_NS_A_BYTE if events else 0
    if log_ns > 50_000:
        if sum(each.stored_bytes for each in timed[0].node.outputs) < 65536:
            timed[0] = timed[0]._replace(ns=0)
        elif log_ns > _MOST_FOR_LOG * sum(each.ns for each in timed):
            raise Unusable("distorted", "the profiler's own time could not be told from a node's")
    return timed


at_shutdown(_discard_all)
atexit.register(_discard_all)  # for a process that never called `start`
after_fork(_kept.clear)
