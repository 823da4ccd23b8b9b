"""Names and costs the ops of a ggml graph, as llama.cpp builds it.

A product is named by its weight, and glue by the part of the layer that it is in. Attention's
shapes are padded, so its cost is given for each query-key pair and key, which only the step knows.
"""

import platform
import re
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from otel_opscope.data.vocabulary import identify_brick
from otel_opscope.ops import formulas
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.step_cost import LinearCost

_PRODUCTS = {
    "QkvProjection": "attn_q attn_k attn_v attn_qkv attn_q_a attn_q_b attn_kv_a_mqa attn_kv_b"
    " attn_k_b attn_v_b",
    "OutputProjection": "attn_output attn_o",
    "GateProjection": "ffn_gate ffn_gate_shexp",
    "UpProjection": "ffn_up ffn_up_shexp",
    "DownProjection": "ffn_down ffn_down_shexp",
    "MoeRouter": "ffn_gate_inp ffn_gate_inp_shexp",
    "MoeExperts": "ffn_gate_exps ffn_up_exps ffn_down_exps ffn_gate_up_exps",
    "LmHead": "output token_embd",
}
_BRICK_OF_WEIGHT = {name: brick for brick, names in _PRODUCTS.items() for name in names.split()}
_ACTIVATIONS = "SILU GELU GELU_ERF GELU_QUICK RELU LEAKY_RELU SIGMOID TANH XIELU SOFTPLUS"
_GATED = "SWIGLU SWIGLU_OAI GEGLU GEGLU_ERF GEGLU_QUICK REGLU"
_BY_ELEMENT = {
    **dict.fromkeys(f"{_ACTIVATIONS} {_GATED}".split(), "Activation"),
    **{"RMS_NORM": "RmsNorm", "NORM": "LayerNorm", "GROUP_NORM": "GroupNorm"},
    **{"ROPE": "RopeEmbedding", "SOFT_MAX": "AttentionSoftmax"},
}
_ARITHMETIC = "ADD ADD_ID SUB MUL DIV SCALE SQR SQRT CLAMP SUM_ROWS MEAN ARGSORT TOP_K L2_NORM"
_COPIES = "CPY CONT DUP CONCAT REPEAT PAD FILL ARANGE"
_GLUE_FLOPS = dict.fromkeys(_ARITHMETIC.split(), 1) | dict.fromkeys(_COPIES.split(), 0)
_GLUE_BRICKS = {"Attention": "AttentionGlue", "FFN": "FfnGlue", "Other": "TensorGlue"}
_WEIGHT = re.compile(r"(((?:\w+\.)?blk\.\d+)\.)?([\w.]+?)\.(weight|bias|scale)(\.lora_[ab])?")
_LAYER = re.compile(r"-(\d+)\b")
_MIXES_EXPERTS = re.compile(r"ffn_moe_(weighted|out|up|gate|down|\w*glu|silu|gelu|relu)")


class Tensor(NamedTuple):
    name: str
    """Of a leaf, such as a weight or a cache, or of an op's result. Otherwise empty."""
    type: str
    shape: tuple[int, ...]
    """Four sizes, the innermost first."""
    bytes: int
    whole_rows: int
    """Of the tensor that it is a view of."""

    @property
    def operand(self) -> Operand:
        return Operand(self.shape[::-1], self.type, 4, self.bytes)


class Node(NamedTuple):
    op: str
    out: Tensor
    sources: tuple[Tensor, ...]


class OpCost(NamedTuple):
    flops: int = 0
    bytes: int = 0
    weight_bytes: int = 0
    """The part of `bytes` that does not grow with the batch."""
    pair_flops: int = 0
    pair_bytes: int = 0
    key_bytes: int = 0
    expert_bytes: int = 0
    """Those four come on top, for each query-key pair, key that is read, and chosen expert."""


class NamedOp(NamedTuple):
    brick: str
    category: str
    module: str | None
    cost: OpCost | None
    dtype: str = "float32"
    shape: str | None = None
    cache_rows: int = 0
    """For attention: the size of its layer's cache."""
    finishes_last: bool = False
    """Whether it is the bias or scale of the op before it."""


def product_dtype(stored: str) -> str:
    """What a product computes in. ggml quantises the input of a quantised weight to 8 bits."""
    if stored == "f16":  # x86 widens it first
        return "float32" if platform.machine() in ("x86_64", "AMD64") else "float16"
    return {"f32": "float32", "bf16": "bfloat16"}.get(stored, "int8")


class Weight(NamedTuple):
    module: str
    layer: str | None
    brick: str
    """Of its product."""


@lru_cache(4096)
def weight_named(name: str) -> Weight | None:
    if not (found := _WEIGHT.fullmatch(name)):
        return None
    brick = "Adapter" if found[5] else _BRICK_OF_WEIGHT.get(found[3], "Linear")
    return Weight((found[1] or "") + found[3], found[2], brick)


class Graph:
    """Names and costs each node of one graph, in `ops`.

    `positions` and `logit_rows` are those of its batch.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.ops: list[NamedOp] = []
        self.positions = self.logit_rows = self.vocabulary = 0
        self._nodes, self._selected_at = nodes, len(nodes)
        self._layer: str | None = None
        self._category, self._score, self._awaits_values = "Other", -1, False
        self._least_experts: dict[int, int] = {}
        for node in nodes:
            self.ops.append(self._named(node))
        if self._selected_at == len(nodes):  # an encoder's outputs are all its positions
            self.logit_rows = self.positions
        sizes = {op.cache_rows for op in self.ops} - {0}
        self.window_rows = min(sizes) if len(sizes) > 1 else None
        """A layer with a sliding window has the smaller cache."""

    def linear_cost(self, *, with_logits: bool) -> LinearCost | None:
        """What any pass of the model costs, if this one tells."""
        if not self.positions or (with_logits and not self.logit_rows):
            return None
        whole = LinearCost()
        for at, op in enumerate(self.ops[: None if with_logits else self._selected_at]):
            if (cost := op.cost) is None:
                return None
            term, rows = "positions", self.positions
            if at >= self._selected_at:
                term, rows = "logit_rows", self.logit_rows
            whole.add(term, cost.flops / rows, (cost.bytes - cost.weight_bytes) / rows)
            experts = self._least_experts.get(at, 0)
            whole.add("pass", 0, cost.weight_bytes + cost.expert_bytes * experts)
            if op.cache_rows:
                prefix = "window_" * (op.cache_rows == self.window_rows)
                whole.add(f"{prefix}pairs", cost.pair_flops, cost.pair_bytes)
                whole.add(f"{prefix}keys", 0, cost.key_bytes)
        return whole

    def _named(self, node: Node) -> NamedOp:
        out, weight, stored = node.out, None, node.out
        for source in node.sources:
            if source.name and (weight := weight_named(source.name)):
                stored, self._layer = source, weight.layer
                break
        else:
            if found := _LAYER.search(out.name):
                self._layer = f"blk.{found[1]}"
        if weight and node.op in ("MUL_MAT", "MUL_MAT_ID"):
            return self._product(node, weight)
        if weight and node.op == "GET_ROWS":
            return _op("Embedding", weight.module, _gathering(node))
        last = self.ops[-1] if self.ops else None
        is_norm = last and last.category == "Norm" and weight and "norm" in weight.module
        if (
            weight
            and last
            and node.op in ("MUL", "ADD")
            and (is_norm or last.module == weight.module)
        ):
            cost = OpCost(prod(out.shape), stored.bytes, stored.bytes)
            return last._replace(module=weight.module, cost=cost, finishes_last=True)
        return self._attention(node) or self._small(node)

    def _product(self, node: Node, weight: Weight) -> NamedOp:
        matrix, source, out = *node.sources[:2], node.out
        k, n = matrix.shape[:2]
        flops, moved = 2 * k * prod(out.shape), source.bytes + out.bytes
        if node.op == "MUL_MAT_ID":
            brick = "MoeExperts"
            cost = OpCost(flops, moved, expert_bytes=matrix.bytes // matrix.shape[2])
            self._least_experts[len(self.ops)] = out.shape[1]
        else:
            brick, cost = weight.brick, OpCost(flops, moved + matrix.bytes, matrix.bytes)
        rows = prod(out.shape[1:])
        self.positions = self.positions or rows
        if brick == "LmHead":
            self.logit_rows, self.vocabulary = rows, n
            self._selected_at = min(self._selected_at, len(self.ops))
        op = _op(brick, weight.module, cost if rows else OpCost())
        self._category = op.category
        return op._replace(dtype=product_dtype(matrix.type), shape=f"{rows}x{k}x{n}")

    def _attention(self, node: Node) -> NamedOp | None:
        """Names a node of attention, or gives None. A product before a softmax is the scores."""
        out, sources = node.out, node.sources
        if node.op == "FLASH_ATTN_EXT":
            query, key, value = sources[:3]
            is_latent = key.name and key.name == value.name  # the values are a part of the keys
            key_bytes = _bytes_a_key(key, 1) + (0 if is_latent else _bytes_a_key(value, 1))
            flops = 2 * (key.shape[0] + value.shape[0]) * query.shape[2]
            cost = OpCost(0, query.bytes + out.bytes, pair_flops=flops, key_bytes=key_bytes)
            return self._attending("FusedAttention", cost, key)
        if node.op == "SOFT_MAX" and "moe" not in out.name and self._score >= 0:
            key, query = self._nodes[self._score].sources[:2]
            heads, self._awaits_values = query.shape[2], True
            cost = OpCost(
                0, query.bytes, 0, 2 * key.shape[0] * heads, 4 * heads, _bytes_a_key(key, 1)
            )
            self.ops[self._score], self._score = self._attending("AttentionScore", cost, key), -1
            flops = formulas.ELEMENTWISE_FLOPS["AttentionSoftmax"] * heads
            softmax = self._attending("AttentionSoftmax", OpCost(0, 0, 0, flops, 8 * heads), key)
            return softmax._replace(dtype="float32")
        if node.op != "MUL_MAT":
            return None
        left, right = sources[:2]
        if self._awaits_values:
            heads, self._awaits_values = right.shape[2], False
            cost = OpCost(
                0, out.bytes, 0, 2 * left.shape[1] * heads, 4 * heads, _bytes_a_key(left, 0)
            )
            return self._attending("AttentionOutput", cost, left)
        self._score = len(self.ops)  # if a softmax follows
        return self._glue(OpCost(2 * left.shape[0] * prod(out.shape), _all_bytes(node)))

    def _attending(self, brick: str, cost: OpCost, key: Tensor) -> NamedOp:
        rows = key.whole_rows if key.name.startswith("cache_") else 1
        return _op(brick, self._layer, cost)._replace(
            dtype=product_dtype(key.type), cache_rows=rows
        )

    def _small(self, node: Node) -> NamedOp:
        op, out, sources = node
        elements = prod(out.shape)
        if op in ("SET_ROWS", "CPY") and re.match("cache_[kv]_", out.name):
            written = out.bytes * prod(sources[0].shape) // max(1, elements)  # `out` may be it all
            return _op("KvCache", self._layer, OpCost(0, sources[0].bytes + written))
        if op == "GET_ROWS":
            cost = _gathering(node)
            if not sources[0].name and sources[1].name and self._selected_at > len(self.ops):
                # From here on, only the positions whose output is wanted are computed.
                self._selected_at, self.logit_rows = len(self.ops), out.shape[1]
        elif op in _BY_ELEMENT:
            others = [each.operand for each in sources[1:2]] if op in _GATED else []
            found = formulas.elementwise(
                _BY_ELEMENT[op], sources[0].operand, out.operand, (), None, others
            )
            cost = OpCost(found.flops or 0, found.bytes)
        elif op in _GLUE_FLOPS:
            cost = OpCost(_GLUE_FLOPS[op] * elements, _all_bytes(node))
        else:
            return NamedOp(op.title().replace("_", ""), "Other", self._layer, None)
        last = self.ops[-1].brick if self.ops else ""
        if "moe" in out.name or (last == "MoeExperts" and out.name.startswith("node_")):
            is_routing = "moe" in out.name and not _MIXES_EXPERTS.match(out.name)
            return _op("MoeRouter" if is_routing else "MoeExperts", self._layer, cost)
        if op in _BY_ELEMENT and op != "SOFT_MAX":
            return _op(_BY_ELEMENT[op], self._layer, cost)
        if op == "ADD" and sources[0].shape == sources[1].shape:
            return _op("Residual", self._layer, cost)
        return self._glue(cost)

    def _glue(self, cost: OpCost) -> NamedOp:
        return NamedOp(_GLUE_BRICKS[self._category], self._category, self._layer, cost)


def _op(brick: str, module: str | None, cost: OpCost) -> NamedOp:
    return NamedOp(*identify_brick(brick), module, cost)


def _all_bytes(node: Node) -> int:
    return node.out.bytes + sum(each.bytes for each in node.sources[: 1 if node.op == "CPY" else 2])


def _gathering(node: Node) -> OpCost:
    table, indices = (each.operand for each in node.sources[:2])
    found = formulas.embedding(table, indices, node.out.operand)
    return OpCost(0, found.bytes if found else 0)


def _bytes_a_key(cache: Tensor, axis: int) -> int:
    """The bytes of one key in a cache, whose last axis is for sequences that have a cache each."""
    return cache.bytes // max(1, cache.shape[axis] * cache.shape[3])
