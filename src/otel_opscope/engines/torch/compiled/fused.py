"""Reads the source of one of Inductor's fused C++ kernels, for its job and the bytes that it moves.

Its name cannot be trusted alone. That lists the ops that it came from, and also the product or the
attention that will read its result.

A kernel is one brick, named for its main job: a norm often holds the residual addition too. A
product so small that Inductor writes it as a loop is part of such a kernel.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from types import CodeType
from typing import Any

from otel_opscope.ops.formulas import ELEMENTWISE_FLOPS, Cost
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.table import GLUE_BRICK, op_rule

_DEFINITION = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(", re.M)
_SIGNATURE = re.compile(r"void\s+kernel\(([^)]*)\)")
_PARAMETER = re.compile(r"(\w+)\s*(?:,|$)")
_ALIAS = re.compile(r"auto (\w+_ptr\d+) = (\w+_ptr\d+);")
_LOOP_OR_ACCESS = re.compile(
    r"for\(int64_t x(\d+)=[^;]*; *x\d+<([^;]*);|"
    r"(store\()?\b((?:in|out|in_out)_ptr\d+)(?:\[| \+ )(?=static_cast)"
)
_BRACKET = re.compile(r"[()]")
_NOT_PYTHON = re.compile(r"static_cast<int64_t>|(?<=\d)L+\b|\b(c10|std)::")
_FUNCTIONS = {"__builtins__": {}, "div_floor_integer": operator.floordiv, "min": min, "max": max}
_TEMPLATE_WIDTHS = re.compile(r"constexpr int64_t N = (\d+);\s*constexpr int64_t K = (\d+);")

# A brick, the ops in a kernel's name that speak of it, and what its source must then hold.
_KINDS = {
    "LayerNorm": ("layer_norm|var_mean", "sqrt|welford"),
    "GroupNorm": ("group_norm", "sqrt|welford"),
    "BatchNorm": ("batch_norm", ""),
    "RmsNorm": (r"rms_norm|mean_\w*(pow|r?sqrt)", "sqrt|tmp_acc"),
    "AttentionSoftmax": ("(?<!log_)softmax", r"exp\w*\("),
    "Pooling": (r"pool\dd", ""),
    "Interpolate": (r"upsample_\w+", ""),
    "Activation": (
        "relu6?|gelu|silu|mish|elu|hardswish|hardtanh|hardsigmoid|sigmoid|tanh|softplus",
        "",
    ),
    "Embedding": ("embedding", r"\*tmp\d"),
}
_IN_ATTENTION = {
    "RopeEmbedding": r"cos|sin|neg|mul_\w*sub",
    "KvCache": r"index_(copy|put)|cat(?!\w*(neg|mul))",
    "AttentionGlue": r"expand|where|masked_fill",
}
# An operator, a method or a function that computes, and does not just move or convert a value.
_ARITHMETIC = re.compile(
    r"tmp\d+ ([-+*/]) tmp\d+|\.(?!store|loadu|size|data)(\w+)\(\)|std::(\w+)\(tmp"
)


def definitions(wrapper_source: str) -> Iterator[tuple[str, str]]:
    """Finds the name and the C++ of each kernel that a wrapper module defines."""
    for found in _DEFINITION.finditer(wrapper_source):
        yield found[1], wrapper_source[found.end() : wrapper_source.find("''')", found.end())]


class FusedKernel:
    """Names and costs the calls of one fused kernel."""

    def __init__(self, name: str, source: str) -> None:
        signature = _SIGNATURE.search(source)
        self.parameters: list[str] = _PARAMETER.findall(signature[1]) if signature else []
        widths = _TEMPLATE_WIDTHS.search(source)
        self.widths = (int(widths[2]), int(widths[1])) if widths else None
        """K and N, if it is a product that `max-autotune` made from a template."""
        self.is_batched = "b_start" in source
        kinds = (
            x for x, (ops, code) in _KINDS.items() if _has(name, ops) and re.search(code, source)
        )
        self._kind = "FusedAttention" if "query" in self.parameters else next(kinds, "")
        jobs = [brick for brick, ops in _IN_ATTENTION.items() if _has(name, ops)]
        self._in_attention = jobs[0] if len(jobs) == 1 else "AttentionGlue"
        self._otherwise = _by_arithmetic(source) if self._kind in ("", "AttentionSoftmax") else ""
        self._accesses: dict[str, dict[str, list[CodeType]]] = defaultdict(dict)
        """For a pointer and each of its indices, the extents of the loops that move that index."""
        self._read_first: dict[str, bool] = {}
        self._find_accesses(source[signature.end() :] if signature else "")

    def brick(self, *, in_attention: bool) -> str:
        """Names the kernel. `in_attention` holds from a query's projection until the output's."""
        if self._kind and (in_attention or self._kind != "AttentionSoftmax"):
            return self._kind
        return self._in_attention if in_attention else self._otherwise

    def cost(self, brick: str, values: Sequence[Any]) -> Cost | None:
        """Costs one call, which reads what its loops touch of each argument once and writes once.

        Its FLOPs are its brick's figure for each element of its largest result, if the brick has
        one.
        """
        given = dict(zip(self.parameters, values, strict=True))
        if self.widths:
            return _template_cost(given, *self.widths)
        moved = largest = 0
        for name, operand in given.items():
            if isinstance(operand, Operand):
                if name not in self._accesses:
                    return None
                try:
                    loops = self._accesses[name].values()
                    places = sum(prod(eval(x, _FUNCTIONS, given) for x in each) for each in loops)
                except NameError:  # an extent calls a function that we do not know
                    return None
                size = min(operand.stored_bytes, int(places) * operand.width)
                moved += size * (1 + (name.startswith("in_out") and self._read_first[name]))
                if "out" in name:
                    largest = max(largest, size // operand.width)
        each = _FLOPS.get(brick)
        return Cost(None if each is None else each * largest, moved)

    def _find_accesses(self, body: str) -> None:
        aliases, loops = dict(_ALIAS.findall(body)), list[CodeType]()
        for found in _LOOP_OR_ACCESS.finditer(body):
            depth, extent, stores, name = found.groups()
            if extent:
                loops[int(depth) :] = [_expression(extent)]
                continue
            index, name = _bracketed(body, found.end()), str(aliases.get(name, name))
            is_assigned = body.startswith("] = ", found.end() + len(index))
            self._read_first.setdefault(name, not (stores or is_assigned))
            index = re.sub(r"(?<=tmp)\d+|_tail| \+ (\d+L\*)?x\d+_inner", "", index)
            # An index that was loaded may change with any loop.
            moving = [x for at, x in enumerate(loops) if re.search(rf"tmp|\bx{at}\b", index)]
            self._accesses[name][index] = moving


_FLOPS = {**ELEMENTWISE_FLOPS, "Residual": 1, GLUE_BRICK: 0, "Embedding": 0, "KvCache": 0}


def _has(name: str, ops: str) -> bool:
    return re.search(rf"_({ops})_", name) is not None


def _by_arithmetic(source: str) -> str:
    """Names a kernel that has no main job by the operators in its source."""
    found = {"".join(each) for each in _ARITHMETIC.findall(source)}
    if "tmp_acc" in source:
        return "Reduction"
    if {"cos", "sin"} <= found:
        return "RopeEmbedding"
    return "Residual" if found == {"+"} else "Elementwise" if found else GLUE_BRICK


@lru_cache(maxsize=256)
def _expression(extent: str) -> CodeType:
    """Compiles a loop's extent from C++. One that we cannot read raises NameError when run."""
    try:
        return compile(_NOT_PYTHON.sub("", extent), "<extent>", "eval")
    except SyntaxError:
        return compile("unknown", "<extent>", "eval")


def _bracketed(text: str, start: int) -> str:
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        if not (depth := depth + (1 if bracket[0] == "(" else -1)):
            return text[start : bracket.end()]
    return ""


def _template_cost(given: dict[str, Any], k: int, n: int) -> Cost | None:
    """Costs a product that `max-autotune` made from a template."""
    source, weight, out = (given.pop(name, None) for name in "XWY")
    others = [each for each in given.values() if isinstance(each, Operand)]
    bias = others.pop(0) if others and others[0].elements == n else None
    if not (source and weight and out):
        return None
    stack = (weight.elements // (k * n),) * (weight.elements >= 2 * k * n)
    source = source._replace(shape=(*stack, out.elements // (n * prod(stack)), k))
    operands = {"source": source, "right": weight._replace(shape=(*stack, k, n)), "bias": bias}
    cost = op_rule("aten::addmm").cost({**operands, "out": out, "others": others})
    return cost if isinstance(cost, Cost) else None
