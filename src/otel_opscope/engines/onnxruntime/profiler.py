"""Has ONNX Runtime time the nodes of one run, and reads what it wrote.

It can write only to a file. Each run gets a private folder, which is removed as the run or the
process ends. Only a SIGKILL during a profiled run leaves one behind.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from heapq import nsmallest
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
# A plain run of a chain of Squeeze and Unsqueeze nodes takes about this for each.
_DISPATCH_NS = 600
_kept: set["Profile"] = set()  # those that have a folder


class Unusable(Exception):
    """A run's profile cannot be used. Its arguments are a label and a reason."""


class Timed(NamedTuple):
    """A node of a profiled run: as the profile and the model's file give it, and its time."""

    node: Node
    stated: Stated
    ns: int
    """Less the profiler's own time, so it may be a little below 0."""


class Profile:
    """The profile of one run. Give `options` to the run, then `read`, and in any case `discard`."""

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
    """Removes the folders of runs that are under way as the process ends."""
    for profile in list(_kept):
        profile.discard()


def _memory_folder() -> str | None:
    """Prefers memory, since a container's root is often read-only, and a disk may stall."""
    return "/dev/shm" if "TMPDIR" not in os.environ and os.access("/dev/shm", os.W_OK) else None


def _innermost(events: list[_Event]) -> Iterator[_Event]:
    """Leaves out nodes that hold others. Events are in order of their ends, so those come after."""
    last_start = -1
    for event in events:
        if (op := event.args.op_name) and not (op in _HOLD_NODES and event.ts <= last_start):
            last_start = event.ts
            yield event


def _profilers_ns(events: list[_Event]) -> int:
    """Estimates what the profiler adds to each node's time, from the nodes that do no work.

    Most of those also wait for memory that the node before has evicted, as they would in a plain
    run. Only the quickest find the caches warm, and take just the profiler's time and a dispatch.
    A graph with too few has the gaps between nodes, where the profiler spends about as long again.
    """
    if quickest := sum(event.args.op_name in _DO_NO_WORK for event in events) // 4:
        microseconds = sum(nsmallest(quickest, (event.dur for event in events)))
        return max(0, 1000 * microseconds // quickest - _DISPATCH_NS)
    gaps = [later.ts - event.ts - event.dur for event, later in pairwise(events)]
    return max(0, round(1000 * median(gaps))) if gaps else 0


def _without_log(timed: list[Timed], events: list[_Event]) -> list[Timed]:
    """Keeps the writing of a long pool log out of the first node's time, or refuses the profile.

    `run_async` runs on any thread of the pool, whose log we cannot empty beforehand.
    """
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
