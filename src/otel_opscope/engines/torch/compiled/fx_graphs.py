"""Names the ops of an FX graph, such as `torch.export` makes, for the modules that they came from.

The modules are gone, and each node has only their paths and their classes' names.

Each op is one call of a brick, so a norm that is written out counts several.
"""

import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import SymBool, SymInt, fx, nn
from torch._ops import OpOverload

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.torch.compiled.kernels import Operation, operation_of
from otel_opscope.engines.torch.compiled.weights import Layer
from otel_opscope.engines.torch.eager.aten_costs import Kind
from otel_opscope.engines.torch.eager.layers import Role
from otel_opscope.engines.torch.eager.projections import projection_named
from otel_opscope.ops.name_words import brick_in
from otel_opscope.ops.table import GLUE_BRICK

_STATEMENT = re.compile(r"^( +(\w+)(?: ?: [^=\n]+)? = )torch\.ops\.([\w.]+)\(", re.M)
_MAY_COPY = re.compile(r"aten::(reshape|to|contiguous|flatten|type_as)")
_MAKES_OR_MOVES = re.compile(
    r"aten::(arange|(new_)?(ones|zeros|full)(_like)?|scalar_tensor|lift_fresh_copy|index|gather"
    r"|copy_?|repeat|pad|diff|cumsum|__and__|__or__|masked_fill_?|tri[lu])"
)
_NO_WORK = re.compile("getitem|wrap_with_|cond$|while_loop")  # those three call other graphs
_IN_ROTATION = re.compile(r", in \w*(rotary|rope)")
_OWN_BRICKS = (Kind.MAIN, Kind.PRODUCT, Kind.SMALL, Kind.SOFTMAX)
_OF_CLASSES = {"FusedAttention": "AttentionGlue", "Linear": "", "Conv": "", "MoeExperts": ""}


def has_ops(module: nn.Module) -> bool:
    """Whether the module is a graph of ATen's ops. One from `symbolic_trace` calls layers."""
    forward = vars(type(module)).get("forward") if isinstance(module, fx.GraphModule) else None
    # One from a Python file, such as a wrapper or a lazy graph's stub, is not the graph's code.
    is_generated = isinstance(forward, FunctionType) and "__name__" not in forward.__globals__
    return is_generated and "torch.ops." in vars(module).get("_code", "")


def has_only_ops(module: Any) -> bool:
    """Whether all of a graph's work is in ops and modules, so that the rest is its own Python."""
    nodes = (x for x in module.graph.nodes if x.op in ("call_function", "call_method"))
    calls = (x.target for x in nodes if not isinstance(x.meta.get("val"), (SymInt, SymBool)))
    names = (str(getattr(x, "__name__", x)) for x in calls if not isinstance(x, OpOverload))
    return all(map(_NO_WORK.match, names))


def probed_forward(module: Any, probing: Callable[[Any, Operation, Layer], Any]) -> Any:
    """Makes a copy of a graph's `forward`, with a probe for each op that does work."""
    nodes, probes = {node.name: node for node in module.graph.nodes}, list[object]()

    def probed(found: re.Match[str]) -> str:
        op = getattr(node := nodes.get(found[2]), "target", None)
        if not (isinstance(op, OpOverload) and str(op) == found[3] and _does_work(op)):
            return found[0]
        probes.append(probing(op, operation_of(op), _layer_of(node, operation_of(op))))
        return f"{found[1]}opscope_probes[{len(probes) - 1}]("

    forward = type(module).forward
    names = {**forward.__globals__, "opscope_probes": probes}
    exec(compile(_STATEMENT.sub(probed, module._code), forward.__code__.co_filename, "exec"), names)
    return names["forward"]


def _does_work(op: Any) -> bool:
    if op.is_view:
        return _MAY_COPY.fullmatch(op._schema.name) is not None
    return not op._schema.name.startswith(("aten::_assert", "aten::sym_"))


def _layer_of(node: Any, op: Operation) -> Layer:
    stack = [(path, str(kind)) for path, kind in node.meta.get("nn_module_stack", {}).values()]
    path = as_label(stack[-1][0], "module") if stack else ""
    classes = [kind.strip("'>").rpartition(".")[2] for _, kind in stack] or [""]
    brick, of_class = op.role.brick, brick_in(classes[-1])
    if brick in ("Linear", "MatMul") and classes[-1] in ("Linear", "Conv1D"):
        brick = projection_named(path.rpartition(".")[2], " ".join(classes[:-1]), _widens(node))
    elif op.name.startswith("aten::") and not (op.aten and op.aten.kind in _OWN_BRICKS):
        if _IN_ROTATION.search(node.meta.get("stack_trace") or ""):
            of_class = "RopeEmbedding"
        brick = _OF_CLASSES.get(of_class, of_class) or _by_itself(op, classes[-1])
    return Layer(op.role if brick == op.role.brick else Role(brick), path or None)


def _by_itself(op: Operation, class_name: str) -> str:
    """Names a small op whose module's class names no brick."""
    if not op.touches_all:
        return GLUE_BRICK if _MAKES_OR_MOVES.fullmatch(op.name) else op.role.brick
    if re.search("MLP|FeedForward|Activation", class_name):
        return "Activation"
    return "Residual" if op.name in ("aten::add", "aten::add_") else op.touches_all


def _widens(node: Any) -> bool | None:
    """Whether a product's output is wider than its input; None if the graph does not say."""
    source = node.args[1 if "addmm" in str(node.target) else 0]
    if (given := source.meta.get("val")) is None or (out := node.meta.get("val")) is None:
        return None
    widths = given.shape[-1], out.shape[-1]
    return widths[1] > widths[0] if all(type(each) is int for each in widths) else None
