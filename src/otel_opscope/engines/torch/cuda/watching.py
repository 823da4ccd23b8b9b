"""Patches `torch.cuda.CUDAGraph`, through which every maker of graphs in torch goes.

`shutdown()` undoes the patches and frees every twin. A graph that was captured while they were off
is only ever timed whole.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from otel_opscope.engines.device_interface import follow_lifecycle, spend
from otel_opscope.engines.interface import Host, now, patch_lock
from otel_opscope.engines.torch.compilation import never_compiled
from otel_opscope.engines.torch.cuda.capture import GraphCapture
from otel_opscope.engines.torch.cuda.graphs import CapturedGraph, graph_in_capture
from otel_opscope.engines.torch.cuda.recording import current_recording
from otel_opscope.engines.torch.cuda.replays import replay
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.engines.torch.cuda.timeline import Timeline

Method = Callable[..., Any]

_graphs: WeakKeyDictionary[Any, CapturedGraph] = WeakKeyDictionary()
_captures: WeakKeyDictionary[Any, GraphCapture] = WeakKeyDictionary()
_patches: list[Host] = []
_wanted = False


def start() -> None:
    global _wanted
    _wanted = True
    _patch_or_undo()


def stop() -> None:
    global _wanted
    _wanted = False
    _patch_or_undo()


def _patch_or_undo() -> None:
    with patch_lock():
        if _wanted and not gpu.is_shut_down:
            if not _patches:
                _patches.append(host := Host("CUDA graphs"))
                _patch(host)
            if gpu.level != "off":
                _ = gpu.driver.api  # or the first timed step would pay for importing it
            return
        if not _patches or gpu.capturing:  # a capture's end must still reach us
            return
        _patches.pop().undo()
        _graphs.clear()  # unseen, a graph may be captured anew, and its twin would not follow
    with gpu:
        gpu.free_what_is_unused()


def _patch(host: Host) -> None:
    kind = torch.cuda.graphs.CUDAGraph  # a host may have put a subclass in `torch.cuda`
    # `replay` is patched beneath torch's own hooks, which must run for a twin as well.
    wanted = [(kind.__mro__[1], "replay", _replaying), (kind, "capture_begin", _beginning)]
    wanted += [(kind, name, _ending) for name in ("capture_end", "capture_end_pre")]
    wanted += [(kind, name, _exposing) for name in _EXPOSING] + [(kind, "reset", _resetting)]
    for owner, name, wrap in wanted:
        if name in vars(owner):
            original = getattr(owner, name)
            host.replace(owner, name, functools.wraps(original)(wrap(original)))


follow_lifecycle(_patch_or_undo, _patch_or_undo)  # after `gpu` has heard


def _replaying(original: Method) -> Method:
    @never_compiled(nor_callees=True)
    def replaying(self: Any) -> None:
        if gpu.level == "off":
            original(self)
            return
        if (graph := _graphs.get(self)) is None:
            device = getattr(self, "_capture_device", None)
            graph = _graphs[self] = CapturedGraph(device, "capture_not_seen")
        replay(graph, original, self)

    return replaying


def _beginning(original: Method) -> Method:
    @never_compiled(nor_callees=True)
    def capture_begin(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(timeline := current_recording.get(), Timeline) and timeline.is_open:
            timeline.spoil()
        with gpu.lock:
            if not gpu.failed:
                with gpu:
                    gpu.free_what_is_unused()
            was_capturing = self in gpu.capturing
            gpu.capturing.add(self)
        try:
            result = original(self, *args, **kwargs)
        except BaseException:
            if not was_capturing:
                gpu.capturing.discard(self)
            raise
        if gpu.level != "off":
            start_ns = now()
            with gpu:
                _follow(self)
            spend(now() - start_ns)
        return result

    return capture_begin


def _follow(owner: Any) -> None:
    if (stream := gpu.driver.stream()) is None:
        return
    graph = _graphs[owner] = CapturedGraph(stream.device, None)
    graph_in_capture.set(graph)
    if gpu.level != "full":
        graph.refuse("capture_not_seen")
    elif gpu.driver.api is None:
        graph.refuse("no_cuda_bindings")
    else:
        capture = _captures[owner] = GraphCapture(graph, stream)
        capture.begin()


def _ending(original: Method) -> Method:
    @never_compiled(nor_callees=True)
    def capture_end(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        graph_in_capture.set(None)
        if capture := _captures.pop(self, None):
            start_ns = now()
            with gpu:
                capture.let_go()
                if not gpu.failed:
                    capture.keep_blueprint()
            spend(now() - start_ns + capture.spent_ns)
        try:
            return original(self, *args, **kwargs)
        except BaseException:
            _graphs.pop(self, None)
            raise
        finally:
            gpu.capturing.discard(self)
            with gpu:
                _patch_or_undo()

    return capture_end


# Whoever has a graph's handle may change it, and the twin would not follow.
_EXPOSING = ("raw_cuda_graph", "raw_cuda_graph_exec", "set_raw_cuda_graph_exec")
# These callers, by package and function, are known to leave it as it is.
_ONLY_READING = {("sglang", "_upload_cuda_graph")}


def _exposing(original: Method) -> Method:
    def exposing(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        package = str(caller.f_globals.get("__name__")).partition(".")[0]
        if (graph := _graphs.get(self)) and (package, caller.f_code.co_name) not in _ONLY_READING:
            graph.refuse("may_be_updated")
        return original(self, *args, **kwargs)

    return exposing


def _resetting(original: Method) -> Method:
    def reset(self: Any) -> Any:
        _graphs.pop(self, None)
        return original(self)

    return reset
