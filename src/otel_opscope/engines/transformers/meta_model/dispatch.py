"""Sees each of ATen's ops as a model runs on the meta device, and knows where tensors came from."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from otel_opscope.engines.torch.tensors import tensors_in
from otel_opscope.engines.transformers.meta_model.weights import Weight

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten._to_copy.default)


class _Origin(NamedTuple):
    tensor: Tensor
    """Kept so that no other storage gets its address."""
    weight: Weight | None
    elements: int


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """Tells `on_op` of every op that is more than a view or a copy."""

    def __init__(
        self, weights: Iterable[Weight], on_op: Callable[[Any, list[Tensor], Any, Any], None]
    ) -> None:
        super().__init__()
        self._on_op = on_op
        self._origins = {  # detached, since a model may cast a parameter in place as it runs
            storage_of(each.tensor): _Origin(each.tensor.detach(), each, each.elements)
            for each in weights
        }
        self._results: dict[object, tuple[Any, Any, torch.dtype]] = {}

    def weight_in(self, tensor: Tensor) -> Weight | None:
        """The weight that a tensor is a view or a copy of."""
        origin = self._origins.get(storage_of(tensor))
        return origin.weight if origin else None

    def distinct(self, tensor: Tensor) -> int:
        """Counts a tensor's elements, without those repeated for each head or each sequence."""
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        count = int(prod(size if stride else min(size, 1) for size, stride in sizes))
        origin = self._origins.get(storage_of(tensor))
        return min(count, origin.elements) if origin else count

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            # A model asks for a value, as dynamic rotary scaling does.
            return False if args[0].dtype == torch.bool else 0
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **(kwargs or {}))
        result, inputs = self._run(op, args, kwargs or {}), list(tensors_in((args, kwargs)))
        only_changes = len(inputs) == 1 and torch.Tag.pointwise in op.tags
        if op in _COPIES or (only_changes and self.weight_in(inputs[0])):
            weight, elements = self.weight_in(inputs[0]), self.distinct(inputs[0])
            if weight or elements < result.numel():
                self._origins[storage_of(result)] = _Origin(result, weight, elements)
        else:
            self._on_op(op, inputs, args, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an op, or reuses its result: torch works most out in Python, and layers repeat."""
        key = op, _signature((args, (*kwargs.items(),)))
        if known := self._results.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and not op._schema.is_mutable:
            self._results[key] = result.shape, result.stride(), result.dtype
        return result


def storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _signature(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (list, tuple)):
        return (*map(_signature, value),)
    return type(value), value
