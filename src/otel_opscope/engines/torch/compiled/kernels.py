"""Names and costs each kernel that generated code has just called."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from otel_opscope.data.vocabulary import identify_brick
from otel_opscope.engines.interface import Timer, guarded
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
_MAX_REMEMBERED, _MAX_TAPES, _SMALL_MASK = 1024, 256, 2**18
_NO_TAPE: Iterator[Timer | None] = iter(())
_Costed = tuple[Cost | None, object]
"""With the dtype that it computes in."""
_remembered: dict[object, _Costed] = {}


class Operation:
    """What is fixed about one of torch's ops, or a custom one: its brick, and how it is costed."""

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
        self.by_shapes = not self.is_attention and self.role.brick != "MoeExperts"
        self.by_shapes &= "layer_name" not in self.defaults

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Gives all of a call's arguments by name, in the schema's order."""
        given = {**self.defaults, **dict(zip(self.defaults, args, strict=False)), **kwargs}
        return {name: [*x] if type(x) is tuple else x for name, x in given.items()}


operation_of = lru_cache(maxsize=1024)(Operation)


class _Tape(NamedTuple):
    """What one run of a graph gave, and will give again for the same weights and sizes."""

    timers: list[Timer | None]
    """One for each kernel. None where the cost depends on values."""
    attention_products: int | None
    unused: list[Layer]


class Kernels:
    """Names and costs the kernels of one pass, in the order that they run.

    The kernels leave our code and data out of the caches, so that naming one takes some 20 µs. A
    graph is therefore named once for each set of sizes, and its later runs read a tape.
    """

    def __init__(self, layers: Layers) -> None:
        self._layers = layers
        self._attention = AttentionCosts(layers.groups_by_width)
        self._unused = list(layers.linear)
        self._attention_products: int | None = None
        """How many of attention's own two have run since its first projection; None outside it."""
        self._playing: Iterator[Timer | None] = _NO_TAPE
        self._recording: list[Timer | None] = []
        self._is_by_shapes = True
        self._last_attention: tuple[object, Any, Any] = None, None, None

    def run_graph(self, graph: object, code: Callable[..., Any], inputs: list[Any]) -> Any:
        """Runs a graph's probed code. `graph` is None if its kernels or shapes depend on values."""
        key, tapes = None, self._layers.tapes
        with guarded:
            given = [
                x if type(x) is int else issubclass(type(x), Parameter) and id(x) for x in inputs
            ]
            key = graph and (graph, self._attention_products, len(self._unused), *given)
        outer, tape = (self._playing, self._recording), tapes.get(key)
        self._playing, self._recording = iter(tape.timers) if tape else _NO_TAPE, []
        try:
            result = code(inputs)
            if tape:
                self._attention_products, self._unused = tape.attention_products, list(tape.unused)
            elif key:
                if len(tapes) >= _MAX_TAPES:
                    tapes.clear()
                tapes[key] = _Tape(self._recording, self._attention_products, list(self._unused))
            return result
        finally:
            self._playing, self._recording = outer

    def timer(self, kernel: Any, args: Any, kwargs: Any, result: Any) -> Timer:
        """Gives the timer for a call that has just returned, of a fused kernel or an op and its
        layer.
        """
        if found := next(self._playing, None):
            return found
        self._recording.append(None)  # so that a fault leaves the others in their places
        self._is_by_shapes = True
        is_fused = type(kernel) is FusedKernel
        found = self._fused(kernel, args) if is_fused else self._op(kernel, args, kwargs, result)
        self._recording[-1] = found if self._is_by_shapes else None
        return found

    @property
    def _in_attention(self) -> bool:
        return self._attention_products is not None

    @cached_property
    def _small(self) -> dict[int, Layer]:
        return self._layers.by_address(products=False)

    @cached_property
    def _products(self) -> dict[int, Layer]:
        return self._layers.by_address(products=True)

    def _fused(self, kernel: FusedKernel, args: Any) -> Timer:
        role, path = Role(kernel.brick(in_attention=self._in_attention)), None
        if kernel.widths:
            role, path, *_ = self._product(args, kernel.widths, kernel.is_batched, Role("Linear"))
        elif role.brick == "FusedAttention":
            self._attention_products = 2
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

    def _op(self, subject: tuple[Operation, Layer], args: Any, kwargs: Any, result: Any) -> Timer:
        """Gives an op's timer. Its layer is as far as that is known before its arguments are."""
        op, (role, path, *_) = subject
        out = next(tensors_in((result, kwargs, args)), None)
        if out is None or not out.is_cpu:
            return self._timer(role, path, None, None)
        self._is_by_shapes = op.by_shapes
        if role.brick == "FusedAttention":
            self._attention_products = 2
        if "layer_name" in op.defaults:
            given = op.named(args, kwargs)
            name = getattr(given["layer_name"], "value", given["layer_name"])  # vLLM wraps the text
            layer = self._layers.by_name.get((name, role.brick))
            if layer and layer.module and (cost_of := call_cost(layer.role)):
                found = cost_of(layer.module(), (*given.values(),), None, None)
                return self._timer(layer.role, layer.path, found, next(tensors_in(args), out).dtype)
        key = op, *map(_shape_of, (*args, *kwargs.values(), out))
        if op.is_attention:
            known = self._attention_cost(key, op.named(args, kwargs), out)
        elif remembered := _remembered.get(key):
            known = remembered
        else:
            known = _op_cost(op, op.named(args, kwargs), out, self._attention)
            if op.by_shapes:
                _remember(key, *known)
        cost, dtype = known
        if role.brick in ("Linear", "MatMul"):
            widths = (*map(int, cost.shape.split("x")[1:]),) if cost and cost.shape else None
            layer = self._product(args, widths, "bmm" in op.name or "matmul" in op.name, role)
            role, path = layer.role, layer.path or path
        elif (op.is_product or op.aten) and not path:
            table = self._products if op.is_product else self._small
            path = next((x.path for x in map(table.get, map(address_of, args)) if x), None)
        return self._timer(role, path, cost, dtype)

    def _product(self, args: Sequence[Any], widths: Any, is_batched: bool, own: Role) -> Layer:
        """Finds a product's layer by its weight. It keeps its `own` role if it is no layer's."""
        if layer := next(filter(None, map(self._products.get, map(address_of, args))), None):
            for at, each in enumerate(self._unused):
                if each is layer:
                    del self._unused[at]
                    break
            return layer
        if is_batched:
            if self._attention_products is None:
                return Layer(Role("MatMul"), None)
            self._attention_products += 1
            return Layer(Role("FusedAttention"), None)
        # Inductor may put the value's projection between attention's two products.
        has_attended = (self._attention_products or 0) > 1
        found = take_by_widths(self._unused, *widths, has_attended=has_attended) if widths else None
        return found or Layer(own, None)

    def _attention_cost(self, key: object, given: dict[str, Any], out: Tensor) -> _Costed:
        """Costs attention, or gives the last cost again if the shapes and the mask are the same.

        Each layer may have its own copy of a mask, in a buffer that is later used for others.
        """
        mask, (last_key, last_mask, cost) = given["attn_mask"], self._last_attention
        if key != last_key or not (mask is None or mask.equal(last_mask)):
            self._attention.forget_mask()
            cost = self._attention.cost("sdpa", None, (), given, out)
            if mask is None or mask.numel() <= _SMALL_MASK:
                self._last_attention = key, None if mask is None else mask.clone(), cost
        return cost, out.dtype

    def _timer(self, role: Role, path: str | None, cost: object, dtype: object) -> Timer:
        if role.brick in _BEFORE_OUTPUT:
            self._attention_products = self._attention_products or 0
        elif role.brick.endswith(("Projection", "Linear", "Conv")):
            self._attention_products = None
        return host_timer(role, path, dtype, cost)


def _remember(key: object, cost: Cost | None, dtype: object) -> _Costed:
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
    """Describes an argument. One in oneDNN's own layout has no strides, and counts as dense."""
    is_opaque = isinstance(value, Tensor) and value.is_mkldnn
    return like(value, *value.shape) if is_opaque else describe(value)


def _op_cost(
    op: Operation, given: dict[str, Any], out: Tensor, attention: AttentionCosts
) -> _Costed:
    values, dtype = (*given.values(),), out.dtype
    found: object
    if op.is_packed:
        source = next(given[name] for name in _SOURCES if name in given)
        found = _packed_cost(op, given, source, out)
        dtype = source.dtype if source.is_floating_point() else torch.int8
    elif op.aten:
        found = op.aten.cost(attention, values, out)
        dtype = torch.int8 if op.name == "aten::_int_mm" else dtype
    else:
        rule = op_rule(op.name)
        found = rule.cost(rule.bind(describe([*values])))
    if found is None and op.touches_all:
        operands = [describe(each) for each in (*tensors_in(values), out)]
        if all(isinstance(each, Operand) for each in operands):
            found = Cost(None, sum(each.stored_bytes for each in operands))
    return found if isinstance(found, Cost) else None, dtype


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
