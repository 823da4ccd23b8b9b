"""Every CUDA call that we make. None of them waits for the device.

Events and streams are torch's, which picks the context. Only twins need `cuda-bindings`.
"""

import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch

from otel_opscope.engines.torch.cuda.layout import Edge, EventPlace, Node

_CYCLES_A_NS = 2  # a slower GPU spins for longer, and a faster one is caught by `Timeline`


class DriverError(RuntimeError):
    pass


class Stream(NamedTuple):
    device: int
    handle: int


class DeviceEvent:
    """An event that has been recorded on a stream."""

    copied: Any = None
    """A tensor on the host, which is filled by the time that the event is done."""

    def __init__(self, device: int, inner: Any) -> None:
        self.device, self.inner, self._process = device, inner, os.getpid()

    def __del__(self, getpid: Any = os.getpid, keep: Any = ctypes.pythonapi.Py_IncRef) -> None:
        # torch's destructors call CUDA, which fails in a forked child and so aborts it.
        if getpid() != self._process:
            keep(ctypes.py_object((self.inner, self.copied)))


class Driver:
    """Makes our CUDA calls, through torch and `cuda-bindings`."""

    def stream(self, device: Any = None) -> Stream | None:
        """The current stream there; None for another kind of device, or before CUDA has started."""
        if not (torch.version.cuda and torch.cuda.is_initialized()):
            return None
        if not isinstance(device, int | None) and torch.device(device).type != "cuda":
            return None
        current = torch.cuda.current_stream(device)
        return Stream(current.device_index, current.cuda_stream)

    def device_count(self) -> int:
        return int(torch.cuda.device_count())

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def mark(self, stream: Stream) -> DeviceEvent:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._as_torch(stream))
        return DeviceEvent(stream.device, event)

    def copy_to_host(self, tensor: Any, stream: Stream) -> DeviceEvent:
        copied = tensor.to("cpu", non_blocking=True)
        event = self.mark(stream)
        event.copied = copied
        return event

    def is_done(self, event: DeviceEvent) -> bool:
        with self._relaxed_on(event.device):
            return bool(event.inner.query())

    def is_idle(self, stream: Stream) -> bool:
        with self._relaxed_on(stream.device):
            return bool(self._as_torch(stream).query())

    def between_ns(
        self, events: Iterable[tuple[DeviceEvent, DeviceEvent]], device: int
    ) -> list[int]:
        with self._relaxed_on(device):
            return [round(start.inner.elapsed_time(end.inner) * 1e6) for start, end in events]

    def spin(self, stream: Stream, ns: int, kernels: int = 1) -> None:
        with torch.cuda.device(stream.device), torch.cuda.stream(self._as_torch(stream)):
            for _ in range(kernels):
                torch.cuda._sleep(ns * _CYCLES_A_NS)

    def allocations(self, device: int) -> int:
        """How many tensors torch has ever made there; always 0 if its allocator does not count."""
        if torch.cuda.get_allocator_backend() != "native":
            return 0
        return int(torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]["allocated"])

    def random_offset(self, device: int) -> int:
        """The generator's place, which moves when a graph that draws random numbers is replayed."""
        return int(torch.cuda.default_generators[device].get_offset())

    @cached_property
    def api(self) -> Any:
        """The driver module of `cuda-bindings`; None if that is not installed."""
        try:
            from cuda.bindings import driver
        except ImportError:
            return None
        return driver

    def graph_in_capture(self, stream: Stream) -> Any:
        """The graph that the stream is capturing; None once the capture has failed."""
        status, _, graph = self._call("cuStreamGetCaptureInfo", stream.handle)[:3]
        return graph if status.name == "CU_STREAM_CAPTURE_STATUS_ACTIVE" else None

    def node_count(self, graph: Any) -> int:
        return int(self._call("cuGraphGetNodes", graph)[1])

    def describe(self, graph: Any) -> tuple[list[Any], list[Node], list[Edge]]:
        """Gives a graph's node handles, its nodes, and the edges between their positions."""
        handles = self._call("cuGraphGetNodes", graph, self.node_count(graph))[0]
        positions = {int(handle): at for at, handle in enumerate(handles)}
        edges = []
        if count := self._call("cuGraphGetEdges", graph)[-1]:
            ends = zip(*self._call("cuGraphGetEdges", graph, count)[:2], strict=True)
            edges = [
                Edge(positions[int(source)], positions[int(target)]) for source, target in ends
            ]
        return handles, [self._node(handle) for handle in handles], edges

    def clone(self, graph: Any, handles: Sequence[Any]) -> tuple[Any, list[Any]]:
        (copy,) = self._call("cuGraphClone", graph)
        return copy, [self._call("cuGraphNodeFindInClone", each, copy)[0] for each in handles]

    def instantiate(
        self, graph: Any, handles: Sequence[Any], events: Sequence[tuple[DeviceEvent, EventPlace]]
    ) -> Any:
        """A runnable copy of `graph`, with these events wired in."""
        with torch.cuda.device(device := events[0][0].device):
            copy, nodes = self.clone(graph, handles)
            try:
                for event, (after, before) in events:
                    earlier, handle = [nodes[at] for at in after], event.inner.cuda_event
                    (node,) = self._call(
                        "cuGraphAddEventRecordNode", copy, earlier, len(earlier), handle
                    )
                    if later := [nodes[at] for at in before]:
                        ends = [node] * len(later), later
                        self._call("cuGraphAddDependencies", copy, *ends, None, len(later))
                return self._call("cuGraphInstantiate", copy, 0)[0]
            finally:
                self.destroy_graph(copy, device)

    def launch(self, runnable: Any, stream: Stream) -> None:
        with torch.cuda.device(stream.device):
            self._call("cuGraphLaunch", runnable, stream.handle)

    def destroy_graph(self, graph: Any, device: int) -> None:
        with self._relaxed_on(device):
            self._call("cuGraphDestroy", graph)

    def destroy_runnable(self, runnable: Any, device: int) -> None:
        with self._relaxed_on(device):
            self._call("cuGraphExecDestroy", runnable)

    @contextmanager
    def _relaxed_on(self, device: int) -> Iterator[None]:
        """Makes the calls inside it safe while other threads capture.

        A bare call could end another thread's capture, or make a context on device 0.
        """
        with torch.cuda.device(device):
            if self.api is None:
                yield
                return
            exchange = "cuThreadExchangeStreamCaptureMode"
            (usual,) = self._call(exchange, self._relaxed)
            try:
                yield
            finally:
                self._call(exchange, usual)

    @cached_property
    def _relaxed(self) -> Any:
        return self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def _as_torch(self, stream: Stream) -> Any:
        if not stream.handle:
            return torch.cuda.default_stream(stream.device)
        return torch.cuda.ExternalStream(stream.handle, stream.device)

    def _node(self, handle: Any) -> Node:
        (kind,) = self._call("cuGraphNodeGetType", handle)
        kind = kind.name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()
        if kind != "kernel":
            return Node(kind)
        # A kernel that cannot be named is no fault: its graph just gets no twin.
        status, given = self.api.cuGraphKernelNodeGetParams(handle)
        if not int(status):
            lookups = (self.api.cuFuncGetName, given.func), (self.api.cuKernelGetName, given.kern)
            for name_of, function in lookups:
                if int(function) and (name := name_of(function)[1]):
                    return Node(kind, name.decode(errors="replace"))
        return Node(kind)

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        # Before CUDA 13, the calls that know of edge data have `_v2` in their names.
        call = getattr(self.api, f"{name}_v2", None) or getattr(self.api, name)
        status, *results = call(*arguments)
        if int(status):
            raise DriverError(f"{name} gave {status.name}")
        return list(results)
