"""Turns a finished call into the timer that it counts under, with its cost."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn, strided

from otel_opscope.engines.interface import ByShapes, Call, Op, Step, Timer, now, op_timer
from otel_opscope.engines.torch.compilation import is_transforming, never_compiled
from otel_opscope.engines.torch.eager import operands
from otel_opscope.engines.torch.eager.attention_costs import (
    Arguments,
    AttentionCosts,
    Keywords,
    multihead,
)
from otel_opscope.engines.torch.eager.functions import Use
from otel_opscope.engines.torch.eager.layers import MULTIHEAD, Role, as_op
from otel_opscope.engines.torch.tensors import local_part, tensors_in
from otel_opscope.ops.formulas import Cost, Growing
from otel_opscope.ops.table import op_rule

CallCost = Callable[[Any, Arguments, Keywords, Any], Cost | Growing | None]
Costing = Callable[[Any, Arguments, Keywords, Any], Timer | None]
_MAX_SHAPES, _MAX_ALIKE = 16, 256
# Their costs depend only on shapes. Attention's also depends on its mask's values.
_FUNCTIONS = {
    "rope": as_op("opscope::rope", operands.rope),
    "cache": as_op("opscope::cache_update", operands.cache_update),
}

# All that these read of a layer is its type and its weights' shapes.
_SIMPLE_READERS = operands.linear, operands.norm, operands.activation
_alike: dict[object, Cost | Growing | None] = {}


def host_timer(role: Role, path: str | None, dtype: object, cost: object) -> Timer:
    op = Op(role.brick, role.category, path, dtype)
    return op_timer(op, cost if isinstance(cost, Cost) else None)


def count_as_overhead(step: Step, around: Call | None, since_ns: int) -> None:
    """Counts the time since then as ours, so that the brick round it is not blamed."""
    spent_ns = now() - since_ns
    if around:
        around.nested_ns += spent_ns
    step.add_overhead(spent_ns)


def thunk_timer(role: Role, path: str | None) -> Timer:
    return op_timer(Op(role.brick, module=path, device=None))


def sampling_timer(result: object) -> Timer | None:
    """Costs the choice of a token, which takes at least reading its sequence's last logits."""
    logits = getattr(result, "logits", None)
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        return None
    rows, _, scores = logits.shape
    return _reading_logits(logits.dtype, rows * scores * logits.itemsize)


@lru_cache(_MAX_SHAPES)
def _reading_logits(dtype: object, size: int) -> Timer:
    return host_timer(Role("Sampling"), None, dtype, Cost(0, size))


def call_cost(role: Role) -> CallCost | None:
    """Gives the function that costs a call of a layer in this role; None if it has no formula."""
    if role == MULTIHEAD:
        return multihead
    if role.op is None or (read := role.read) is None:
        return None
    rule = op_rule(role.op)

    def cost(module: Any, args: Arguments, kwargs: Keywords, result: Any) -> Any:
        inputs, outputs = (
            [operands.as_rows(local_part(each)) for each in tensors_in(side)]
            for side in ((args, kwargs), result)
        )
        found = read(module, inputs, outputs) if inputs else None
        return found and rule.cost({name: operands.describe(each) for name, each in found.items()})

    return cost


def function_cost(use: Use, attention: AttentionCosts) -> CallCost | None:
    if use in ("sdpa", "transformers_sdpa", "transformers_eager"):
        return partial(attention.cost, use)
    return call_cost(_FUNCTIONS[use]) if use in _FUNCTIONS else None


def module_costing(module: nn.Module, role: Role, path: str | None) -> Costing | None:
    """Gives the function that turns a module's call into its timer, if it has a formula."""
    if (cost := call_cost(role)) is None:
        return None
    if role.read in _SIMPLE_READERS:
        cost = partial(_as_alike_layers, role.op, cost)
    # Its arithmetic is not in the dtype of its output, so that dtype's roof does not apply.
    costing = _by_call(role, path, cost, "int8" if "_packed_params" in module._modules else None)
    return _remembered(costing) if role.by_shapes else costing


def natively(costing: Costing | None, role: Role) -> Costing | None:
    """Wraps a module's costing so that no Python runs while shapes repeat. Only a probe can call
    it.
    """
    return costing and (ByShapes(costing, Tensor) if role.by_shapes else costing)


def function_costing(use: Use, role: Role, attention: AttentionCosts) -> Costing | None:
    if (cost := function_cost(use, attention)) is None:
        return None
    costing = _by_call(role, None, cost)
    if use in _FUNCTIONS:
        return ByShapes(_remembered(costing), Tensor, 2 if use == "cache" else 0)
    costing = never_compiled(nor_callees=True)(attention.for_alike_layers(use, costing))
    # Torch's own function hides all but the first key from a lone causal query.
    return costing if use == "sdpa" else ByShapes(costing, Tensor, 3, "attention_mask")


def _as_alike_layers(
    op: object, cost: CallCost, layer: nn.Module, args: Arguments, kwargs: Keywords, result: Any
) -> Cost | Growing | None:
    """Costs a call once for all layers of one type and shape, since a stack repeats a few."""
    held = {name: each for name, each in layer._parameters.items() if each is not None}
    tensors = (*args, result, *held.values())
    if kwargs or layer._modules or layer._buffers or not all(map(_is_dense, tensors)):
        return cost(layer, args, kwargs, result)
    key = op, type(layer), *held, *[(x.shape, x.stride(), x.dtype) for x in tensors]
    try:
        return _alike[key]
    except KeyError:
        if len(_alike) >= _MAX_ALIKE:
            _alike.clear()
    return _alike.setdefault(key, cost(layer, args, kwargs, result))


def _is_dense(given: Any) -> bool:
    return type(given) in (Tensor, nn.Parameter) and given.layout == strided and not given.is_nested


def _by_call(role: Role, path: str | None, cost: CallCost, dtype: str | None = None) -> Costing:
    @never_compiled(nor_callees=True)
    def costing(subject: Any, args: Arguments, kwargs: Keywords, result: Any) -> Any:
        output = next(tensors_in(result), None)
        if output is None or not output.is_cpu or is_transforming():
            return None
        found = cost(subject, args, kwargs, result)
        return found and host_timer(role, path, dtype or output.dtype, found)

    return costing


def _remembered(costing: Costing) -> Costing:
    """Caches a costing that depends only on shapes. Decoding repeats the same few for ever."""
    timers: dict[object, Timer | None] = {}

    @never_compiled(nor_callees=True)
    def remembered(module: Any, args: Arguments, kwargs: Keywords, result: Any) -> Any:
        is_simple = not kwargs and len(args) == 1 and type(args[0]) is type(result) is Tensor
        tensors = [args[0], result] if is_simple else [*tensors_in((args, kwargs, result))]
        if any(type(each) is not Tensor or each.is_nested for each in tensors):
            return costing(module, args, kwargs, result)
        key = (*[(each.shape, each.dtype) for each in tensors],)
        try:
            return timers[key]
        except KeyError:
            if len(timers) >= _MAX_SHAPES:
                timers.clear()
        return timers.setdefault(key, costing(module, args, kwargs, result))

    return remembered
