"""Instruments models as they are first called, in a program that never names them to us.

A model that is only called as `model.forward(x)`, or inside a compiled function, is not found.
"""

import functools
import sys
import time
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.compiler import is_compiling

from otel_opscope.engines.interface import Host, drop, guarded, is_enabled, patch_lock
from otel_opscope.engines.torch import models, own_generate
from otel_opscope.engines.torch.compilation import is_recording
from otel_opscope.engines.torch.entry import Entry, entry_of
from otel_opscope.engines.torch.first_call_hook import FirstCallHook, add_hook, remove_hook
from otel_opscope.engines.torch.naming import name_of, outermost_holder
from otel_opscope.engines.torch.parallel import is_follower
from otel_opscope.ops.measured_peaks import DAMAGE, find_measured

MAX_MODELS = 1024
"""That are alive, and also that are found in quick succession: a program that builds a layer for
each call must not pay for instrumenting each. After that, one more may be found each second."""


class _Finder:
    """Instruments the outermost model round each module that is called for the first time."""

    def __init__(self) -> None:
        self._found: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._paid_until = 0.0

    def on_first_call(self, module: nn.Module) -> None:
        if is_recording() or _is_fx_tracing():  # a part may be called with no whole around it
            return
        with patch_lock():
            if not isinstance(
                module._compiled_call_impl, FirstCallHook
            ):  # another thread was first
                return
            owner = outermost_holder(module)
            try:
                self._instrument(owner, module)
            finally:
                for part in owner.modules():
                    remove_hook(part)

    def forget(self) -> None:
        for model in list(self._found.values()):
            models.uninstrument(model)
        self._found.clear()
        self._paid_until = 0.0

    def _instrument(self, owner: nn.Module, called: nn.Module) -> None:
        if entry_of(owner) or getattr(owner, "_is_replica", False) or not is_enabled():
            return
        if not _weight_count(owner) or is_follower(owner):
            return
        paid_until = max(self._paid_until, now := time.monotonic()) + 1
        if len(self._found) >= MAX_MODELS or paid_until - now > MAX_MODELS:
            drop("model", "too_many")
            return
        self._found[id(owner)], self._paid_until = owner, paid_until
        models.instrument(owner, name_of(owner, looks_inside=True), finds_wrappers=False)
        # The owner's own method went round `__call__`. A part that is most of it can stand in.
        if called is not owner and 2 * _weight_count(called) > _weight_count(owner):
            models.add_door(owner, called)


_finder = _Finder()
forget_found = _finder.forget


def install(host: Host) -> None:
    """Gives every module that is made from now on a hook for its first call."""
    FirstCallHook.on_first_call = _finder.on_first_call
    host.on_undo(lambda: setattr(FirstCallHook, "on_first_call", None))
    Entry.on_copy.append(_hook_unless_known)
    host.on_undo(lambda: Entry.on_copy.remove(_hook_unless_known))
    # Copies and pickles are made without `__init__`, and `compile` takes the slot.
    for name in ("__init__", "__setstate__", "compile"):
        host.replace(nn.Module, name, _hooking_after(name))
    models.keep_adapted(host, models.adapt_torch)
    with suppress(*DAMAGE):  # the first reading is slow, and no worker's first request should wait
        find_measured(1)


def _hook_unless_known(module: nn.Module) -> None:
    if entry_of(module) is None:
        add_hook(module)


def _hooking_after(name: str) -> Any:
    """Wraps a method of `nn.Module`, so that the module has a hook once it returns."""
    original = vars(nn.Module)[name]

    @functools.wraps(original)
    def hooking(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not FirstCallHook.on_first_call:  # Dynamo may have wrapped us for good
            return original(self, *args, **kwargs)
        is_known = name == "compile" and not isinstance(self._compiled_call_impl, FirstCallHook)
        result = original(self, *args, **kwargs)
        if not is_known:
            with guarded:
                add_hook(self)
                if hasattr(type(self), "generate"):
                    own_generate.follow(type(self))
        return result

    return hooking


def _weight_count(model: nn.Module) -> int:
    """Counts a module's weights, or gives 1 if all are packed.

    A module with none is no model, though it may keep statistics, as an observer does.
    """
    parts = list(model.modules())
    weights = (each for part in parts for each in part._parameters.values() if each is not None)
    counts = (1 if nn.parameter.is_lazy(each) else each.numel() for each in weights)
    return sum(counts) or any(map(_has_packed_weights, parts))


def _has_packed_weights(layer: nn.Module) -> bool:
    buffers = (each for each in layer._buffers.values() if each is not None)
    matrices = (sum(size > 1 for size in each.shape) > 1 for each in buffers)
    return "_packed_params" in (*layer._modules, *vars(layer)) or any(matrices)


def _is_fx_tracing() -> bool:
    tracing = sys.modules.get("torch.fx._symbolic_trace")
    ask = getattr(tracing, "is_fx_symbolic_tracing", None) or getattr(
        tracing, "is_fx_tracing", bool
    )
    return bool(ask())
