"""Gives modules an empty call slot for their probes, without slowing them down.

CPython lets the instances of a class share one table of attribute names. A name added later, even
if deleted again, gives each its own table for good. Those tables are cold at every step, which
slows a small model by 0.5%. So we rebuild each `__dict__` once, on a shared table with the slot.
"""

import sys
from collections.abc import Iterable

from torch import nn

from otel_opscope.engines.torch.compilation import CALL_SLOT, has_compiled


def add_slots(modules: Iterable[nn.Module]) -> None:
    if has_compiled():  # its guards may cover the names in a module's `__dict__`
        return
    tables: dict[tuple[str, ...], type] = {}
    blank = type("Blank", (), {})()
    state = vars(blank)
    references_if_unshared = sys.getrefcount(state)  # it differs between Pythons
    for module in modules:
        state = vars(module)
        if CALL_SLOT in state or sys.getrefcount(state) > references_if_unshared:
            continue
        names = (*state, CALL_SLOT)
        holder = (tables.get(names) or tables.setdefault(names, type("Names", (), {})))()
        for name in names:
            setattr(holder, name, None)
        rebuilt = vars(holder)
        rebuilt.update(state)
        object.__setattr__(module, "__dict__", rebuilt)


def remove_slots(modules: Iterable[nn.Module]) -> None:
    for module in () if has_compiled() else modules:
        if vars(module).get(CALL_SLOT, ...) is None:
            del vars(module)[CALL_SLOT]
