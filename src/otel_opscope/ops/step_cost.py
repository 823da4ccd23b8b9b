"""The cost of a whole pass of a language model, which is linear in a few counts.

Sums of tokens will not do: attention grows with the square of each sequence's length.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from otel_opscope.ops.formulas import causal_pairs


class Work(NamedTuple):
    """The counts that one pass's cost depends on."""

    positions: int
    """Those that go through the layers, padding included."""
    pairs: int = 0
    """The query-key pairs that the mask allows, in one head."""
    keys: int = 0
    """Those that some query sees."""
    window_pairs: int = 0
    window_keys: int = 0
    """The last two again, in a layer with a sliding window."""
    logit_rows: int = 0


def causal_work(
    sequences: Iterable[tuple[int, int]], window: int, positions: int, logit_rows: int
) -> Work:
    """Counts a causal pass, from each sequence's length and new tokens. No window is 0."""
    pairs = keys = window_pairs = window_keys = 0
    for length, new in sequences:
        past = max(0, length - new)
        pairs, keys = pairs + (length - past) * (length + past + 1) // 2, keys + length
        if window:
            window_pairs += causal_pairs(length, window) - causal_pairs(past, window)
            window_keys += length - max(0, past - window + 1)
    return Work(positions, pairs, keys, window_pairs, window_keys, logit_rows)


_TERMS = ("pass", *Work._fields)


@dataclass
class LinearCost:
    """FLOPs and bytes for a pass, and for each term of its work."""

    flops: list[float] = field(default_factory=lambda: [0.0] * len(_TERMS))
    bytes: list[float] = field(default_factory=lambda: [0.0] * len(_TERMS))

    def add(self, term: str, flops: float | None, moved: float) -> None:
        """Adds to the FLOPs and bytes for each unit of `term`: `pass`, or a field of `Work`."""
        self.flops[_TERMS.index(term)] += flops or 0
        self.bytes[_TERMS.index(term)] += moved

    def of(self, work: Work) -> tuple[float, float]:
        flops, moved = (
            sum(each * count for each, count in zip(side, (1, *work), strict=True))
            for side in (self.flops, self.bytes)
        )
        return flops, moved
