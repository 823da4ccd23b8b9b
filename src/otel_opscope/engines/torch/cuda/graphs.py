"""What we know of each captured graph, and its twin: a copy with events between its bricks.

A twin is made when first needed, and freed with its graph or when others need the room. Branches on
side streams run one after another in it.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from otel_opscope.engines.interface import Step, drop
from otel_opscope.engines.torch.cuda.driver import DeviceEvent, Stream
from otel_opscope.engines.torch.cuda.layout import Edge, Node, event_places
from otel_opscope.engines.torch.cuda.parts import BrickCall
from otel_opscope.engines.torch.cuda.readings import event_bias_ns, unbiased
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.ops.kernel_names import short_name

MAX_TWIN_NODES = 2048
"""Of all twins together, events included, unless one alone has more. Each takes device memory."""
MAX_BLUEPRINT_NODES = 65_536
"""Of all blueprints together. A node takes about 3 kB of the host's memory."""

graph_in_capture: ContextVar["CapturedGraph | None"] = ContextVar("opscope_graph", default=None)
_blueprint_nodes: "weakref.WeakKeyDictionary[CapturedGraph, int]" = weakref.WeakKeyDictionary()
_twins: OrderedDict[int, "weakref.ref[Twin]"] = OrderedDict()  # least recently used first


class Blueprint:
    """A copy of a graph as it was captured, and the part that made each node."""

    def __init__(
        self,
        source: Any,
        handles: list[Any],
        nodes: list[Node],
        edges: list[Edge],
        parts: list[BrickCall],
        device: int,
    ) -> None:
        self.nodes, self.edges, self.parts = nodes, edges, parts
        self.graph, self.handles = gpu.driver.clone(source, handles)
        _free_with(self, gpu.driver.destroy_graph, self.graph, device)


class NodeGroup(NamedTuple):
    """The nodes between two events."""

    part: BrickCall
    size: int
    kernel: str | None = None


def groups_of(nodes: list[Node], parts: list[BrickCall], split_kernels: bool) -> list[NodeGroup]:
    """Divides a graph's nodes into the groups that a twin times: by brick call, or one by one."""
    if not split_kernels:
        return [NodeGroup(part, len(list(run))) for part, run in groupby(parts)]
    names = (short_name(node.kernel) if node.kernel else node.kind for node in nodes)
    return [NodeGroup(part, 1, name) for part, name in zip(parts, names, strict=True)]


class Twin:
    """A runnable copy of a graph, with an event between each brick and the next."""

    def __init__(
        self, graph: "CapturedGraph", plan: Blueprint, stream: Stream, split: bool
    ) -> None:
        self.graph, self.split = weakref.ref(graph), split
        self.groups = groups_of(plan.nodes, plan.parts, split)
        self.size = len(plan.nodes) + len(self.groups) + 1
        _make_room(self.size)
        # torch makes an event when it is first recorded.
        self.events = [gpu.driver.mark(stream) for _ in range(len(self.groups) + 1)]
        places = event_places([group.size for group in self.groups], plan.edges)
        placed = list(zip(self.events, places, strict=True))
        self.runnable = gpu.driver.instantiate(plan.graph, plan.handles, placed)
        _free_with(self, gpu.driver.destroy_runnable, self.runnable, stream.device, self.events)


class TwinRun:
    """One launch of a twin. The next plain replay of its graph gives the bias of its events."""

    _plain: tuple[DeviceEvent, DeviceEvent] | None = None
    end: DeviceEvent
    follow_up_ns = 0
    """The overhead of timing that replay."""

    def __init__(self, twin: Twin) -> None:
        self.groups, self.raw_ns = twin.groups, list[int]()
        self._twin: Twin | None = twin
        self._is_followed = False
        self._bias_ns: float | None = None

    def follow(self, plain: tuple[DeviceEvent, DeviceEvent] | None, overhead_ns: int) -> None:
        """Takes the events round the graph's next replay, or None if that was the twin again."""
        self._plain, self.follow_up_ns, self._is_followed = plain, overhead_ns, True

    def is_read(self) -> bool:
        """Reads its events if the device has passed them. Until then, a launch would overwrite
        them.
        """
        with gpu.lock:
            if self._twin and (raw := gpu.between_ns(list(pairwise(self._twin.events)), self.end)):
                self.raw_ns, self._twin = raw, None
            return self._twin is None

    def is_ready(self, patient: bool) -> bool:
        """Whether its times can be had. If `patient`, it also waits for the next plain replay."""
        if not self.is_read():
            return False
        if (plain := self._plain) is None:
            return self._is_followed or not patient
        if (plain_ns := gpu.between_ns([plain], plain[1])) is None:
            return False
        self._bias_ns = gpu.twin_bias_ns[self.end.device] = event_bias_ns(self.raw_ns, plain_ns[0])
        return True

    def times_ns(self) -> list[int] | None:
        """Each group's time. With no plain replay of its own, it takes the device's latest bias."""
        bias_ns = gpu.twin_bias_ns.get(self.end.device) if self._bias_ns is None else self._bias_ns
        sizes = (group.size for group in self.groups)
        return None if bias_ns is None else unbiased(self.raw_ns, sizes, bias_ns)


class CapturedGraph:
    """One of the host's graphs: whether it may have a twin, and the twin if it has one."""

    blueprint: Blueprint | None = None
    twin: Twin | None = None
    last_run: TwinRun | None = None
    needs_plain: TwinRun | None = None
    """The twin's run that the next replay is to be timed for."""
    has_replayed = False
    """Only a replay shows for certain whether it draws random numbers."""
    unsampled = 0
    """Its replays outside steps, since the last that was timed."""
    charges: tuple[Callable[[Step], None], ...] = ()
    """Each adds to a step the cost of a model that was called in the capture."""
    _refusal_is_counted = False

    def __init__(self, device: int | None, refusal: str | None) -> None:
        self.device, self.refusal = device, refusal

    @property
    def is_ready(self) -> bool:
        """Whether it already gets all the timing that it ever will."""
        return self.has_replayed or self.blueprint is None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        self.blueprint = self.twin = None
        _blueprint_nodes.pop(self, None)

    def keep(self, blueprint: Blueprint) -> None:
        """Keeps the graph's blueprint.

        With no room, the smallest graphs give way, since a server decodes with its largest.
        """
        self.blueprint, _blueprint_nodes[self] = blueprint, len(blueprint.nodes)
        excess = sum(_blueprint_nodes.values()) - MAX_BLUEPRINT_NODES
        while excess > 0:
            smallest, nodes = min(_blueprint_nodes.items(), key=itemgetter(1))
            smallest.refuse("too_many_graphs")
            excess -= nodes

    def twin_for(self, stream: Stream, split_kernels: bool) -> Twin | None:
        """Gives the twin to launch; None, with a counted reason, if this replay must be timed
        whole.
        """
        if self.blueprint is None:
            if not self._refusal_is_counted:
                self._refusal_is_counted = True
                drop("twin", self.refusal or "capture_not_seen")
            return None
        if self.last_run:
            self.last_run.is_ready(patient=True)  # our thread may not have looked yet
        if not self.is_ready or (self.needs_plain and stream.device not in gpu.twin_bias_ns):
            drop("twin", "calibrating")
            return None
        if self.last_run and not self.last_run.is_read():
            drop("twin", "busy")
            return None
        with gpu.lock:
            if gpu.capturing:
                return None
            if self.twin is None or self.twin.split != split_kernels:
                self.twin = None
                self.twin = Twin(self, self.blueprint, stream, split_kernels)
            twin = self.twin
            _twins.pop(id(twin), None)
            _twins[id(twin)] = weakref.ref(twin)
        return twin


def _make_room(size: int) -> None:
    """Drops the least recently used twins, until one of this size fits."""
    with gpu.lock:
        held = {key: twin for key, reference in _twins.items() if (twin := reference())}
        excess = size + sum(twin.size for twin in held.values()) - MAX_TWIN_NODES
        for key in list(_twins):
            if (twin := held.pop(key, None)) and excess <= 0:
                continue
            del _twins[key]
            if twin and (graph := twin.graph()):
                excess, graph.twin = excess - twin.size, None
        twin = None
    gpu.free_what_is_unused()


def _free_with(owner: object, destroy: Any, handle: Any, device: int, *kept: object) -> None:
    """Queues a handle to be destroyed when its owner dies. `kept` must outlive the handle.

    It is never destroyed at once, since the collector may run during a capture.
    """

    process = os.getpid()

    def free(*_: object) -> None:
        if os.getpid() == process:  # a forked child cannot call CUDA
            destroy(handle, device)

    weakref.finalize(owner, gpu.unfreed.append, partial(free, *kept)).atexit = False
