"""How many bytes a matrix of weights takes as it is stored, with its scales and zero points."""

from math import ceil, prod
from typing import Literal, NamedTuple

WHOLE = 0
"""As a side of a block, it spans the matrix."""


class Format(NamedTuple):
    name: str
    bits: float | None
    """For each weight. None for a format that we do not know."""
    block: tuple[int, int] = (WHOLE, WHOLE)
    """The outputs and the inputs that share a scale."""
    block_bits: float = 0
    """What is stored once for each block."""
    computes_in: str = ""
    """The dtype of its products, if their inputs are quantised too."""

    def stored_bytes(self, shape: tuple[int, ...]) -> int | None:
        """The bytes of a matrix in this format. Its shape ends with outputs, then inputs."""
        if self.bits is None:
            return None
        *stack, n, k = (1, 1, *shape)
        sides = zip((n, k), self.block, strict=True)
        blocks = prod(ceil(size / side) if side else 1 for size, side in sides)
        return prod(stack) * ceil((n * k * self.bits + blocks * self.block_bits) / 8)


class Matrix(NamedTuple):
    """A layer's weights, as the rules of a quantised checkpoint see them."""

    names: tuple[str, ...]
    """The paths that a checkpoint may know the layer by."""
    kind: Literal["linear", "experts", "router", "head", "table"]
