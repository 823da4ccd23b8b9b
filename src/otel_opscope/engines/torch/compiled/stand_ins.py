"""Runs a generated function's own bytecode with other globals, in which each kernel is a probe.

Nothing of the host's is changed or parsed again, so no guard can notice, and other threads go on
running the original. Generated code reaches every kernel through a global: by its name, or by a
path such as `extern_kernels.mm` or `torch.ops.aten.relu.default`.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from otel_opscope.engines.interface import guarded
from otel_opscope.engines.torch.compiled.fused import FusedKernel, definitions

Probing = Callable[[Callable[..., Any], Any], Callable[..., Any]]
"""Makes the probe for a kernel, given what it is: a `FusedKernel`, or one of torch's overloads."""
# Such an op would get a probe where it wants an op.
_OP_AS_ARGUMENT = re.compile(r"[(,] ?torch\.ops\.[\w.]+[,)]")
# Branches, loops, sizes that depend on values, and sizes that are not among its inputs.
_IRREGULAR = re.compile(
    r"^def (true_graph|while_loop)|^ +(u\d+ = |\w+ = \w+\.(size|stride)\(\))", re.M
)
_EXTERN_OPS = {"bias_addmm": "addmm", "mm_dtype": "mm", "bmm_dtype": "bmm", "addmm_dtype": "addmm"}


class _View(partial[Any]):
    """Stands for a namespace or an op. Each attribute is looked up once, and then kept."""

    _original: Any
    _probing: Probing
    func = args = keywords = property()  # an op may have these names, so `partial` must not

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            return getattr(self._original, name)
        found = getattr(self._original, name)
        with guarded:  # the host's own code is asking
            if type(self._original).__name__ == "KernelNamespace":
                op = getattr(torch.ops.aten, _EXTERN_OPS.get(name, name), found)
                found = self._probing(found, _overload(op) or name)
            else:
                found = _view_of(found, self._probing)
        return vars(self).setdefault(name, found)


def _overload(op: Any) -> Any:
    """Picks one overload of an op that is called by its bare name, since they all begin alike."""
    if isinstance(op, OpOverloadPacket):
        return getattr(op, "default", None) or getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def _view_of(value: Any, probing: Probing) -> Any:
    if op := _overload(value):
        view = _View(value if op.is_view else probing(value, op))
    elif value is torch or type(value).__name__ in ("_Ops", "_OpNamespace", "KernelNamespace"):
        view = _View(bool)
    else:
        return value
    vars(view).update(_original=value, _probing=probing)
    return view


class StandIn:
    """Makes copies of the `call` of one of Inductor's wrapper modules, with its kernels probed."""

    def __init__(self, names: Mapping[str, Any], source: str, probing: Probing) -> None:
        if _OP_AS_ARGUMENT.search(source):
            raise LookupError("it passes an op to another")
        self.is_regular = not _IRREGULAR.search(source)
        """Whether the sizes that it is given decide which kernels run, and on what shapes."""
        views = {name: _view_of(value, probing) for name, value in list(names.items())}
        self._probes: dict[str, Any] = {
            name: view for name, view in views.items() if type(view) is _View
        }
        for name, code in definitions(source):
            self._probes[name] = probing(names[name], FusedKernel(name, code))
        # The branches of a `cond`, and regions that are compiled once, are functions beside it.
        self._functions = [name for name, each in views.items() if _is_own(each, names)]

    def like(self, function: Any) -> Callable[..., Any]:
        """Copies the function, so that it finds our probes in place of the kernels."""
        owner, function = (
            getattr(function, "__self__", None),
            getattr(function, "__func__", function),
        )
        original = function.__globals__
        names = {**original, **self._probes}

        def copied(each: Any) -> Any:
            if not _is_own(each, original):
                return each
            return FunctionType(each.__code__, names, None, each.__defaults__, each.__closure__)

        names.update((name, copied(original[name])) for name in self._functions)
        if type(owner).__name__ == "Runner":
            owner = SimpleNamespace(partitions=[*map(copied, owner.partitions)])  # type: ignore[union-attr]
        return MethodType(copied(function), owner) if owner is not None else copied(function)


def _is_own(value: object, names: Mapping[str, Any]) -> bool:
    return type(value) is FunctionType and value.__globals__ is names
