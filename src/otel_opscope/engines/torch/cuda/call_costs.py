"""Costs a module or function call on a device, where no tensor's values may be read.

Masked attention is costed from the step's context. That is too high for a sliding window over a
longer cache, and wrong for masked cross-attention that calls torch's function directly.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from otel_opscope.engines.torch.cuda.parts import BrickCall
from otel_opscope.engines.torch.cuda.recording import Marked
from otel_opscope.engines.torch.eager.attention_costs import AttentionCosts
from otel_opscope.engines.torch.eager.costing import call_cost, function_cost
from otel_opscope.engines.torch.eager.functions import BRICKS, Use
from otel_opscope.engines.torch.eager.layers import LINEAR, Role
from otel_opscope.engines.torch.eager.operands import describe, narrow_dtype
from otel_opscope.ops.formulas import Growing
from otel_opscope.ops.operand import Operand

Marking = Callable[[Callable[..., Any], Any], Marked]


class _UnreadMasks(AttentionCosts):
    """Costs attention without reading its mask, so that the cost waits for the step's context."""

    def allowed(self, mask: Any, queries: int, keys: int) -> object:
        return describe(mask) if isinstance(mask, Tensor) else Operand((), "bool", 1, 0)

    def cost(self, use: str, _: None, args: Any, kwargs: Any, result: Any) -> Any:
        if use == "attention":  # a kernel with a mask of its own, given only the new keys
            args, kwargs = args[:4], {**kwargs, "attention_mask": "causal"}
        found = super().cost(use, None, args, kwargs, result)
        if use == "sdpa" or not isinstance(found, Growing):
            return found
        if not (args and getattr(args[0], "is_causal", False)):  # its keys are not the context
            return None
        return found._replace(room=None) if use == "attention" else found


def module_marking(module: nn.Module, role: Role, path: str | None) -> Marking:
    """Gives what wraps a module's call, so that a recording knows which brick is issuing work."""
    cost = call_cost(role) if role.op else None
    is_whole = role.op is not None or role.brick in ("MoeExperts", "Adapter")
    dtype = narrow_dtype(module) if role.op == LINEAR.op else None
    new_part = partial(BrickCall, role.brick, role.category, path, is_whole, dtype, op=role.op)
    return lambda target, subject: Marked(target, new_part, cost, subject)


def function_marked(
    original: Callable[..., Any], use: Use, groups_by_width: Mapping[int, int]
) -> Marked:
    masks = _UnreadMasks(groups_by_width)
    cost = partial(masks.cost, use) if use == "attention" else function_cost(use, masks)
    return Marked(original, partial(BrickCall, BRICKS[use]), cost, None)
