"""What each op of ONNX Runtime is in the one table of ops, and how to find its operands.

A profile leaves out the weights that a kernel has repacked, and later inputs move up. So operands
are told apart by rank and dtype, and a product's weight by the shapes that it must have had.
"""

import re
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache, partial
from math import gcd, prod
from typing import Any, NamedTuple

from otel_opscope.ops import formulas
from otel_opscope.ops.formulas import Allowed, Cost
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.table import GLUE_BRICK, op_rule

Operands = dict[str, Any] | None


class Node(NamedTuple):
    """One run of a node. Equal ones have the same cost."""

    op: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    constant_bytes: int = 0
    """How much of `inputs` is part of the model."""
    weights: tuple[Operand, ...] = ()
    equation: str = ""
    """These two are from the model's file, if that could be read."""


class Masked(NamedTuple):
    """What a step's mask allows to attention that has so many queries and keys in each row."""

    queries: int
    keys: int
    allowed: Allowed


class Kind(Enum):
    LINEAR = auto()
    MATMUL = auto()
    """A product of two results."""
    CONV = auto()
    ATTENTION = auto()
    NORM = auto()
    ACTIVATION = auto()
    EMBEDDING = auto()
    ARITHMETIC = auto()
    COPY = auto()
    VIEW = auto()
    """It moves no data, or works only on shapes."""
    OTHER = auto()


class Meaning(NamedTuple):
    kind: Kind
    brick: str
    dtype: str = ""
    cost: Cost | None = None


@lru_cache(maxsize=256)
def operand(element: str, shape: tuple[int, ...]) -> Operand:
    """`element` is a type as ONNX Runtime or the ONNX format spells it."""
    dtype = _DTYPES.get(element := element.lower(), element.removesuffix("x2"))
    bits = int(found[0]) if (found := re.search(r"\d+", dtype)) else 8
    return Operand(shape, dtype, max(1, bits // 8), prod(shape) * bits // 8)


@lru_cache(maxsize=1024)
def meaning(node: Node, masked: Masked | None = None) -> Meaning:
    """Gives a node's kind, brick, dtype and cost, as far as they can be told."""
    op, inputs, outputs = node[:3]
    if _VIEWS.fullmatch(op) or (outputs and all(map(_is_shape, (*inputs, *outputs)))):
        return Meaning(Kind.VIEW, GLUE_BRICK)
    if _COPIES.fullmatch(op) or (op == "Gather" and not _looks_up(node)):
        return Meaning(Kind.COPY, GLUE_BRICK)
    if op not in _ROWS or not (inputs and outputs):
        return Meaning(Kind.OTHER, op)
    kind, name, read = _ROWS[op]
    if kind is Kind.ATTENTION:
        return _fused_attention(node, masked)
    rule, given = op_rule(name), read(node)
    dtype, brick = inputs[0].dtype.replace("uint", "int"), _OWN_NAMES.get(name, rule.brick)
    if kind is Kind.LINEAR and given:
        if len(given["right"].shape) > 2:
            kind, brick = Kind.MATMUL, "MatMul"
        if "int" in given["right"].dtype:  # no float's roof applies to it
            dtype = given["right"].dtype.replace("uint", "int")
    elif kind is Kind.EMBEDDING:
        dtype = outputs[0].dtype
    cost = rule.cost(given)
    if not isinstance(cost, Cost):
        return Meaning(kind, brick or op)
    return Meaning(kind, brick or op, dtype, cost)


def may_be_heavy(node: Node) -> bool:
    """Whether a step's cost would be only a part of the whole without this node's."""
    return bool(_HEAVY.search(node.op)) or any(len(each.shape) > 1 for each in node.weights)


def attention_cost(
    query: Operand, keys: int, key_grids: int, value_size: int, masked: Masked | None
) -> Cost | None:
    """The cost of attention, where `query` has a grid of queries for each sequence and head."""
    grids, queries, size = query.shape
    is_masked = masked and masked[:2] == (queries, keys) and not grids % masked.allowed.grids
    found = formulas.attention(
        query,
        query.shaped(key_grids, keys, size),
        query.shaped(key_grids, keys, value_size),
        mask=masked.allowed if masked and is_masked else None,
    )
    return found if isinstance(found, Cost) else None


def _is_shape(value: Operand) -> bool:
    return value.dtype in ("int64", "bool") and len(value.shape) < 2 and value.elements <= 8


def _looks_up(node: Node) -> bool:
    """Whether a `Gather` reads rows of a table of weights."""
    table = node.inputs[0]
    is_table = len(table.shape) == 2 and table.dtype not in ("int64", "int32", "bool")
    return is_table and node.constant_bytes >= table.stored_bytes


def _product(node: Node, scales: int = 0, weight_type: str = "") -> Operands:
    """Finds a product's operands. Its first few float ones are `scales`, and the next is a bias."""
    (source, *rest), out = node.inputs, node.outputs[0]
    if len(out.shape) < len(source.shape):  # it was multiplied by a vector
        out, rest = out.shaped(*out.shape, 1), [each.shaped(*each.shape, 1) for each in rest]
    *_, m, n = (1, 1, *out.shape)
    k = source.shape[-2 if len(source.shape) > 1 < len(out.shape) and source.shape[-2] != m else -1]
    right = source.shaped(k, n) if not weight_type else operand(weight_type, (k, n))
    if weight_type == "packed":
        if not (node.weights and k * n):
            return None
        stored = node.weights[0].stored_bytes
        right = Operand((k, n), f"int{8 * stored // (k * n)}", 1, stored)
        rest = [each for each in rest if each != node.weights[0]]
    elif given := [x for x in rest if x.width == right.width and x.shape[-2:] in ((k, n), (n, k))]:
        rest.remove(given[0])
        right = given[0]._replace(shape=(*given[0].shape[:-2], k, n))
    if bias := _bias(rest, scales):
        rest.remove(bias)
    source = source._replace(shape=(*out.shape[:-1], k))
    return {"source": source, "right": right, "bias": bias, "out": out, "others": rest}


def _bias(rest: list[Operand], scales: int) -> Operand | None:
    floats = [each for each in rest if "float" in each.dtype]
    return next((each for each in rest if each.dtype == "int32"), (*floats[scales:], None)[0])


def _convolution(node: Node, scales: int = 0, transposed: bool = False) -> Operands:
    (source, *rest), out = node.inputs, node.outputs[0]
    given, stated = (
        next((each for each in where if len(each.shape) == len(source.shape)), None)
        for where in (rest[: 1 + 2 * bool(scales)], node.weights)
    )
    if (weight := given or stated) is None:
        return None
    bias = _bias([each for each in rest if len(each.shape) < 2], scales)
    if given and stated and given.shape[2:] == stated.shape[2:] and given.shape != stated.shape:
        # The blocked layout pads the channels, and that work need not be done.
        out = out.shaped(out.elements // given.shape[0], stated.shape[0])
        weight, bias = given.shaped(*stated.shape), bias and bias.shaped(stated.shape[0])
    return {"source": source, "weight": weight, "bias": bias, "out": out, "transposed": transposed}


def _norm(node: Node, learned: int = 2) -> Operands:
    source, *rest = node.inputs
    vectors = [each for each in rest if len(each.shape) == 1][:learned]
    skipped = [each for each in rest if each.shape == source.shape]
    return {"source": source, "learned": vectors, "others": skipped}


def _embedding(node: Node) -> Operands:
    table = max(node.inputs, key=lambda each: (each.dtype[-2:] != "64", each.elements))
    indices = next((each for each in node.inputs if each.dtype in ("int64", "int32")), None)
    return {"source": table, "indices": indices, "out": node.outputs[0]}


def _recurrent(node: Node) -> Operands:
    weights = [x if len(x.shape) > 2 else x.shaped(x.elements) for x in node.weights]
    given = {"source": node.inputs[0], "weights": weights, "others": node.outputs}
    return given if sum(len(each.shape) > 2 for each in weights) >= 2 else None


def _source(node: Node) -> Operands:
    return {"source": node.inputs[0]}


def _source_and_out(node: Node) -> Operands:
    return {"source": node.inputs[0], "out": node.outputs[0]}


def _terms(node: Node) -> Operands:
    """Finds a sum's operands. Quantised ones pass as floats, as the formula omits integer sums."""
    is_quantised = node.op.startswith("QLinear")
    return {"others": [x._replace(dtype="float8") if is_quantised else x for x in node.inputs]}


def _einsum(node: Node) -> Operands:
    return {"equation": node.equation, "terms": node.inputs}


def _fused_attention(node: Node, masked: Masked | None) -> Meaning:
    """Costs a fused attention node.

    A head's size is not shown, and makes no difference: the widths' common divisor will do.
    """
    (source, *rest), (out, *present) = node.inputs, node.outputs
    if len(out.shape) not in (3, 4) or not out.elements:
        return Meaning(Kind.ATTENTION, "FusedAttention", out.dtype)
    rows, queries = out.shape[0], out.shape[-2]
    width = key_width = out.elements // (rows * queries)
    keys, key = queries, next((x for x in (*present[:1], *rest[:1]) if len(x.shape) > 2), None)
    if key and key.elements and len(key.shape) < 5:
        keys, key_width = key.shape[-2], key.elements // (rows * key.shape[-2])
    elif key:  # keys and values together
        keys = key.shape[-2 if present else 1]
    if masked and node.op == "GroupQueryAttention":  # its cache may have room to spare
        keys = min(keys, masked.keys)
    size = gcd(width, key_width)
    query = out.shaped(rows * width // size, queries, size)
    cost = attention_cost(query, keys, rows * key_width // size, size, masked)
    if node.op not in ("Attention", "QAttention") or (rest and len(rest[0].shape) > 2):
        return Meaning(Kind.ATTENTION, "FusedAttention", out.dtype, cost)
    # It holds the projections too, and passes their results on without storing them.
    weight = source.shaped(source.shape[-1], 3 * width)
    projected = formulas.product(source, weight, out.shaped(3 * width))
    if whole := formulas.total((cost, projected)):
        whole = whole._replace(bytes=source.stored_bytes + weight.stored_bytes + out.stored_bytes)
    return Meaning(Kind.ATTENTION, "MultiheadAttention", source.dtype.replace("uint", "int"), whole)


_DTYPES = {"float": "float32", "double": "float64", "mlfloat16": "float16"}
_VIEWS = re.compile("Shape|Size|Reshape|Squeeze|Unsqueeze|Flatten|Identity")
# What only moves values or makes masks. A better graph might do without, so they have no floor.
_COPIES = re.compile(
    "Transpose|Concat|Split|Slice|Expand|Tile|Pad|Cast|Range|Trilu|ConstantOfShape|Reorder.*"
    "|(Gather|Scatter)(Elements|ND)|Where|Equal|(Less|Greater)(OrEqual)?|And|Or|Not|IsNaN"
)
_HEAVY = re.compile("MatMul|Gemm|Conv|Attention|MoE|Einsum|Search|Tree|SVM|^Linear|LSTM|GRU|RNN")
# The table's name for these is not an op's. "" keeps ONNX's own.
_OWN_NAMES = {"aten::add": "", "opscope::recurrent": "", "aten::einsum": "MatMul"}
_INT8 = partial(_product, weight_type="int8")
_OPS: dict[str, tuple[Kind, str, Callable[[Node], Operands]]] = {
    "MatMul FusedMatMul Gemm FusedGemm": (Kind.LINEAR, "aten::mm", _product),
    "MatMulInteger DynamicQuantizeMatMul": (Kind.LINEAR, "aten::mm", partial(_INT8, scales=1)),
    "MatMulIntegerToFloat": (Kind.LINEAR, "aten::mm", partial(_INT8, scales=2)),
    "QLinearMatMul QGemm": (Kind.LINEAR, "aten::mm", partial(_INT8, scales=3)),
    "MatMulNBits MatMulBnb4": (
        Kind.LINEAR,
        "aten::mm",
        partial(_product, scales=1, weight_type="packed"),
    ),
    "Einsum": (Kind.MATMUL, "aten::einsum", _einsum),
    "Conv FusedConv NhwcFusedConv ConvInteger": (Kind.CONV, "aten::convolution", _convolution),
    "QLinearConv": (Kind.CONV, "aten::convolution", partial(_convolution, scales=3)),
    "ConvTranspose": (Kind.CONV, "aten::convolution", partial(_convolution, transposed=True)),
    "Attention QAttention MultiHeadAttention GroupQueryAttention": (Kind.ATTENTION, "", _source),
    "LayerNormalization SkipLayerNormalization": (Kind.NORM, "aten::layer_norm", _norm),
    "RMSNormalization SimplifiedLayerNormalization SkipSimplifiedLayerNormalization": (
        Kind.NORM,
        "aten::rms_norm",
        partial(_norm, learned=1),
    ),
    "InstanceNormalization GroupNormalization GroupNorm": (Kind.NORM, "aten::group_norm", _norm),
    "BatchNormalization": (Kind.NORM, "aten::batch_norm", _norm),
    "Relu LeakyRelu PRelu Elu Selu Clip Sigmoid HardSigmoid HardSwish Swish Mish Softplus Tanh Erf"
    " Gelu BiasGelu FastGelu QuickGelu QLinearSigmoid QLinearLeakyRelu": (
        Kind.ACTIVATION,
        "opscope::activation",
        _source,
    ),
    "Gather GatherBlockQuantized EmbedLayerNormalization QEmbedLayerNormalization": (
        Kind.EMBEDDING,
        "aten::embedding",
        _embedding,
    ),
    "Add Sub Mul Div Sum Neg Pow QLinearAdd QLinearMul": (Kind.ARITHMETIC, "aten::add", _terms),
    "Softmax QLinearSoftmax": (Kind.OTHER, "aten::softmax", _source),
    "RotaryEmbedding": (Kind.OTHER, "opscope::rope", _source),
    "MaxPool NhwcMaxPool AveragePool GlobalAveragePool GlobalMaxPool QLinearAveragePool"
    " QLinearGlobalAveragePool": (Kind.OTHER, "opscope::pooling", _source_and_out),
    "Resize Upsample": (Kind.OTHER, "opscope::resize", _source_and_out),
    "LSTM GRU RNN DynamicQuantizeLSTM": (Kind.OTHER, "opscope::recurrent", _recurrent),
}
_ROWS = {op: row for ops, row in _OPS.items() for op in ops.split()}
