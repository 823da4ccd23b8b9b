"""Finds the operands of one call of a torch layer, named as in `ops/formulas.py`.

A reader gets the layer and the tensors that went in and came out. It returns None if the call is
not the op that the layer seemed to be. Only `routed_experts` reads a tensor's values.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from otel_opscope.engines.torch.eager.bytecode import code_of
from otel_opscope.engines.torch.tensors import (
    has_values,
    is_distributed,
    local_part,
    own_parameters,
    stored_bytes,
    weight_bytes,
)
from otel_opscope.ops.operand import UNKNOWN, Operand, strided

Operands = dict[str, Any] | None
Reader = Callable[[Any, list[Tensor], list[Tensor]], Operands]

# How linear layers name their input and output widths: torch, GPT-2's Conv1D, and GPTQ.
_WIDTH_NAMES = (("in_features", "out_features"), ("nx", "nf"), ("infeatures", "outfeatures"))
_NO_FACTOR = re.compile("scale|zero|mask|bias")


def describe(value: Any) -> Any:
    """Turns a tensor, or a list of them, into operands, and a dtype into its name."""
    if not isinstance(value, Tensor):
        if isinstance(value, torch.dtype):
            return _operand((), (), value).dtype
        return [*map(describe, value)] if type(value) is list else value
    if value.is_nested or value.layout != torch.strided or is_distributed(value):
        return UNKNOWN
    found = _operand(value.shape, value.stride(), value.dtype)
    is_wrapper = type(value) is not Tensor and hasattr(value, "__tensor_flatten__")
    return found._replace(stored_bytes=stored_bytes(value)) if is_wrapper else found


def as_rows(tensor: Tensor) -> Tensor:
    """Stands a dense tensor with no values in for a nested one's real rows. Others pass through."""
    if not tensor.is_nested:
        return tensor
    # Tokens have no width, and their last dimension is the ragged one.
    width = (tensor.size(-1),) if tensor.dim() > 2 else ()
    rows = tensor.numel() // max(1, prod(width))
    return torch.empty(rows, *width, dtype=tensor.dtype, device="meta")


def describe_rows(value: Any) -> Any:
    return describe(as_rows(value) if isinstance(value, Tensor) else value)


def like(tensor: Tensor, *shape: int) -> Operand:
    """A dense operand of that tensor's dtype."""
    return _operand((), (), tensor.dtype).shaped(*shape)


@lru_cache(maxsize=256)
def _operand(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Operand:
    return strided(shape, strides, str(dtype).removeprefix("torch."), dtype.itemsize)


def weights(layer: nn.Module, *shape: int) -> dict[str, Any]:
    """Gives a layer's bias, and all else that it stores as one weight of the shape given."""
    held = dict(chain(layer.named_parameters(), layer.named_buffers()))
    bias, moved = held.get("bias"), weight_bytes(layer)
    # Unpacking torch's int8 layers would copy them. A CPU kernel may leave an empty weight.
    packed = layer._modules.get("_packed_params")
    main = packed or max(held.values(), key=Tensor.numel)
    weight = like(main, *shape)
    if packed or ((emptied := held.get("weight")) is not None and not emptied.numel()):
        moved += like(packed or emptied, *shape).stored_bytes
    if bias is not None:
        bias = local_part(bias)
        moved -= stored_bytes(bias)
    return {"weight": weight._replace(stored_bytes=moved), "bias": bias}


def linear_widths(module: nn.Module) -> tuple[int, int] | None:
    """K and N, if the module says that it is one matrix product."""
    state = vars(module)
    for names in _WIDTH_NAMES:
        k, n = map(state.get, names)
        if isinstance(k, int) and isinstance(n, int):
            return k, n
    return None


def product_widths(layer: nn.Module) -> tuple[int, int] | None:
    """K and N of a layer that is taken for a product. A router may hold only a bare matrix."""
    matrices = ((each.shape[1], each.shape[0]) for each in own_parameters(layer) if each.dim() == 2)
    return linear_widths(layer) or next(matrices, None)


def narrow_dtype(layer: nn.Module) -> str | None:
    """The dtype of a layer with 8-bit or 4-bit weights, whose output does not show it.

    If only its weights are narrow, and its arithmetic is wide, the floor is lower than need be.
    """
    weight = max(own_parameters(layer), key=Tensor.numel, default=None)
    name = None if weight is None else describe(weight.dtype)
    return name if name and name.startswith(("float8", "float4", "int8")) else None


def is_sharded(module: nn.Module) -> bool:
    """Whether the sizes that a module states may be those of all its ranks together."""
    return any(map(is_distributed, own_parameters(module)))


def _has_more_products(layer: nn.Module) -> bool:
    """Whether a layer has several factors, as a low-rank update has. Scales are no factors."""
    held = {name: each for name, each in layer._parameters.items() if each is not None}
    matrices = [
        each
        for name, each in held.items()
        if each.dim() > 1 and min(each.shape) > 1 and not _NO_FACTOR.search(name)
    ]
    is_wide = all(each.is_floating_point() and each.itemsize > 1 for each in matrices)
    return any(name.startswith("lora") for name in held) or (len(matrices) > 1 and is_wide)


def linear(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    if (widths := product_widths(layer)) is None:
        return None
    (k, n), source, out = widths, inputs[0], outputs[0]
    if _has_more_products(layer):
        return None
    if is_sharded(layer):
        weight = layer._parameters.get("weight")
        # FSDP gathers the whole weight for the call, and has dropped it by now.
        if weight is None or hasattr(layer, "_get_fsdp_state") or not isinstance(layer, nn.Linear):
            return None
        if weight.shape != (n, k) or not (source.numel() and out.numel()):
            return None
        n, k = local_part(weight).shape
        # Its hooks may gather the rows before the product, or scatter them after it.
        source = like(source, max(prod(source.shape[:-1]), prod(out.shape[:-1])), k)
    elif not k or (len(outputs) == 1 and out.numel() * k != source.numel() * n):
        return None  # a subclass that does something else
    return {"source": source, "out": out, **weights(layer, n, k)}


def convolution(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    if is_sharded(layer):
        return None
    whole, grouped = (layer.out_channels, layer.in_channels)[:: -1 if layer.transposed else 1]
    found = weights(layer, whole, grouped // layer.groups, *layer.kernel_size)
    return {"source": inputs[0], "out": outputs[0], "transposed": layer.transposed, **found}


def embedding(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    table = weights(layer, layer.num_embeddings, layer.embedding_dim)["weight"]
    indices = None if inputs[0].is_floating_point() else inputs[0]
    return None if is_sharded(layer) else {"source": table, "indices": indices, "out": outputs[0]}


def embedding_bag(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    found = embedding(layer, inputs, outputs)
    scales = next((each for each in inputs if each.is_floating_point()), None)
    offsets = [each for each in inputs[1:] if each is not scales]
    return found and {**found, "scales": scales, "others": offsets}


def activation(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> dict[str, Any]:
    held = Operand((), "", 1, weight_bytes(layer))
    return {"source": inputs[0], "out": outputs[0], "others": [*inputs[1:], *outputs[1:], held]}


def norm(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> dict[str, Any]:
    counted_already = [like(each, 0) for each in own_parameters(layer)]
    return {**activation(layer, inputs, outputs), "learned": counted_already}


def rope(_: None, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    turned = like(outputs[0], sum(map(Tensor.numel, outputs)))
    return {"source": inputs[0], "out": turned, "others": inputs[1:]}


def cache_update(_: None, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    return {"others": inputs[:2]}


def routed_experts(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    """Reads a call of stacked experts. Its integer input says which experts each token goes to."""
    routes = next((each for each in inputs if not each.is_floating_point()), None)
    read = inputs[0] if routes is None else routes
    # Reading a device's values would wait for it.
    if not (has_values(read) and read.is_cpu and read.dim() == 2):
        return None
    if (stacked := stacked_weights(layer)) is None:
        return None
    count, others = stacked["weight"].shape[0], inputs + outputs
    if routes is not None:
        chosen = routes[(routes >= 0) & (routes < count)]  # others are on another rank
    elif len(inputs) == 1 and _takes_every_token(layer) and not len(read) % count:
        # Llama 4 gives every token to every expert, as zeros where it is not the chosen one.
        chosen = read.any(1).view(count, -1).nonzero()[:, 0]
        others = [like(each, len(chosen), each.shape[-1]) for each in others]
    else:
        return None
    routed = {"routed_rows": chosen.numel(), "experts_read": len(chosen.unique())}
    return {**stacked, **routed, "others": others}


def _takes_every_token(layer: nn.Module) -> bool:
    """Whether each of the layer's experts is given every token.

    Other stacks, such as one for each of a ranker's fields, share out their input otherwise.
    """
    return "Expert" in type(layer).__name__ and code_of(layer).mentions("bmm")


def stacked_weights(layer: nn.Module) -> Operands:
    stacks = [each for name, each in layer.named_parameters() if "scale" not in name]
    matrices = [each for each in stacks if each.dim() == 3]
    # A packed one's shape is unknown.
    if is_sharded(layer) or not all(each.is_floating_point() for each in matrices):
        return None
    count = len(matrices[0])
    weight = like(matrices[0], count, sum(map(Tensor.numel, matrices)) // count)
    return {
        "weight": weight._replace(stored_bytes=weight_bytes(layer)),
        "biases": sum(each.numel() for each in stacks if each.dim() == 2) // count,
    }
