"""The ops of one pass, and the memory that a model takes, known from shapes alone."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Gemm(NamedTuple):
    """Matrix products of one shape, M by K times K by N."""

    m: int
    k: int
    n: int
    calls: int
    flops: int


def gemms_of(shape: str | None) -> tuple[Gemm, ...]:
    """Gives the product that a cost's shape describes as `MxKxN`, if it has one."""
    sizes = [map(int, shape.split("x"))] if shape else []
    return tuple(Gemm(m, k, n, 1, 2 * m * k * n) for m, k, n in sizes)


@dataclass(frozen=True)
class WorkloadOp:
    name: str
    flops: int | None = None
    bytes: int | None = None
    gemms: tuple[Gemm, ...] = ()
    dtype: str = ""
    """What it computes in, if that is narrower than the model's dtype."""
    is_partial: bool = False
    """Whether its cost leaves out work on weights or a cache. Glue with no cost does not."""


@dataclass(frozen=True)
class Workload:
    name: str
    ops: tuple[WorkloadOp, ...]
    tokens: int | None = None
    """What tok/s counts for this pass."""


@dataclass(frozen=True)
class Footprint:
    """How large a model is, in parameters and in bytes of memory."""

    parameters: int
    active_parameters: int | None
    """Less the experts that a token does not go to, and the parts that are not run."""
    table_parameters: int
    """Those of the active ones that are in embedding tables, which a token only looks up."""
    weight_bytes: int | None
    cache_bytes: int | None
    """Keys, values and recurrent states, for the whole batch."""
    formats: Mapping[str, int]
    """The parameters that are stored in each format."""
    not_run: Mapping[str, int]
    """The parameters of each part that text does not go through, such as an image encoder."""
    language_part_only: bool = False
    """Whether the model's other parts could not be built, and so are in none of these figures."""
