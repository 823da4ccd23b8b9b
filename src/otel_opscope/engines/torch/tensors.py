"""Finds the tensors in arguments and results, and their sizes as stored."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_MAX_NESTING = 3


def tensors_in(value: object, depth: int = _MAX_NESTING) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)
    elif depth == _MAX_NESTING and hasattr(type(value), "__dataclass_fields__"):  # a result
        yield from tensors_in(getattr(value, "__dict__", None), 1)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a distributed tensor, whose own shape is that of all shards together."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def is_distributed(tensor: Tensor) -> bool:
    return local_part(tensor) is not tensor


def stored_bytes(tensor: Tensor) -> int:
    """A tensor's bytes. A quantised subclass reports a float dtype, but takes fewer."""
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return total_bytes(tensors_in([getattr(tensor, name) for name in flatten()[0]]))
    return int(tensor.numel() * tensor.element_size()) + total_bytes(_block_scales(tensor))


def _block_scales(weight: Tensor) -> Iterator[Tensor]:
    """Finds the scales that bitsandbytes keeps on a weight, which it may quantise in turn."""
    state = getattr(weight, "quant_state", None)
    holders = state, getattr(state, "state2", None)
    return tensors_in([*(getattr(each, "absmax", None) for each in holders)])


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(map(stored_bytes, tensors))


def weight_bytes(module: nn.Module) -> int:
    """Sums a layer's own weights. It never reads `weight`, which a parametrization computes."""
    held = chain(module.named_parameters(), module.named_buffers())
    own = (each for name, each in held if "." not in name or name.startswith("parametrizations."))
    return total_bytes(tensor for tensor in own if tensor.dim())


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [each for each in module._parameters.values() if not (each is None or is_lazy(each))]


def child_or_self(module: nn.Module, name: str) -> Any:
    """What a wrapper holds under that name. TorchScript's table of children has no `get`."""
    return module._modules[name] if name in module._modules else module  # noqa: SIM401


def has_values(tensor: Any) -> bool:
    """Whether reading the tensor is an ordinary read: it is not meta, fake or distributed."""
    return type(tensor) is Tensor and not tensor.is_meta


def named_arguments(
    names: Iterable[str], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> Mapping[str, Any]:
    return {**dict(zip(names, args, strict=False)), **(kwargs or {})} if args else kwargs or {}
