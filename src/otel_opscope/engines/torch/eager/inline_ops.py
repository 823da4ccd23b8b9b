"""Times and costs the ops that a model runs outside the layers that we have a formula for.

They may be called as functions, from a helper, on a bare parameter, or by a fused or recurrent
layer. Each is a brick of its own, unless it is part of a module that is one brick as a whole.

Element-wise arithmetic, most copies and reductions stay in their block's brick, with no cost. Ops
on a GPU, on a thread that the model starts, or in a custom kernel are not heard.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from otel_opscope.engines.interface import (
    Call,
    Probe,
    Step,
    Timer,
    guarded,
    innermost_brick,
    now,
    open_step,
)
from otel_opscope.engines.torch.compilation import is_recording, is_transforming
from otel_opscope.engines.torch.eager import dispatcher
from otel_opscope.engines.torch.eager.aten_costs import ATEN_OPS, AtenOp, Kind
from otel_opscope.engines.torch.eager.attention_costs import AttentionCosts
from otel_opscope.engines.torch.eager.costing import Costing, count_as_overhead, host_timer
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.tensors import tensors_in
from otel_opscope.ops.formulas import Cost, total


class Around(Enum):
    """What becomes of the ops that a module's own code calls."""

    BLOCK = auto()
    """Each is a brick."""
    WHOLE = auto()
    """Its cost is that of the main ones, unless it has a formula."""
    ONE_OP = auto()
    """One of torch's layers, such as pooling. Its cost is that of them all."""


class Surroundings(NamedTuple):
    """What a plan of probes knows of the modules in which ops may run."""

    around: Mapping[Timer, Around]
    products: Mapping[int, tuple[Role, str | None]]
    """By the id of its weight, a linear layer's role and path. A block may borrow the weight."""
    attention: AttentionCosts
    uncosted: Timer


class InlineOps(dispatcher.Listener):
    """Hears, times and costs the inline ops of one detailed pass."""

    def __init__(self, step: Step, surroundings: Surroundings) -> None:
        self._step, self._surroundings = step, surroundings
        self._parts: dict[Call | None, list[tuple[Cost | None, object]]] = {}
        self.were_any = False
        """Whether any op was heard of that no layer's formula covers."""
        self.uncosted: set[str] = set()
        """The bricks with a main op whose cost is unknown."""
        self.in_users_bricks: list[Cost] = []
        self._sizes_read: set[int] = set()
        self._weights_read: set[int] = set()

    def has_read(self, weight: Tensor) -> bool:
        """Whether an op with a cost took the weight: whole, a part of it, or a copy of its size."""
        return weight.numel() in self._sizes_read or id(weight) in self._weights_read

    def stand_in(self, name: str, op: Any, args: tuple[Any, ...]) -> Callable[..., Any]:
        start_ns, call = now(), innermost_brick()
        target: Callable[..., Any] = op.redispatch
        if call is None or open_step() is not self._step:
            return target
        aten = ATEN_OPS[name]
        if not is_recording():
            target = self._timing(call, aten, op, args)
        elif is_transforming() and aten.kind in (Kind.MAIN, Kind.PRODUCT):
            self.were_any = True  # `vmap` hides its batch, so the op does more than its shapes say
            self.uncosted.add(aten.brick)
        count_as_overhead(self._step, call, start_ns)
        return target

    def _timing(self, call: Call, aten: AtenOp, op: Any, args: Any) -> Callable[..., Any]:
        """Chooses how an op is run: as a brick, as a part of the open one, or untimed."""
        untimed: Callable[..., Any] = op.redispatch
        if aten.kind is Kind.INDEXING and _weight_of(args[0]) is None:
            return untimed
        if aten.kind is Kind.GLUE and call.timer is not self._surroundings.uncosted:
            return untimed
        around = self._surroundings.around.get(call.timer, Around.WHOLE)
        is_attending = call.timer.site.name == "AttentionGlue"
        if aten.kind in (Kind.SMALL, Kind.SOFTMAX) and around is not Around.ONE_OP:
            is_apart = is_attending or aten.kind is Kind.SMALL
            if around is Around.WHOLE or not is_apart or aten.brick == call.timer.site.name:
                return untimed
        if around is not Around.BLOCK:
            return partial(self._as_part_of, call, aten, op)
        self.were_any |= aten.kind is not Kind.GLUE  # it is not worth listening for alone
        role, path = Role(aten.brick), call.timer.origin.module
        if aten.kind is Kind.PRODUCT:
            weights = [each for each in map(_weight_of, tensors_in(args)) if each is not None]
            if weights:
                role, path = self._surroundings.products.get(id(weights[0]), (Role("Linear"), path))
            elif is_attending:
                role = Role("FusedAttention")
        probe: Callable[..., Any] = Probe(
            self._surroundings.uncosted, untimed, self._timer, (aten, op, role, path)
        )
        return probe

    def timer_of_parts(self, role: Role, path: str | None) -> Timer | None:
        """Gives the timer of the module call that is ending, costed by the ops that it called."""
        parts = self._parts.pop(innermost_brick(), None)
        if not parts or self.is_cut_short:
            return None
        self.were_any = True
        whole = parts[0][0] if len(parts) == 1 else total(cost for cost, _ in parts)
        if whole is None:
            self.uncosted.add(role.brick)
        return host_timer(role, path, parts[0][1], whole)

    def _as_part_of(self, call: Call, aten: AtenOp, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = op.redispatch(*args, **kwargs)
        with guarded:
            start_ns = now()
            cost, dtype = self._cost(aten, op, args[1:], kwargs, result)
            if call.timer.origin is not None:
                self._parts.setdefault(call, []).append((cost, dtype))
            elif cost:  # the user's brick keeps its time, and the cost that they gave it
                self.were_any = True
                self.in_users_bricks.append(cost)
            count_as_overhead(self._step, call, start_ns)
        return result

    def _timer(self, subject: Any, args: Any, kwargs: Any, result: Any) -> Timer:
        aten, op, role, path = subject
        cost, dtype = self._cost(aten, op, args[1:], kwargs, result)
        if cost is None and aten.kind.is_main:
            self.uncosted.add(role.brick)
        return host_timer(role, path, dtype, cost)

    def _cost(
        self, aten: AtenOp, op: Any, args: Any, kwargs: Any, result: Any
    ) -> tuple[Cost | None, object]:
        out = next(tensors_in(result))
        given = (*args, *(each.default_value for each in op._schema.arguments[len(args) :]))
        cost = aten.cost(self._surroundings.attention, given, out) if out.is_cpu else None
        if not isinstance(cost, Cost):
            return None, out.dtype
        if aten.kind.is_main:
            for each in tensors_in(args):
                self._sizes_read.add(each.numel())
                self._weights_read.add(id(_weight_of(each)))
        return cost, out.dtype


def or_by_its_parts(costing: Costing | None, role: Role, path: str | None) -> Costing:
    """Makes the costing of a module that is one brick: by its formula, or else by its ops."""

    def timer(*call: Any) -> Timer | None:
        found, ops = costing and costing(*call), dispatcher.listener()
        if found or not isinstance(ops, InlineOps):
            return found
        return ops.timer_of_parts(role, path)

    return timer


def _weight_of(tensor: Tensor) -> Tensor | None:
    """The matrix of weights that a tensor is, or is a view of."""
    whole = tensor if tensor._base is None else tensor._base
    return whole if isinstance(whole, nn.Parameter) and whole.dim() > 1 else None
