"""A tensor as a cost formula sees it: a shape and a size, with no values and no framework."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

UNKNOWN = object()
"""Stands for a tensor whose size cannot be told. An op that needs it has no cost."""


class Operand(NamedTuple):
    shape: tuple[int, ...]
    """What the op computes with. Packed weights are stored in another shape."""
    dtype: str
    width: int
    """Bytes an element."""
    stored_bytes: int

    @property
    def elements(self) -> int:
        return prod(self.shape)

    def shaped(self, *shape: int) -> "Operand":
        """A dense operand of the same dtype."""
        return Operand(shape, self.dtype, self.width, prod(shape) * self.width)


def strided(shape: Sequence[int], strides: Sequence[int], dtype: str, width: int) -> Operand:
    """Makes an operand of a tensor. An expanded dimension has a stride of 0, and is stored once."""
    sizes = (size if stride else min(size, 1) for size, stride in zip(shape, strides, strict=True))
    return Operand(tuple(shape), dtype, width, prod(sizes) * width)
