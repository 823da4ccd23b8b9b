"""Names and costs the parts of a step or a graph: one part is one call of a brick."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from otel_opscope.ops import formulas
from otel_opscope.ops.formulas import Cost, Growing
from otel_opscope.ops.table import UNNAMED, kernel_rule, op_rule

WHOLE_GRAPH = "CudaGraph"
_PRODUCTS = (formulas.product, formulas.linear, formulas.einsum, formulas.experts)


@dataclass(eq=False)
class BrickCall:
    """One call of a brick on a device, which gets its time later."""

    brick: str
    category: str | None = None
    path: str | None = None
    is_whole: bool = True
    """Whether a product or attention inside it is its own work, and not a brick apart."""
    dtype: object = None
    cost: Cost | Growing | None = None
    op: str | None = None
    """Its name in the table of ops, for a module that has one."""


def op_part(name: str, values: Sequence[object], groups_by_width: Mapping[int, int]) -> BrickCall:
    """Names and costs an op, from its schema's name, such as `aten::mm`, and its arguments."""
    rule = op_rule(name)
    operands = rule.bind(values)
    if operands and rule.brick == "FusedAttention":
        operands["groups_by_width"] = groups_by_width
    if operands and name == "aten::matmul" and len(getattr(operands["right"], "shape", ())) > 2:
        rule = op_rule("aten::bmm")  # as it is called when torch takes it apart
    dtype = as_run(name, rule.dtype(values) or None)
    return BrickCall(rule.brick, rule.category, dtype=dtype, cost=rule.cost(operands))


def as_run(op: str | None, dtype: object) -> object:
    """The dtype whose roof applies to an op: `tfloat32` where float32 may use tensor cores."""
    if op is None or dtype not in ("float32", torch.float32):
        return dtype
    if (formula := op_rule(op).formula) is formulas.convolution:
        switch = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
    elif formula in _PRODUCTS:
        switch = torch.backends.cuda.matmul
    else:
        return dtype
    # Since torch 2.9, reading `allow_tf32` raises if the host used the newer setting.
    precision = getattr(switch, "fp32_precision", None)
    return "tfloat32" if (precision == "tf32" if precision else switch.allow_tf32) else dtype


def kernel_part(kernel: str | None) -> BrickCall:
    """Names a node that no module or op made, such as one of Inductor's, after its kernel."""
    if kernel is None:
        return BrickCall(UNNAMED)
    rule = kernel_rule(kernel)
    return BrickCall(rule.brick, rule.category)
