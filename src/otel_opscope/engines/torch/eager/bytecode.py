"""What a module's `forward` mentions, read from its bytecode without running it."""

import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

Namespace = dict[str, Any]

_MAX_FUNCTIONS = 32
_known: WeakKeyDictionary[type, "Code"] = WeakKeyDictionary()


def _instructions(code: CodeType) -> set[tuple[int, int]]:
    """Each opcode with its argument. `dis` would take most of a model's first call."""
    raw = code.co_code
    return set(zip(raw[::2], raw[1::2], strict=True))


# Each Python encodes operators in its own way, so it is asked.
_OPERATORS = {
    (opcode, argument): symbol
    for symbol in "+-*/@"
    for opcode, argument in _instructions(compile(f"a {symbol}= a {symbol} b", "", "exec"))
    if dis.opname[opcode].startswith(("BINARY", "INPLACE"))
}

_OPERATORS |= {
    (opcode, argument): "if"
    for name, opcode in dis.opmap.items()
    if "JUMP" in name and "_IF_" in name
    for argument in range(256)
}
_OPERATORS |= {
    (opcode, argument): "["
    for opcode, argument in _instructions(compile("a[b], a[b:c]", "", "exec"))
    if dis.opname[opcode].startswith("BINARY")
}


@dataclass(frozen=True)
class Code:
    """What a module's code mentions and does."""

    names: tuple[str, ...]
    """Attributes and globals, in the order of first use."""
    operators: frozenset[str]
    """Those of arithmetic, `if` where it branches, and `[` where it indexes."""
    bodies: tuple[tuple[Namespace, frozenset[str]], ...]
    """For each function that was read, its globals and the names that it uses."""

    def mentions(self, *names: str) -> bool:
        return any(name in self.names for name in names)

    @property
    def multiplies_matrices(self) -> bool:
        products = ("matmul", "bmm", "baddbmm", "addmm", "einsum", "linear")
        return "@" in self.operators or self.mentions(*products)


def code_of(module: nn.Module) -> Code:
    """Reads a module's `forward`, and the methods and same-file functions that it names."""
    owner = type(module)
    if "forward" in vars(module):
        return _read(owner, vars(module)["forward"])
    if owner not in _known:
        _known[owner] = _read(owner, inspect.getattr_static(owner, "forward"))
    return _known[owner]


def values_named_by(module: nn.Module) -> Iterator[object]:
    """The globals and attributes that its code mentions, such as functions that it may call."""
    for namespace, names in code_of(module).bodies:
        for scope in (namespace, vars(module), vars(type(module))):
            yield from (scope[name] for name in names if name in scope)


def _read(owner: type, forward: object) -> Code:
    names: dict[str, None] = {}
    operators: set[str] = set()
    bodies = []
    functions = list(_plain(forward))
    for function in functions:  # grows as it is read
        used: list[str] = []
        for code in _with_nested(function.__code__):
            used += code.co_names
            operators.update(_OPERATORS[each] for each in _instructions(code) & _OPERATORS.keys())
        names.update(dict.fromkeys(used))
        bodies.append((function.__globals__, frozenset(used)))
        for name in dict.fromkeys(used):
            for named in _functions_called(name, owner, function.__globals__):
                if named not in functions and len(functions) < _MAX_FUNCTIONS:
                    functions.append(named)
    return Code(tuple(names), frozenset(operators), tuple(bodies))


def _functions_called(name: str, owner: type, namespace: Namespace) -> Iterator[FunctionType]:
    for base in owner.__mro__:
        if base is not nn.Module and name in vars(base):
            yield from _plain(vars(base)[name])
    if name in namespace:
        yield from (each for each in _plain(namespace[name]) if each.__globals__ is namespace)


def _plain(candidate: Any) -> Iterator[FunctionType]:
    """The function under any decorators, if it is written in Python."""
    if inspect.isroutine(candidate) or "__wrapped__" in getattr(candidate, "__dict__", ()):
        function = inspect.unwrap(getattr(candidate, "__func__", candidate))
        function = getattr(function, "__func__", function)
        if isinstance(function, FunctionType):
            yield function


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
