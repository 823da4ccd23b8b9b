"""Writes steps and their calls in Chrome's trace event format, which Perfetto opens.

Events on one track must nest exactly, or Perfetto drops some. Steps overlap, and so may a step's
calls, so each event goes on the first track where it fits.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from otel_opscope.data.step import Region, StepRecord

_WHOLE = "Unattributed"
_STEP_FACTS = ("sequences", "context_tokens", "input_tokens", "output_tokens", "error")


class _Facts(msgspec.Struct, omit_defaults=True, gc=False):
    module: str | None = None
    shape: str | None = None
    flops: int | None = None
    bytes: int | None = None
    floor_ns: int | None = None
    gpu_ns: int | None = None
    self_ns: int | None = None
    brick: str | None = None
    """Of a block that is named for its module, the brick that its self time counts as."""


class ProcessEvents:
    """Encodes the steps of one process, which may come in any order."""

    def __init__(self, pid: int, name: str) -> None:
        self._pid = pid
        self._names = [self._naming("process_name", 0, name)]
        """The events that name the process and its tracks, until they are written."""
        self._tracks: dict[str, list[int]] = defaultdict(list)
        self._free_from_ns: dict[int, int] = {}
        """By track, when the last event of the earlier steps ended."""

    def encode(self, step: StepRecord) -> bytes:
        """A step's events, to pass to `chrome_trace`. Time 0 is a `start_unix_ns` of 0."""
        title, open_ends, events = step.model or "steps", defaultdict[int, list[int]](list), []
        calls = sorted(_named(step), key=lambda each: (each[0].start_ns, -each[0].duration_ns))
        for call, name, facts in calls:
            start_ns = step.start_unix_ns + call.start_ns
            where = f"{title} on the device" if call.clock == "device" else title
            events.append(
                {
                    "ph": "X",
                    "name": name,
                    "cat": call.category or call.kind,
                    "pid": self._pid,
                    "tid": self._place(where, start_ns, start_ns + call.duration_ns, open_ends),
                    "ts": start_ns / 1000,
                    "dur": call.duration_ns / 1000,
                    "args": facts,
                }
            )
        self._free_from_ns.update({track: ends[0] for track, ends in open_ends.items()})
        names, self._names = self._names, []
        return msgspec.json.encode(names + events)[1:-1]

    def _place(
        self, title: str, start_ns: int, end_ns: int, open_ends: dict[int, list[int]]
    ) -> int:
        """The first track of that title on which the event nests exactly, or a new one."""
        for track in self._tracks[title]:
            if self._free_from_ns[track] <= start_ns:
                ends = open_ends[track]
                while ends and ends[-1] <= start_ns:
                    ends.pop()
                if not ends or end_ns <= ends[-1]:
                    break
        else:
            track = len(self._free_from_ns) + 1
            self._free_from_ns[track] = start_ns
            self._tracks[title].append(track)
            self._names.append(self._naming("thread_name", track, title))
        open_ends[track].append(end_ns)
        return track

    def _naming(self, what: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": what, "pid": self._pid, "tid": track, "args": {"name": name}}


def _named(step: StepRecord) -> Iterator[tuple[Region, str, object]]:
    counts = {name: n for name in _STEP_FACTS if (n := getattr(step, name)) not in (None, "")}
    yield step.whole, step.kind, counts | msgspec.to_builtins(_facts(step.whole, None))
    callers = {call.parent for call in step.regions}
    for position, call in enumerate(step.regions):
        name, facts = call.name, _facts(call, call.self_ns)
        # A block of the model lasts as long as all that it calls. Its brick is only what is left.
        if position in callers and call.clock != "device" and (call.module or name == _WHOLE):
            name, facts.brick = call.module or "the whole model", name
        yield call, name, facts


def _facts(call: Region, self_ns: int | None) -> _Facts:
    floor_ns = None if call.floor_ns is None else round(call.floor_ns)
    return _Facts(call.module, call.shape, call.flops, call.bytes, floor_ns, call.gpu_ns, self_ns)


def chrome_trace(encoded_steps: Iterable[bytes]) -> bytes:
    return b'{"displayTimeUnit":"ns","traceEvents":[\n%b\n]}\n' % b",\n".join(encoded_steps)
