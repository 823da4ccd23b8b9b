"""The ATen ops that a detailed step listens for, and how each call's arguments give its cost.

An op that is made of these, as `einsum`, `conv2d` and `lstm_cell` are, needs no row.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, strided

from otel_opscope.engines.torch.eager.attention_costs import AttentionCosts, encoder_pairs
from otel_opscope.engines.torch.eager.operands import describe, describe_rows, like
from otel_opscope.engines.torch.tensors import has_values, tensors_in
from otel_opscope.ops.formulas import copy, total
from otel_opscope.ops.table import GLUE_BRICK, op_rule

Arguments = tuple[Any, ...]


class Kind(Enum):
    """Says when an op is a brick of its own, and whether a sum may leave it out."""

    MAIN = auto()
    PRODUCT = auto()
    """It is named for what it multiplies: a weight, or attention's scores."""
    INDEXING = auto()
    """It is a look-up only in a matrix of weights."""
    SMALL = auto()
    SOFTMAX = auto()
    """It is a brick only in attention."""
    GLUE = auto()
    """It is a brick only where its time would else have no name."""

    @property
    def is_main(self) -> bool:
        return self in (Kind.MAIN, Kind.PRODUCT, Kind.INDEXING)


class AtenOp(NamedTuple):
    """How one ATen op is named and costed."""

    brick: str
    kind: Kind
    cost: Callable[[AttentionCosts, Arguments, Tensor], object]
    """Takes all the arguments in order, and the first result."""


def _by_row(name: str, _: AttentionCosts, args: Arguments, out: Tensor) -> object:
    """Costs an op by the row of that name in the table of ops."""
    rule = op_rule(name)
    operands = rule.bind([*map(describe_rows, args)])
    return operands and rule.cost({**operands, "out": describe_rows(out)})


def _product(attention: AttentionCosts, args: Arguments, out: Tensor) -> object:
    left, right = args[:2]
    if not right.is_nested:
        return _by_row("aten::matmul", attention, args, out)
    pairs = zip(left.unbind(), right.unbind(), strict=True)
    rule = op_rule("aten::matmul")
    return total(rule.cost({"source": describe(x), "right": describe(y)}) for x, y in pairs)


def _grouped_product(_: AttentionCosts, args: Arguments, out: Tensor) -> object:
    source, stack, ends = args[:3]
    if ends is None:
        return _by_row("aten::matmul", _, args, out)
    if stack.dim() != 3 or source.dim() != 2 or not has_values(ends):
        return None
    ends = [0, *ends.tolist()]
    operands = {
        "weight": like(stack, len(stack), stack[0].numel()),
        **{"routed_rows": ends[-1], "experts_read": len({*ends}) - 1},
        "others": [like(each, ends[-1], each.shape[1]) for each in (source, out)],
    }
    return op_rule("opscope::stacked_experts").cost(operands)


def _attention(attention: AttentionCosts, args: Arguments, out: Tensor) -> object:
    return attention.cost("sdpa", None, args, None, out)


def _look_up(_: AttentionCosts, args: Arguments, out: Tensor) -> object:
    operands = {"source": args[0], "indices": next(tensors_in(args[1:]), None), "out": out}
    return op_rule("aten::embedding").cost({k: describe_rows(v) for k, v in operands.items()})


def _recurrent(_: AttentionCosts, args: Arguments, out: Tensor) -> object:
    is_packed = isinstance(args[3], list)  # then the sizes of the batches come second
    state, weights = args[2:4] if is_packed else args[1:3]
    operands = {"source": args[0], "weights": weights, "others": [*tensors_in(state), out]}
    return op_rule("opscope::recurrent").cost({k: describe(v) for k, v in operands.items()})


def _encoder_layer(_: AttentionCosts, args: Arguments, out: Tensor) -> object:
    if (pairs := encoder_pairs(args[0], *args[18:20])) is None:
        return None
    operands = {"source": describe_rows(args[0]), "weights": describe([*tensors_in(args[1:18])])}
    return op_rule("opscope::encoder_layer").cost({**operands, "pairs": pairs})


def _joined(_: AttentionCosts, args: Arguments, out: Tensor) -> object:
    return copy(describe_rows(out), describe_rows(out)) if out.layout == strided else None


def _unknown(*_: object) -> None:
    """Gives no cost. The op is still heard, so that no sum without it passes for whole."""


def _rows(names: str, brick: str, kind: Kind, cost: Any = None) -> dict[str, AtenOp]:
    """Lists alike ops. `cost` is a function or a row of the table; by default, their own."""
    return {
        name: AtenOp(brick, kind, cost if callable(cost) else partial(_by_row, row))
        for name in names.split()
        for row in [cost or f"aten::{name}"]
    }


_POOLS = " ".join(
    f"{adaptive}{how}_pool{axes}d"
    for adaptive in ("", "adaptive_")
    for how in ("max", "avg")
    for axes in (1, 2, 3)
)
_RESIZES = " ".join(
    f"upsample_{how}"
    for how in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d")
)
_ACTIVATIONS = "relu relu_ relu6 gelu silu silu_ mish elu leaky_relu hardswish sigmoid tanh"
_ADDED_PRODUCTS = "addmm addmm_ _addmm_activation baddbmm baddbmm_ addmv addmv_"
_PACKED_PRODUCTS = "_weight_int8pack_mm _weight_int4pack_mm_for_cpu _dyn_quant_matmul_4bit"
_ATTENTION_KERNELS = "_native_multi_head_attention _scaled_dot_product_flash_attention_for_cpu"
ATEN_OPS = {
    **_rows("linear _int_mm _scaled_mm", "Linear", Kind.PRODUCT),
    **_rows("matmul mm bmm mv dot vdot", "MatMul", Kind.PRODUCT, _product),
    **_rows(_ADDED_PRODUCTS, "MatMul", Kind.PRODUCT, "aten::addmm"),
    **_rows(_PACKED_PRODUCTS, "Linear", Kind.PRODUCT, _unknown),
    **_rows("_cdist_forward _trilinear", "MatMul", Kind.MAIN, _unknown),
    **_rows("bilinear", "Bilinear", Kind.MAIN, "opscope::bilinear"),
    **_rows("_grouped_mm", "MoeExperts", Kind.MAIN, _grouped_product),
    **_rows("convolution _convolution", "Conv", Kind.MAIN),
    **_rows("conv_tbc", "Conv", Kind.MAIN, _unknown),
    **_rows(_ATTENTION_KERNELS, "FusedAttention", Kind.MAIN, _unknown),
    **_rows("scaled_dot_product_attention", "FusedAttention", Kind.MAIN, _attention),
    **_rows("_scaled_dot_product_attention_math", "FusedAttention", Kind.MAIN, _attention),
    **_rows("_transformer_encoder_layer_fwd", "TransformerEncoderLayer", Kind.MAIN, _encoder_layer),
    **_rows("lstm", "LSTM", Kind.MAIN, _recurrent),
    **_rows("gru", "GRU", Kind.MAIN, _recurrent),
    **_rows("rnn_tanh rnn_relu", "RNN", Kind.MAIN, _recurrent),
    **_rows("embedding", "Embedding", Kind.MAIN),
    **_rows("embedding_bag", "EmbeddingBag", Kind.MAIN),
    **_rows("index index_select", "Embedding", Kind.INDEXING, _look_up),
    **_rows("softmax", "AttentionSoftmax", Kind.SOFTMAX),
    **_rows("layer_norm", "LayerNorm", Kind.SMALL),
    **_rows("rms_norm", "RmsNorm", Kind.SMALL),
    **_rows("group_norm", "GroupNorm", Kind.SMALL),
    **_rows("batch_norm", "BatchNorm", Kind.SMALL),
    **_rows(_ACTIVATIONS, "Activation", Kind.SMALL),
    **_rows("cat stack", GLUE_BRICK, Kind.GLUE, _joined),
    **_rows(_POOLS, "Pooling", Kind.SMALL, "opscope::pooling"),
    **_rows(_RESIZES, "Interpolate", Kind.SMALL, "opscope::resize"),
}
