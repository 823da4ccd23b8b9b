"""Gathers a run's nodes into the calls that the same model makes in eager torch.

One call there, such as a linear layer or attention, is several nodes here. A profile has no edges,
but ONNX Runtime runs a node soon after those that feed it. So order and shapes decide, as they do
for a model without names, and a module's name only helps to tell a gate or a far-off projection.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from otel_opscope.engines.onnxruntime.model_file import ModelFile
from otel_opscope.engines.onnxruntime.profiler import Timed
from otel_opscope.ops.formulas import Cost, total
from otel_opscope.ops.onnx import Kind, Masked, Node, attention_cost, may_be_heavy, meaning
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.table import op_rule

_QKV = re.compile(r"(^|\.)(q|k|v|query|key|value)(_proj|_lin)?$")
_GATE = re.compile(r"(gate\w*|w1|wi_0)$")
_NORM_IN_PARTS = re.compile(
    r"\b(?P<centred>ReduceMean Sub )?(Cast )?Pow ReduceMean Add Sqrt (Div|Reciprocal) "
    r"(Cast |Mul ){0,3}(?(centred)(Add )?)"
)
_GELU_IN_PARTS = re.compile(r"\b(Div|Mul) Erf Add Mul Mul ")
_QUANTISING = ("DynamicQuantizeLinear", "QuantizeLinear")
_ROTATING = ("Slice", "Split", "Neg", "Concat", "Mul", "Add", "Sin", "Cos")
# For a fused node that has lost its name, one of the ops that it was made of.
_MADE_OF = {
    Kind.NORM: ("LayerNormalization", "RMSNormalization", "ReduceMean"),
    Kind.ACTIVATION: ("Erf", "Tanh", "Sigmoid", "Gelu"),
}
_FUSED_AT_MOST = 32
PRODUCTS = (Kind.LINEAR, Kind.CONV, Kind.MATMUL, Kind.ATTENTION)
_NOTHING = Operand((), "", 0, 0)


@dataclass(slots=True, eq=False)
class Call:
    """One call of a brick. It starts as a node, and may take in others and be renamed."""

    node: Node
    kind: Kind
    brick: str
    dtype: str
    cost: Cost | None
    module: str
    ns: int
    is_taken: bool = False

    @property
    def source(self) -> Operand:
        return self.node.inputs[0] if self.node.inputs else _NOTHING

    @property
    def out(self) -> Operand:
        return self.node.outputs[0] if self.node.outputs else _NOTHING

    @property
    def widths(self) -> tuple[int, int]:
        """The last dimensions of its input and its output."""
        return (0, *self.source.shape)[-1], (0, *self.out.shape)[-1]

    @property
    def lacks_formula(self) -> bool:
        return (
            self.cost is None
            and self.kind not in (Kind.VIEW, Kind.COPY)
            and may_be_heavy(self.node)
        )

    def take(self, *others: "Call") -> None:
        for other in others:
            self.ns, other.is_taken = self.ns + other.ns, True

    def become(self, brick: str, cost: object = None) -> None:
        self.brick, self.cost = brick, cost if isinstance(cost, Cost) else None
        self.dtype = self.out.dtype if "float" in self.out.dtype and "Glue" not in brick else ""


def calls_in(nodes: list[Timed], model: ModelFile, masked: Masked | None) -> list[Call]:
    """The bricks of one run, in order. Each node's time is in exactly one of them."""
    calls = list(_as_calls(nodes, model, masked))
    for gather in (_gather_parts, _gather_products):
        gather([each for each in calls if not each.is_taken and each.kind is not Kind.VIEW])
    calls = [each for each in calls if not each.is_taken]
    for at in range(len(calls)):
        if calls[at].kind is Kind.MATMUL:
            _gather_attention(calls, at, masked)
    calls = [each for each in calls if not each.is_taken]
    for at, call in enumerate(calls):
        if call.kind is Kind.ATTENTION:
            _name_round_attention(calls, at)
    _name_feed_forward(calls)
    _name_the_rest(calls)
    return _merged(calls)


def _as_calls(nodes: list[Timed], model: ModelFile, masked: Masked | None) -> Iterator[Call]:
    place = -1
    for node, stated, ns in nodes:
        found, module = meaning(node, masked if "Attention" in node.op else None), stated.module
        if found.kind is Kind.LINEAR:
            place = stated.place
        elif stated.place < 0 <= place and found.kind in _MADE_OF:
            after = model.nodes[place : place + _FUSED_AT_MOST]
            module = next((x.module for x in after if x.op in _MADE_OF[found.kind]), module)
        yield Call(node, *found, module, ns)


def _gather_parts(calls: list[Call]) -> None:
    """Joins the parts of norms and activations that ONNX Runtime has not fused."""
    ops = "".join(f"{each.node.op} " for each in calls)
    for pattern in (_NORM_IN_PARTS, _GELU_IN_PARTS):
        for found in pattern.finditer(ops):
            first, *rest = calls[ops.count(" ", 0, found.start()) :][: found[0].count(" ")]
            given: dict[str, object] = {"source": rest[-1].out}
            first.kind, name = Kind.ACTIVATION, "opscope::activation"
            if pattern is _NORM_IN_PARTS:
                name = "aten::layer_norm" if found["centred"] else "aten::rms_norm"
                vectors = [x for each in rest for x in each.node.inputs if len(x.shape) == 1]
                first.kind, given["learned"] = Kind.NORM, [x for x in vectors if "float" in x.dtype]
            first.become(op_rule(name).brick, op_rule(name).cost(given))
            first.take(*rest)


def _gather_products(calls: list[Call]) -> None:
    """Gives a product the nodes that quantise its input, scale its result and add its bias."""
    layer: Call | None = None
    before: list[Call] = []
    for call in calls:
        op, fits = call.node.op, layer and call.out.elements == layer.out.elements
        scales = layer and layer.out.dtype == "int32" and op in ("Cast", "Mul")
        if call.kind in (*PRODUCTS, Kind.EMBEDDING):
            call.take(*before)
            layer, before = call, []
        elif layer and (scales or (fits and op == "DequantizeLinear")):
            layer.take(call)
        elif layer and fits and op == "Add" and (bias := _bias_in(call, layer)):
            layer.take(call)
            if cost := layer.cost:
                flops, moved = (cost.flops or 0) + call.out.elements, cost.bytes + bias.stored_bytes
                layer.cost = cost._replace(flops=flops, bytes=moved)
            layer = None
        elif op in _QUANTISING or (op == "DequantizeLinear" and call.node.weights):
            layer, before = None, [*before, call]
        elif call.out.elements > 1:
            layer, before = None, []


def _bias_in(add: Call, layer: Call) -> Operand | None:
    if layer.kind not in (Kind.LINEAR, Kind.CONV):
        return None
    bias = min(add.node.inputs, key=lambda each: (each.elements, len(each.shape)))
    channels = (0, 0, *layer.out.shape)[-1 if layer.kind is Kind.LINEAR else 3]
    return bias if add.node.constant_bytes and bias.elements == channels else None


def _gather_attention(calls: list[Call], at: int, masked: Masked | None) -> None:
    """Joins scores, their softmax and its product with the values, past any projection."""
    scores, between = calls[at], []
    shape = scores.out.shape
    if scores.is_taken or len(shape) < 3 or not scores.out.elements:
        return
    for values in calls[at + 1 :]:
        if values.kind is Kind.MATMUL:
            break
        if values.out.shape[-2:] == shape[-2:] and values.out.elements == scores.out.elements:
            between += [values] if values.kind not in (Kind.LINEAR, Kind.VIEW) else []
    else:
        return
    softmax = next((each for each in between if "Softmax" in each.node.op), None)
    if softmax is None or values.source.elements != scores.out.elements:
        return
    # What follows the softmax is a projection's own, once there has been one.
    between = [each for each in between if len(each.out.shape) >= len(softmax.out.shape)]
    grids, (queries, keys), groups = prod(shape[:-2]), shape[-2:], 1
    for call in _since_norm(calls, calls.index(values, at)):
        if call.node.op == "Expand" and len(call.out.shape) == 5 and "float" in call.out.dtype:
            groups = max(1, call.out.elements // (call.source.elements or 1))  # of key heads
            between.append(call)
    query = scores.source.shaped(grids, queries, scores.source.elements // (grids * queries))
    cost = attention_cost(query, keys, grids // groups, values.out.shape[-1], masked)
    values.become("FusedAttention", cost)
    values.kind, values.module = Kind.ATTENTION, softmax.module or values.module
    values.take(scores, *between)


def _since_norm(calls: list[Call], at: int) -> Iterator[Call]:
    """Walks back to the start of this half of a layer, past any norm of each head."""
    for back in range(at - 1, -1, -1):
        call = calls[back]
        is_start = call.kind is Kind.NORM and len(call.out.shape) < 4
        if is_start or call.kind is Kind.ATTENTION or call.brick == "OutputProjection":
            return
        yield call


def _name_round_attention(calls: list[Call], at: int) -> None:
    """Names the projections, rotation, cache and glue that surround the attention at `at`."""
    attention, before = calls[at], list(_since_norm(calls, at))
    products = [each for each in before if each.brick == "Linear"][:3]
    if attention.brick == "FusedAttention":
        for each in products:
            each.brick = "QkvProjection"
    start = min(
        (before.index(each) for each in before if each.kind is Kind.EMBEDDING), default=None
    )
    rotates = any(each.node.op == "Neg" for each in before)
    for call in before[:start]:
        inputs, op = call.node.inputs, call.node.op
        if op == "Concat" and len(inputs) == 2 and inputs[1].shape[3:] == call.out.shape[3:] != ():
            call.become("KvCache", op_rule("opscope::cache_update").cost({"others": inputs[1:]}))
        elif rotates and op in _ROTATING and "float" in call.out.dtype and _is_loose(call):
            is_sum = op == "Add" and len(call.out.shape) == 4
            call.become(
                "RopeEmbedding", is_sum and op_rule("opscope::rope").cost({"source": call.out})
            )
        elif _is_loose(call):
            call.become("AttentionGlue")
    for call in calls[at + 1 : at + _FUSED_AT_MOST]:
        if call.kind is Kind.LINEAR and call.source.elements == attention.out.elements:
            call.brick = "OutputProjection"
            attention.module = attention.module or _parent(call.module)
        if call.kind not in (Kind.VIEW, Kind.COPY):
            break
        call.become("AttentionGlue")


def _is_loose(call: Call) -> bool:
    """Whether it is no layer, but inline code of the block that it is in."""
    is_unknown = call.kind is Kind.OTHER and call.cost is None and not call.lacks_formula
    return is_unknown or call.kind in (Kind.VIEW, Kind.COPY, Kind.ARITHMETIC)


def _name_feed_forward(calls: list[Call]) -> None:
    """Names the one or two products that widen an input, and the next, which narrows it."""
    places = [at for at, each in enumerate(calls) if each.kind is Kind.LINEAR]
    for nth, at in enumerate(places):
        down, (wide, narrow) = calls[at], calls[at].widths
        first, ups = at, list[Call]()
        for earlier in reversed(places[max(0, nth - 2) : nth]):
            up = calls[earlier]
            if up.brick != "Linear" or up.widths not in ((narrow, wide), (narrow, 2 * wide)):
                break
            first, ups = earlier, [up, *ups]
        if down.brick != "Linear" or not ups or (wide <= narrow and ups[0].widths[1] == wide):
            continue
        down.brick = "DownProjection"
        for up in ups:
            up.brick = "UpProjection" if up.widths[1] == wide else "GateUpProjection"
        inside = [each for each in calls[first:at] if each.kind is not Kind.VIEW]
        if len(ups) == 2:
            is_first = inside[1].kind is Kind.ACTIVATION and not _GATE.search(ups[1].module)
            ups[not (is_first or _GATE.search(ups[0].module))].brick = "GateProjection"
        for call in filter(_is_loose, inside):
            call.become("Activation")


def _name_the_rest(calls: list[Call]) -> None:
    """Names the head, residuals and sums of embeddings, and gives nameless norms a module."""
    tables = [x for each in calls if each.kind is Kind.EMBEDDING for x in each.node.inputs]
    vocabulary = max((each.shape[0] for each in tables if len(each.shape) == 2), default=None)
    products = [each for each in calls if each.kind is Kind.LINEAR]
    if products and products[-1].widths[1] == vocabulary:
        products[-1].brick = "LmHead"
    is_embedding, module = False, ""
    for call in calls:
        if call.brick == "Linear" and _QKV.search(call.module):
            call.brick = "QkvProjection"
        if call.kind is Kind.EMBEDDING or not _is_loose(call):
            is_embedding = call.kind is Kind.EMBEDDING and "Norm" not in call.node.op
        elif is_embedding and call.brick in ("Add", "AttentionGlue") and call.node.op == "Add":
            call.become("Embedding")
        elif call.brick in ("Add", "Sum", "QLinearAdd"):
            terms = sum(each.shape == call.out.shape != () for each in call.node.inputs)
            call.brick = "Residual" if terms > 1 else call.brick
        if call.kind is Kind.LINEAR:
            module = _parent(call.module)
        elif call.kind in _MADE_OF:
            call.module = call.module or module


def _merged(calls: list[Call]) -> list[Call]:
    """Makes one call of a block's inline code, as in torch, and of a brick's costless parts."""
    first: dict[tuple[str, str], Call] = {}
    for call in calls:
        if call.kind is Kind.NORM:
            first.clear()
        elif _is_loose(call) and (call.cost is None or call.brick == "RopeEmbedding"):
            whole = first.setdefault((call.brick, call.module), call)
            if whole is not call:
                whole.take(call)
                whole.cost = (
                    total(filter(None, (whole.cost, call.cost))) if call.cost else whole.cost
                )
    return [each for each in calls if not each.is_taken]


def _parent(module: str) -> str:
    return module.rpartition(".")[0]
