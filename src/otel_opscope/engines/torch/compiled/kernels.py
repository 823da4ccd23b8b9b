"""Names and costs each kernel that generated code has just called."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from otel_opscope.data.vocabulary import identify_brick
from otel_opscope.engines.interface import Timer
from otel_opscope.engines.torch.compiled.fused import FusedKernel
from otel_opscope.engines.torch.compiled.weights import Layer, Layers, address_of, take_by_widths
from otel_opscope.engines.torch.eager.aten_costs import ATEN_OPS, Kind
from otel_opscope.engines.torch.eager.attention_costs import AttentionCosts
from otel_opscope.engines.torch.eager.costing import call_cost, host_timer
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.eager.operands import describe, like
from otel_opscope.engines.torch.tensors import tensors_in
from otel_opscope.ops.formulas import Cost
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.table import op_rule

_BEFORE_OUTPUT = ("QkvProjection", "FusedAttention")
_ATTENTION = re.compile(r"aten::_?scaled_dot_product_(flash_attention_for_cpu|attention)")
# With freezing or quantisation, ops whose weight is stored in a layout of their own.
_PACKED = re.compile(
    r"(mkl|mkldnn|onednn)::(?!_reorder)\w*(linear|conv)|aten::_weight_int\dpack_mm"
)
_SOURCES, _WEIGHTS = ("X", "x", "qx", "self"), ("ORI_W", "W", "w", "qw", "mat2")
_TAGS = {"pointwise": "Elementwise", "reduction": "Reduction"}
_MAX_REMEMBERED = 1024
_remembered: dict[object, tuple[Cost | None, object]] = {}


class Operation:
    """One of torch's ops, or a custom one."""

    def __init__(self, op: Any) -> None:
        schema = op._schema
        self.name = name = schema.name
        self.defaults = {each.name: each.default_value for each in schema.arguments}
        self.aten = ATEN_OPS.get(name.removeprefix("aten::"))
        self.is_attention, self.is_packed = bool(_ATTENTION.match(name)), bool(_PACKED.match(name))
        self.touches_all = next((_TAGS[tag.name] for tag in op.tags if tag.name in _TAGS), "")
        """A name for it, if it reads each of its operands once."""
        self.role = Role(*op_rule(name)[:2])
        if self.is_packed:
            self.role = Role("Conv" if "conv" in name else "Linear")
        elif self.aten and self.aten.kind is not Kind.INDEXING:
            self.role = Role(self.aten.brick)
        self.is_product = self.role.brick in ("Linear", "MatMul", "Conv", "MoeExperts")
        # The cost of these depends on their values.
        self.by_shapes = not self.is_attention and self.role.brick != "MoeExperts"

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """All its arguments, in order."""
        return {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}


operation_of = lru_cache(maxsize=1024)(Operation)


class Kernels:
    """Those of one pass, in the order that they ran. Each method gives the timer for one call."""

    def __init__(self, layers: Layers, addresses: tuple[dict[int, Layer], ...]) -> None:
        self._layers, (self._small, self._products) = layers, addresses
        self._attention = AttentionCosts(layers.groups_by_width)
        self._unused = list(layers.linear)
        self._in_attention = False
        self.flops = self.bytes = 0
        self.are_all_costed = True

    def fused(self, kernel: FusedKernel, args: Any, kwargs: object, result: object) -> Timer:
        role, path = Role(kernel.brick(in_attention=self._in_attention)), None
        if kernel.widths:
            role, path, *_ = self._product(args, kernel.widths, kernel.is_batched)
        else:
            layers = [self._small[x] for x in map(address_of, args) if x in self._small]
            norms = (
                x for x in layers if identify_brick(x.role.brick, x.role.category)[1] == "Norm"
            )
            alike = (each for each in layers if each.role.brick == role.brick)
            role, path, *_ = next(norms, None) or next(alike, (role, None))
        key = kernel, role.brick, *map(_shape_of, args)
        if (known := _remembered.get(key)) is None:
            floats = (each.dtype for each in tensors_in(args[::-1]) if each.is_floating_point())
            cost = kernel.cost(role.brick, [*map(_operand, args)])
            known = _remember(key, cost, next(floats, torch.float32))
        return self._timer(role, path, *known)

    def op(self, subject: tuple[Operation, Layer], args: Any, kwargs: Any, result: Any) -> Timer:
        """The layer is as far as it is known before the op's arguments are."""
        op, (role, path, *_) = subject
        out = next(tensors_in((result, kwargs, args)), None)
        if out is None or not out.is_cpu:
            return self._timer(role, path, None, None)
        if "layer_name" in op.defaults:
            given = op.named(args, kwargs)
            name = getattr(given["layer_name"], "value", given["layer_name"])  # vLLM wraps the text
            layer = self._layers.by_name.get((name, role.brick))
            if layer and layer.module and (cost_of := call_cost(layer.role)):
                found = cost_of(layer.module(), (*given.values(),), None, None)
                return self._timer(layer.role, layer.path, found, next(tensors_in(args), out).dtype)
        key = op, *map(_shape_of, (*args, *kwargs.values(), out))
        if (known := _remembered.get(key)) is None:
            known = self._cost(op, op.named(args, kwargs), out)
            if op.by_shapes:
                _remember(key, *known)
        cost, dtype = known
        if role.brick in ("Linear", "MatMul"):
            widths = (*map(int, cost.shape.split("x")[1:]),) if cost and cost.shape else None
            layer = self._product(args, widths, "bmm" in op.name or "matmul" in op.name)
            role, path = layer.role, layer.path or path
        elif (op.is_product or op.aten) and not path:
            table = self._products if op.is_product else self._small
            path = next((x.path for x in map(table.get, map(address_of, args)) if x), None)
        return self._timer(role, path, cost, dtype)

    def _product(self, args: Sequence[Any], widths: Any, is_batched: bool) -> Layer:
        if layer := next(filter(None, map(self._products.get, map(address_of, args))), None):
            for at, each in enumerate(self._unused):
                if each is layer:
                    del self._unused[at]
                    break
            return layer
        if is_batched:
            return Layer(Role("FusedAttention" if self._in_attention else "MatMul"), None)
        found = take_by_widths(self._unused, *widths) if widths else None
        return found or Layer(Role("Linear"), None)

    def _cost(
        self, op: Operation, given: dict[str, Any], out: Tensor
    ) -> tuple[Cost | None, object]:
        values, dtype = (*given.values(),), out.dtype
        found: object
        if op.is_attention:
            self._attention.forget_mask()  # Inductor reuses a buffer for other values
            found = self._attention.cost("sdpa", None, (), given, out)
        elif op.is_packed:
            source = next(given[name] for name in _SOURCES if name in given)
            found = _packed_cost(op, given, source, out)
            dtype = source.dtype if source.is_floating_point() else torch.int8
        elif op.aten:
            found = op.aten.cost(self._attention, values, out)
            dtype = torch.int8 if op.name == "aten::_int_mm" else dtype
        else:
            rule = op_rule(op.name)
            found = rule.cost(rule.bind(describe([*values])))
        if found is None and op.touches_all:
            operands = [describe(each) for each in (*tensors_in(values), out)]
            if all(isinstance(each, Operand) for each in operands):
                found = Cost(None, sum(each.stored_bytes for each in operands))
        return found if isinstance(found, Cost) else None, dtype

    def _timer(self, role: Role, path: str | None, cost: object, dtype: object) -> Timer:
        if role.brick in _BEFORE_OUTPUT or role.brick.endswith(("Projection", "Linear", "Conv")):
            self._in_attention = role.brick in _BEFORE_OUTPUT
        if isinstance(cost, Cost):
            self.flops, self.bytes = self.flops + (cost.flops or 0), self.bytes + cost.bytes
        else:
            self.are_all_costed = False
        return host_timer(role, path, dtype, cost)


def _remember(key: object, cost: Cost | None, dtype: object) -> tuple[Cost | None, object]:
    if len(_remembered) >= _MAX_REMEMBERED:
        _remembered.clear()
    return _remembered.setdefault(key, (cost, dtype))


def _shape_of(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, (list, tuple)):
        return (*map(_shape_of, value),)
    return value if isinstance(value, (int, str)) else type(value)


def _operand(value: Any) -> Any:
    """oneDNN's own layout has no strides."""
    is_opaque = isinstance(value, Tensor) and value.is_mkldnn
    return like(value, *value.shape) if is_opaque else describe(value)


def _packed_cost(op: Operation, given: dict[str, Any], source: Tensor, out: Tensor) -> object:
    weight = _operand(next(given[name] for name in _WEIGHTS if name in given))
    others = [given[x] for x in ("other", "scales", "qScaleAndZeros") if x in given]
    operands = {"source": _operand(source), "bias": _operand(given.get("B", given.get("bias")))}
    operands["out"] = _operand(out)
    if op.role.brick == "Conv":
        transposed = "transpose" in op.name  # whose packed weight has its sides swapped
        return None if transposed else op_rule("aten::conv2d").cost({**operands, "weight": weight})
    operands["right"] = weight._replace(shape=(source.shape[-1], out.shape[-1]))
    return op_rule("aten::addmm").cost({**operands, "others": describe([*tensors_in(others)])})
