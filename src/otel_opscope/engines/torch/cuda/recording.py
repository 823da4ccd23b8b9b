"""Tells a capture or a timeline which part is issuing work, from module calls and from ops."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from otel_opscope.engines.device_interface import begin_own_time, guarded_wrapper
from otel_opscope.engines.interface import Call, Op, Patch, guarded, op_timer, patch_lock
from otel_opscope.engines.torch.compilation import never_compiled
from otel_opscope.engines.torch.compiled.weights import address_of
from otel_opscope.engines.torch.cuda.parts import BrickCall, as_run, kernel_part, op_part
from otel_opscope.engines.torch.cuda.state import gpu
from otel_opscope.engines.torch.eager.operands import describe
from otel_opscope.engines.torch.tensors import tensors_in
from otel_opscope.ops.table import UNNAMED
from otel_opscope.ops.triton_kernels import fused_cost

_APART = ("Linear", "FusedAttention")

current_recording: ContextVar["Recording | None"] = ContextVar("opscope_recording", default=None)


def open_recording() -> "Recording | None":
    recording = current_recording.get()
    return recording if recording and recording.is_mine else None


class Weights(NamedTuple):
    """What names the ops of compiled code, in which no module is called."""

    products: Mapping[int, tuple[str, str | None]] = {}
    """By its weight's address, a product's brick and module."""
    groups_by_width: Mapping[int, int] = {}
    custom_ops: Mapping[tuple[str, str], tuple[str | None, Callable[..., Any]]] = {}
    """By a layer's name and an op's brick, the module and the cost of the op's arguments."""

    def product_in(self, arguments: Iterable[Any]) -> tuple[str, str | None] | None:
        return next(filter(None, map(self.products.get, map(address_of, arguments))), None)


class Recording:
    """Follows which brick is issuing work to the GPU, in a capture or a detailed step."""

    weight = 0
    """How many times the host's time for each watched op counts as a thunk."""
    spent_ns = 0
    takes_bricks = True
    """Whether it can time a model's bricks, and a user's own, as its parts."""
    weights = Weights()

    def __init__(self) -> None:
        self.root = BrickCall(UNNAMED, is_whole=False)
        self.stack = [self.root]
        self.is_open = True
        self._thread = threading.get_ident()

    @property
    def is_mine(self) -> bool:
        return self.is_open and self._thread == threading.get_ident() and not gpu.failed

    def enter(self, part: BrickCall, device: Any = None) -> None:
        self.stack.append(part)
        self._switch(device)

    def leave(self, part: BrickCall) -> None:
        if part in self.stack:
            del self.stack[self.stack.index(part) :]
            self._switch(None)

    def divide(self) -> None:
        self._switch(None)

    def pass_by(self) -> None:
        """Called at each brick that it does not take."""

    def cut(self, device: Any) -> None:
        """What is issued from now on belongs to the top of the stack."""
        raise NotImplementedError

    def saw_op(self, op: Any, arguments: Mapping[str, Any]) -> None:
        pass

    def watch_ops(self, weights: Weights) -> None:
        if (ops := _this_thread.watcher) is None:
            ops = _this_thread.watcher = _OpWatcher().__enter__()
        self.weights = weights
        if self not in ops.recordings:
            ops.recordings.append(self)
        ops.watch_launches()

    def stop_watching_ops(self) -> None:
        """Stops seeing ops. The mode stays if an outer recording, such as a step, needs it."""
        if (ops := _this_thread.watcher) is None or self not in ops.recordings:
            return
        ops.recordings.remove(self)
        if not ops.recordings:
            ops.stop_watching_launches()
            remove_idle_watcher(even_in_inference_mode=ops.began_in_inference_mode)

    @contextmanager
    def own_time(self) -> Iterator[None]:
        """Counts the time inside it as overhead, and not as the host's time to issue an op."""
        ours = begin_own_time()
        try:
            yield
        finally:
            ours.end()
            self.spent_ns += ours.end_ns - ours.start_ns

    def _switch(self, device: Any) -> None:
        if self.is_mine:
            with self.own_time(), gpu:
                self.cut(device)


class Marked:
    """Calls a module or function on a device, and tells the open recording whose work that is."""

    def __init__(
        self,
        target: Callable[..., Any],
        new_part: Callable[[], BrickCall],
        cost: Callable[..., Any] | None,
        subject: object,
    ) -> None:
        self._target, self._new_part, self._cost, self._subject = target, new_part, cost, subject

    @never_compiled(nor_callees=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recording = current_recording.get()
        if recording is None or not recording.is_mine:
            return self._target(*args, **kwargs)
        if not recording.takes_bricks:
            recording.pass_by()
            return self._target(*args, **kwargs)
        part, first = self._new_part(), next(tensors_in(args), None)
        recording.enter(part, None if first is None else first.device)
        try:
            result = self._target(*args, **kwargs)
        finally:
            recording.leave(part)
        with recording.own_time(), guarded:
            if (output := next(tensors_in(result), None)) is not None and not output.is_nested:
                part.dtype = as_run(part.op, part.dtype or output.dtype)
                part.cost = self._cost and self._cost(self._subject, args, kwargs, result)
        return result


class _OpWatcher(TorchDispatchMode):  # type: ignore[misc]
    """Shows each op to the innermost recording. With none, it passes everything through."""

    supports_higher_order_operators = True
    _launches: Patch | None = None

    def __init__(self) -> None:
        super().__init__()
        self.recordings: list[Recording] = []
        self.began_in_inference_mode = torch.is_inference_mode_enabled()

    @property
    def recording(self) -> Recording | None:
        return self.recordings[-1] if self.recordings and self.recordings[-1].is_mine else None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Makes compiled code run as it is under this mode, and not compile again."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, part, kwargs = self.recording, None, kwargs or {}
        if recording is not None and hasattr(op, "_schema"):
            with recording.own_time(), guarded:
                part = self._part(recording, op, args, kwargs)
        return self.issue(part, op, args, kwargs)

    def watch_launches(self) -> None:
        """Patches Inductor's launcher, since its kernels do not go through the dispatcher."""
        module = sys.modules.get("torch._inductor.runtime.triton_heuristics")
        if self._launches is None and (owner := getattr(module, "CachingAutotuner", None)):
            with patch_lock():
                if owner not in _launch_patches or _launch_patches[owner].is_stale:
                    launch = guarded_wrapper(owner.run, _launch)
                    _launch_patches[owner] = Patch(owner, "run", launch, "CUDA graphs")
                self._launches = _launch_patches[owner]
                self._launches.hold()

    def stop_watching_launches(self) -> None:
        if patch := self._launches:
            with patch_lock():
                self._launches = None
                patch.release()

    def issue(self, part: BrickCall | None, op: Any, args: Any, kwargs: Any) -> Any:
        if (recording := self.recording) is None or part is None:
            return op(*args, **kwargs)
        first = next(tensors_in(args), None)
        recording.enter(part, None if first is None else first.device)
        thunk = issuing(part.brick, recording.weight) if recording.weight else None
        try:
            return op(*args, **kwargs)
        finally:
            if thunk:
                thunk.end()
            recording.leave(part)

    def _part(self, recording: Recording, op: Any, args: Any, kwargs: Any) -> BrickCall | None:
        if op.is_view:
            return None
        schema, outer, weights = op._schema, recording.stack[-1], recording.weights
        given = {
            each.name: args[at] if at < len(args) else kwargs.get(each.name, each.default_value)
            for at, each in enumerate(schema.arguments)
        }
        recording.saw_op(op, given)
        if outer.is_whole or _stays_on_host(given):
            return None
        part = op_part(schema.name, describe([*given.values()]), weights.groups_by_width)
        if outer is not recording.root and part.brick not in _APART:
            return None
        part.path = outer.path
        if part.brick == "Linear" and (known := weights.product_in(given.values())):
            (part.brick, part.path), part.category = known, None
        elif name := given.get("layer_name"):
            key = getattr(name, "value", name), part.brick  # vLLM wraps the text
            if layer := weights.custom_ops.get(key):
                part.path, part.cost = layer[0], layer[1]((*given.values(),))
        return part


def _stays_on_host(arguments: dict[str, Any]) -> bool:
    """Whether an op works only on the CPU, as those do with which a server prepares a batch."""
    if (device := arguments.get("device")) is not None:
        return bool(getattr(device, "type", device) == "cpu")
    tensors = [*tensors_in(arguments)]
    return bool(tensors) and all(each.is_cpu for each in tensors)


class _ThisThread(threading.local):
    watcher: _OpWatcher | None = None
    """A mode can be removed only from the top of torch's stack. It is not there under another
    mode, or inside an op, where vLLM ends and begins captures. The next recording then reuses it.
    """


_this_thread = _ThisThread()
_launch_patches: dict[type, Patch] = {}


def remove_idle_watcher(*, even_in_inference_mode: bool = False) -> None:
    """Takes this thread's mode off torch's stack, if no recording needs it and that is safe.

    An inference mode that began after it would restore its dispatch key on ending, and with no mode
    there every op would fail.
    """
    ops = _this_thread.watcher
    is_idle = ops and not ops.recordings and _get_current_dispatch_mode() is ops
    if ops and is_idle and (even_in_inference_mode or not torch.is_inference_mode_enabled()):
        _this_thread.watcher = None
        ops.__exit__(None, None, None)


def _launch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs one of Inductor's kernels as a brick of its own, while some thread watches ops."""
    watcher, part = _this_thread.watcher, None
    recording = watcher and watcher.recording
    if not (watcher and recording and recording.stack[-1] is recording.root):
        return original(*args, **kwargs)
    with recording.own_time(), guarded:
        kernel, *values = args
        part = kernel_part(kernel.inductor_meta.get("kernel_name") or kernel.fn.__name__)
        given = dict(zip(kernel.fn.arg_names, describe(values), strict=False))
        part.cost = fused_cost(kernel.fn.src, given)
    return watcher.issue(part, original, args, kwargs)


def issuing(name: str, weight: int) -> Call:
    """An open thunk that counts `weight` times."""
    return op_timer(Op(name, device=None))._begin(weight)
