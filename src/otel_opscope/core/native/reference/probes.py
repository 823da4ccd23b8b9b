"""Probes time the host's callables during a detailed step, and must never change what they do."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any
from weakref import ref

from otel_opscope.core.native.reference.state import own_lane, shared
from otel_opscope.core.native.reference.timers import Timer, pop, push

Costing = Callable[..., Timer | None]


def self_in(frame: FrameType) -> Any:
    """The `self` of a running method. Its other locals must not be kept alive by our asking."""
    names, blank = frame.f_locals, dict[str, Any]()
    found = names.get("self")
    # Before Python 3.13 that is a copy, which stays with the frame. The host may hold it too.
    if type(names) is dict and sys.getrefcount(names) == sys.getrefcount(blank) + 1:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return found


def calling_self() -> Any:
    """The `self` of whatever called the function that asks."""
    return self_in(sys._getframe(2))


def ByShapes(cost: Costing, tensor_type: type, leading: int = 0, mask_name: str = "") -> Costing:
    """Wraps `cost` so that C skips it while a call's shapes and dtypes are as they were last time.

    Those are of the tensors that come in, and of the first that goes out. With `leading`, only so
    many of those that come in matter.

    With `mask_name` the call is attention, and shapes decide only for one query with no mask, which
    sees every key. The mask follows the leading tensors, or has that name.
    """
    return cost


def fingerprint(parts: tuple[ref[Any], ...], names: tuple[str, ...]) -> tuple[int, list[Any]]:
    """Tells cheaply whether any of a model's parts has been changed, by a hash of identities.

    It covers the parts' types, and their attributes of these names, or those attributes' values if
    they are dictionaries. It also gives the values of the first name's dictionaries.
    """
    found, items = list[object](), list[Any]()
    for part in (reference() for reference in parts):
        found.append(type(part))
        for name in names if part is not None else ():
            value = vars(part).get(name)
            values = list(value.values()) if isinstance(value, dict) else []
            found += (None if isinstance(value, dict) else value, *values)
            items += (each for each in values if name is names[0] and each is not None)
    return hash(tuple(map(id, found))), items


class Probe:
    """Times `target` inside a detailed step, and is a plain call anywhere else.

    `cost(subject, args, kwargs, result)` may return a timer to count the call under. Its time and
    the probe's own go to the step's overhead, not to any brick.
    """

    def __init__(self, timer: Timer, target: Any, cost: Costing | None, subject: Any) -> None:
        self._timer, self._target, self._cost, self._subject = timer, target, cost, subject

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        probe_ns = shared.clock()
        target, subject, is_own = self._resolve()
        stack = own_lane().stack
        if not (is_own and stack and stack[-1].weight > 0):
            return target(*args, **kwargs)
        call = push(stack, self._timer)
        call._automatic = True
        end_ns = None
        call.start_ns = shared.clock()
        try:
            result = target(*args, **kwargs)
            end_ns = shared.clock()
            try:
                costed = self._cost and self._cost(subject, args, kwargs, result)
                if isinstance(costed, Timer):
                    call.timer, call._cost = costed, list(costed._cost)
            except Exception as error:
                shared.fault(error)
            return result
        finally:
            try:
                pop(call, shared.clock() if end_ns is None else end_ns, probe_ns)
            except Exception as error:
                shared.fault(error)

    def _resolve(self) -> tuple[Any, Any, bool]:
        return self._target, self._subject, True


class MethodProbe(Probe):
    """A probe that sits in an attribute, `slot`, of an object that it holds only weakly.

    `target` names the method to run, or is a function that finds it given the object. A copy of the
    object that has brought the probe along runs its own method, untimed.
    """

    def __init__(
        self, timer: Timer, target: Any, cost: Costing | None, weak_subject: Any, slot: str
    ) -> None:
        super().__init__(timer, target, cost, weak_subject)
        self._slot = slot

    def _resolve(self) -> tuple[Any, Any, bool]:
        caller, owner, target = self_in(sys._getframe(2)), self._subject(), self._target
        if is_copy := caller is not owner and getattr(caller, self._slot, None) is self:
            owner = caller
        return getattr(owner, target) if type(target) is str else target(owner), owner, not is_copy


def relay_calls(kind: type, table: ContextVar[Any], key: str, original: str) -> None:
    """Has C relay the calls of a class's instances. Only a tracing compiler then reads `__call__`.

    A call goes to what `table` has for the instance's attribute `key`, or else to its `original`.
    """


def swap_probes(probes: tuple[MethodProbe, ...], is_placing: bool) -> list[int]:
    """Puts probes in their empty slots, or takes them out. Gives the places of any it could not."""
    others = []
    for at, probe in enumerate(probes):
        earlier, later = (None, probe) if is_placing else (probe, None)
        if (owner := probe._subject()) is None:
            continue
        if vars(owner).get(probe._slot, ...) is earlier:
            vars(owner)[probe._slot] = later
        else:
            others.append(at)
    return others
