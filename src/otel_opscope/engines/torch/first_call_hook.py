"""What a module holds in its call slot until its first call, so that we learn of it.

Wrapping `Module.__call__` would slow every call for good. This hook runs once.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from torch.compiler import is_dynamo_compiling

from otel_opscope.engines.interface import calling_self, fault
from otel_opscope.engines.torch.compilation import (
    CALL_SLOT,
    never_compiled,
    set_eval_frame,
    take_callers_module,
)
from otel_opscope.engines.torch.entry import Entry, entry_of
from otel_opscope.engines.torch.passes import InstrumentedModel


class FirstCallHook:
    """Reports a module's first call to `on_first_call`, and then runs that call."""

    __slots__ = ("inner", "module")
    on_first_call: ClassVar[Callable[[nn.Module], None] | None] = None

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.inner: Callable[..., Any] | None = getattr(module, CALL_SLOT, None)
        """What `Module.compile` put in the slot."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, for modules whose own `__getstate__` keeps the slot."""
        return type(None), ()

    @never_compiled(nor_callees=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_dynamo_compiling():
            sys.modules["torch._dynamo.comptime"].comptime(take_callers_module)
            return (self.inner or module._call_impl)(*args, **kwargs)
        # A copy of a module's `__dict__` brings its original's hook along.
        caller = calling_self()
        if isinstance(caller, nn.Module) and getattr(caller, CALL_SLOT, None) is self:
            module = caller
        run_hook(module)
        return (entry_of(module) or self.inner or module._call_impl)(*args, **kwargs)


def add_hook(module: nn.Module) -> None:
    if not isinstance(getattr(module, CALL_SLOT, None), FirstCallHook):
        object.__setattr__(module, CALL_SLOT, FirstCallHook(module))


def remove_hook(module: nn.Module) -> None:
    """Empties the slot, which stays: compiled code may guard on the names in a `__dict__`."""
    if isinstance(hook := getattr(module, CALL_SLOT, None), FirstCallHook):
        object.__setattr__(module, CALL_SLOT, hook.inner)


@never_compiled(nor_callees=True)
def run_hook(module: nn.Module) -> None:
    dynamo = set_eval_frame(None)
    try:
        (FirstCallHook.on_first_call or remove_hook)(module)
    except Exception as error:
        remove_hook(module)
        fault(error)
    finally:
        set_eval_frame(dynamo)


def instrumented_as(model: nn.Module) -> InstrumentedModel | None:
    """What we keep for a model. One that awaits its first call is instrumented now."""
    if (entry := entry_of(model)) is None:
        if isinstance(stranger := vars(model).get(CALL_SLOT), Entry):
            stranger.give_way(model)
        if isinstance(vars(model).get(CALL_SLOT), FirstCallHook):
            run_hook(model)
        entry = entry_of(model)
    return entry.instrumented if entry else None
