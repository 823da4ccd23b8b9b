"""Costs the LoRA adapters that a batch uses: each at its own rank, and read once."""

from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, proxy

from torch import Tensor, nn

from otel_opscope.engines.interface import Step, StepCosts


class Adapters:
    """A runner's adapters. Each server's subclass says how to read them from its own records."""

    def __init__(self, runner: Any, costs: StepCosts, width: int) -> None:
        """`width` is the bytes of one of their elements."""
        self.runner, self._costs, self._width = proxy(runner), costs, width
        self._sizes = WeakKeyDictionary[Any, tuple[dict[int, int | None], int | None]]()
        costs.set_table(proxy(self))

    def rows_in(self, batch: Any) -> Iterable[tuple[Any, int]]:
        """Each adapter in the batch, and how many of the batch's new tokens use it."""
        raise NotImplementedError

    def measure(self, adapter: Any) -> Iterable[tuple[nn.Module, int | None]]:
        """The layers that it changes, and its elements in each. None in any but a linear layer."""
        raise NotImplementedError

    def in_layer(self, batch: Any, layer: nn.Module) -> Iterator[tuple[int, int | None]]:
        """The rows and elements of each adapter that changes this layer."""
        for adapter, rows in self.rows_in(batch):
            if (elements := self._sizes_of(adapter)[0].get(id(layer), 0)) != 0:
                yield rows, elements

    def charge(self, step: Step, batch: Any) -> None:
        """Adds them to a step that has its model's cost. If theirs is unknown, so is the step's."""
        self._costs.charge_shapes(step, batch)

    def __getitem__(self, batch: Any) -> tuple[int, int] | None:
        """Their FLOPs and bytes, which `charge_shapes` looks up."""
        flops = moved = 0
        for adapter, rows in self.rows_in(batch):
            if (elements := self._sizes_of(adapter)[1]) is None:
                return None
            flops, moved = flops + 2 * rows * elements, moved + self._width * elements
        return flops, moved

    def _sizes_of(self, adapter: Any) -> tuple[dict[int, int | None], int | None]:
        """Its elements by the id of each layer, and in all."""
        if adapter not in self._sizes:
            sizes = {id(layer): elements for layer, elements in self.measure(adapter)}
            total = None if None in sizes.values() else sum(filter(None, sizes.values()))
            self._sizes[adapter] = sizes, total
        return self._sizes[adapter]


def size_of(rank: int, first: Tensor, second: Tensor) -> int:
    """An adapter's elements in a layer, given the server's padded slots for its two factors."""
    padded = first.shape[-2] * first.shape[-1] + second.shape[-2] * second.shape[-1]
    return int(padded * rank // second.shape[-1])
