"""The cost of a call by the shapes of its arguments, for a model that takes no tokens.

Two batch sizes give the cost at every other, if it is linear in them.
"""

from collections.abc import Mapping
from math import isclose, prod
from typing import Any

from torch import Size, Tensor

from otel_opscope.engines.torch.step_costs.structure import Structure
from otel_opscope.ops.step_cost import Work

Shapes = tuple[Any, ...]
FlopsAndBytes = tuple[float, float]
MAX_SHAPES = 1024
_MAX_ARGUMENTS = 256
_ALIKE = 0.01


def shapes_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Shapes | None:
    """Gives the key that a call's cost is kept under. plain_calls.h makes the same one.

    None if an argument may hide work, as a graph or a text does.
    """
    found: list[object] = []
    waiting = [*args, *kwargs.values()]
    for given in waiting:  # grows as it is read
        if given is None or isinstance(given, int):
            found.append(given)
        elif isinstance(given, Tensor) and not given.is_nested:
            found.append(given.shape)
        elif isinstance(given, (tuple, list, dict)) and len(waiting) + len(given) <= _MAX_ARGUMENTS:
            waiting += given.values() if isinstance(given, dict) else given
        else:
            return None
    return (*found, *kwargs)


class SeenShapes(dict[Shapes | None, FlopsAndBytes | None]):
    """Answers for any shapes: from detailed steps' bricks, or else from a chain of layers."""

    def __init__(self, chain: Structure | None) -> None:
        self._chain = chain
        self._seen: dict[Shapes, dict[int, FlopsAndBytes] | None] = {}
        """For an item's shapes, the cost at each batch size. None if that depends on values."""

    def __missing__(self, shapes: Shapes | None) -> FlopsAndBytes | None:
        if len(self) >= MAX_SHAPES:
            self.clear()
        return self.setdefault(shapes, self._work_out(shapes) if shapes else None)

    def learn(self, shapes: Shapes, flops: float, moved: float) -> None:
        if (expected := self[shapes]) and isclose(expected[0], flops, rel_tol=_ALIKE):
            if moved >= expected[1] * (
                1 - _ALIKE
            ):  # experts may read less; a floor takes the least
                return
        elif expected:
            self._chain = None
        rows, item = _split(shapes)
        if item not in self._seen and len(self._seen) >= MAX_SHAPES:
            del self._seen[next(iter(self._seen))]
        if (sizes := self._seen.setdefault(item, {})) is not None:
            if not isclose(sizes.get(rows, (flops,))[0], flops, rel_tol=_ALIKE):
                self._seen[item] = None
            elif rows in sizes or len(sizes) < 2:
                sizes[rows] = flops, moved
            else:  # it is not linear in the batch size, or we would have expected this
                self._seen[item] = {rows: (flops, moved)}
        self.clear()

    def _work_out(self, shapes: Shapes) -> FlopsAndBytes | None:
        rows, item = _split(shapes)
        if (sizes := self._seen.get(item, {})) is None:
            return None
        if rows in sizes:
            return sizes[rows]
        if len(sizes) == 2:
            (few, (flops, moved)), (many, (more_flops, more_moved)) = sorted(sizes.items())
            if isclose(flops * many, more_flops * few, rel_tol=_ALIKE):
                each_row = (more_moved - moved) / (many - few)
                return more_flops * rows / many, max(0, moved + each_row * (rows - few))
        given = [each for each in shapes if type(each) is Size]
        chain, shape = self._chain, given[0] if len(given) == 1 else ()
        if chain and shape[-1:] == (chain.chain_width,):
            return chain.cost.of(Work(prod(shape[:-1])))
        return None


def _split(shapes: Shapes) -> tuple[int, Shapes]:
    """The batch size, and the shapes without it."""
    rows = next((each[0] for each in shapes if type(each) is Size and each), 1)
    return rows, tuple(
        (..., *each[1:]) if type(each) is Size and each[:1] == (rows,) else each for each in shapes
    )
