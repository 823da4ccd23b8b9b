"""Hears of chosen ATen ops, whoever calls them, through a key of torch's dispatcher.

A kernel of ours is registered for each of those ops, under a key that torch keeps spare. It runs
only on a thread that has turned the key on, and hands the call on to the kernel that would have had
it. Unlike a mode or a hook, the key is not among what layers check before taking a fast path, and
other ops never leave C++. With the key off, no op can tell that we are there.

Our kernels stay registered for good, since another thread could be inside one. While the key is on,
a traceback or a warning from an op shows our frames.
"""

import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import _C, _ops

from otel_opscope.engines.interface import Patch, fault, patch_lock
from otel_opscope.engines.torch.compilation import is_transforming, never_compiled

_KEY_NAME = "TESTING_ONLY_GenericMode"
# `register` finds these, so that a torch without them loses only this file's work.
_key: Any = None
_turn: Callable[[bool], object] = bool
_is_on: Callable[[], bool] = bool

_listener: ContextVar["Listener | None"] = ContextVar("opscope_op_listener", default=None)
# They stay for good: without them, every op would fail on a thread that has the key on.
_libraries: list[Any] = []
_compile_hooks: dict[str, Patch] = {}


class Listener:
    """Is asked about each registered op that its thread calls between `start` and `stop`."""

    is_cut_short = False
    """Whether it had to stop hearing, as when compiled code is about to run."""
    _outer: "Listener | None" = None
    _hook: Patch | None = None  # only between `start` and `stop`

    def stand_in(self, name: str, op: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
        """What to call in place of `op.redispatch`. The ops inside that call are not heard of."""
        raise NotImplementedError

    def start(self) -> None:
        """Begins to hear this thread's ops. The caller holds the patches' lock, as for `stop`."""
        was_cut_short, self.is_cut_short = self.is_cut_short, True  # in case this fails
        self._outer, self._hook = _listener.get(), _compile_hook()
        self._hook.hold()
        _listener.set(self)
        self.is_cut_short = was_cut_short
        _resume()

    def stop(self) -> None:
        """Stops hearing. It may follow a `start` that failed, or come out of turn after an
        interrupt.
        """
        hook, self._hook = self._hook, None
        if _listener.get() is self:
            _listener.set(self._outer)
        self._outer = None
        _resume()
        if hook:
            hook.release()


def listener() -> Listener | None:
    return _listener.get()


def register(names: Iterable[str]) -> None:
    """Registers our kernel for these ops, once for a process. An unknown name is passed over."""
    global _key, _turn, _is_on
    if _libraries:
        return
    if (_key := _C._parse_dispatch_key(_KEY_NAME)) is None:
        raise LookupError(f"torch has no dispatch key {_KEY_NAME}")
    _turn = partial(_C._dispatch_tls_set_dispatch_key_included, _key)
    _is_on = partial(_C._dispatch_tls_is_dispatch_key_included, _key)
    # `torch.library.Library` would take them away at exit, from under a thread that still runs.
    libraries: list[Any] = [_C._dispatch_library("IMPL", space, "") for space in ("_", "aten")]
    everything, aten = libraries
    everything.fallback(_KEY_NAME, torch.library.fallthrough_kernel, False)
    # Higher-order ops, such as `cond`, are dispatched in Python, and fall through by themselves.
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_key)
    for op in list(_ops._higher_order_ops.values()):
        op.fallthrough(_key)
    for name in names:
        packet = getattr(torch.ops.aten, name, None)
        for op in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
            if _C._dispatch_has_kernel(op.name()):  # others exist only in TorchScript
                aten.impl(op.name(), _KEY_NAME, partial(_kernel, name, op), True)
    try:  # if torch has changed how a kernel is called, that must fail here and not in the model
        _turn(True)
        torch.empty(0, device="cpu").relu()
    finally:
        _turn(False)
    _libraries.extend(libraries)


@never_compiled(nor_callees=False)
def unheard(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `target` with the key off, so that its ops run as fast as ever."""
    if not _is_on() or is_transforming():  # under `vmap` no formula covers them
        return target(*args, **kwargs)
    try:
        _turn(False)
        return target(*args, **kwargs)
    finally:
        _resume()


@never_compiled(nor_callees=True)
def _kernel(name: str, op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    target = op.redispatch
    try:
        _turn(False)
        try:
            if heard_by := _listener.get():
                target = heard_by.stand_in(name, op, args)
        except Exception as error:
            fault(error)
        return target(keys.remove(_key), *args, **kwargs)
    finally:
        _resume()


@never_compiled(nor_callees=True)
def _resume() -> None:
    """Turns the key on if somebody listens, and else off, as on a thread that has inherited it."""
    heard_by = _listener.get()
    _turn(bool(heard_by and heard_by._hook and not heard_by.is_cut_short))


def _compile_hook() -> Patch:
    """Gives the patch that turns the key off on the way into compiled code.

    Compiled code guards on the thread's keys, and would compile again if it met ours.
    """
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    # Importing Dynamo takes seconds. Until the host has, only `torch.compile` leads to it.
    owner, name = (dynamo, "_callback_from_stance") if dynamo else (torch, "compile")
    with patch_lock():
        if name not in _compile_hooks or _compile_hooks[name].is_stale:
            hook = _cutting_short(getattr(owner, name), always=owner is torch)
            _compile_hooks[name] = Patch(vars(owner), name, hook, "detailed steps")
        return _compile_hooks[name]


def _cutting_short(original: Callable[..., Any], always: bool) -> Callable[..., Any]:
    @wraps(original)
    @never_compiled(nor_callees=True)
    def hook(*args: Any, **kwargs: Any) -> Any:
        # Code that Dynamo is told to leave alone is entered with None.
        if always or (args[0] is not None and _is_on()):
            _turn(False)
            if heard_by := _listener.get():
                heard_by.is_cut_short = True
        return original(*args, **kwargs)

    return hook
