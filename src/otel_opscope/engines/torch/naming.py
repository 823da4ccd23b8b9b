"""Finds which model a module is a part of, and what to call that model if nobody names it."""

import os
import sys
from typing import Any

from torch import nn

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import chosen_name, self_in
from otel_opscope.engines.torch.tensors import child_or_self


def name_of(model: nn.Module, *, looks_inside: bool = False) -> str:
    """Names a model after its checkpoint, or else its class.

    With `looks_inside`, a wrapper such as a SentenceTransformer is named after its one model.
    """
    while (compiled := child_or_self(model, "_orig_mod")) is not model:
        model = compiled
    inner = {_source_of(part) for part in model.modules()} - {None} if looks_inside else ()
    source = next(iter(inner)) if len(inner) == 1 else _source_of(model)
    return chosen_name(source or as_label(type(model).__name__, "name"))


def source_label(source: object) -> str | None:
    """Turns the hub id or folder that something was loaded from into a label."""
    if isinstance(source, str) and os.path.isdir(source):
        source = os.path.basename(os.path.abspath(source))
    return as_label(source, "name") if source and isinstance(source, str) else None


def _source_of(model: nn.Module) -> str | None:
    return source_label(getattr(getattr(model, "config", None), "name_or_path", None))


def outermost_holder(module: nn.Module) -> nn.Module:
    """Finds the outermost module that holds this one, among those whose methods are running.

    Without it, each layer would pass for a model.
    """
    owner, seen = module, {id(module)}
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        caller = self_in(frame)
        if issubclass(type(caller), nn.Module) and id(caller) not in seen:
            seen.add(id(caller))
            if "_modules" in vars(caller) and any(part is owner for part in caller.modules()):
                owner = caller
    return owner
