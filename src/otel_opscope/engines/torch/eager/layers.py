"""Recognises the modules that are one op by themselves, whatever model holds them."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import nn
from torch.nn.parameter import is_lazy

from otel_opscope.engines.torch.eager import operands
from otel_opscope.engines.torch.eager.bytecode import code_of, values_named_by
from otel_opscope.engines.torch.eager.operands import Reader, linear_widths
from otel_opscope.engines.torch.tensors import own_parameters
from otel_opscope.ops.table import op_rule

WRAPPERS = "GuardsAndWrappers"
ATTENTION_CALLS = ("ALL_ATTENTION_FUNCTIONS", "scaled_dot_product_attention")
_ACTIVATION_FILES = ("torch.nn.modules.activation", "transformers.activations")
_NOT_ACTIVATIONS = (nn.MultiheadAttention, nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d)
_ACTIVATION_CALLS = ("silu", "gelu", "relu", "sigmoid", "tanh", "erf")
_ROTARY = re.compile("Rotary|Rope|RoPE")
_NORM = re.compile("Norm(?!al)")


@dataclass(frozen=True)
class Role:
    """What a module or function is timed as, and how its calls are costed."""

    brick: str
    category: str | None = None
    op: str | None = None
    """Its name in the table of ops, if it has a cost."""
    read: Reader | None = None
    """Finds that op's operands in a call."""
    by_shapes: bool = True
    """Whether calls whose tensors have the same shapes and dtypes have the same cost."""
    custom_ops: tuple["Role", ...] = ()
    """What compiled code calls in its place, passing its `layer_name`: one for each brick."""

    def named(self, brick: str) -> "Role":
        return replace(self, brick=brick)


def as_op(op: str, read: Reader, *, by_shapes: bool = True) -> Role:
    return Role(op_rule(op).brick, None, op, read, by_shapes)


LINEAR = as_op("aten::linear", operands.linear)
EXPERTS = as_op("opscope::stacked_experts", operands.routed_experts, by_shapes=False)
ACTIVATION = as_op("opscope::activation", operands.activation)
MULTIHEAD = Role("MultiheadAttention", "Attention", by_shapes=False)
_LAYER_NORM = as_op("aten::layer_norm", operands.norm)
_RMS_NORM = as_op("aten::rms_norm", operands.norm)
_BY_TYPE = (
    (nn.Embedding, as_op("aten::embedding", operands.embedding)),
    (nn.EmbeddingBag, as_op("aten::embedding_bag", operands.embedding_bag).named("EmbeddingBag")),
    (nn.modules.conv._ConvNd, as_op("aten::convolution", operands.convolution)),
    (nn.LayerNorm, _LAYER_NORM),
    (nn.RMSNorm, _RMS_NORM),
    (nn.GroupNorm, as_op("aten::group_norm", operands.norm)),
    (nn.modules.batchnorm._BatchNorm, as_op("aten::batch_norm", operands.norm)),
    (nn.MultiheadAttention, MULTIHEAD),
)
_libraries: dict[str, Callable[[nn.Module], Role | None]] = {}


def add_library(name: str, role_of: Callable[[nn.Module], Role | None]) -> None:
    """Adds an engine's own layers. `role_of` is asked first, and gives None for any other."""
    _libraries[name] = role_of


def layer_role(module: nn.Module) -> Role | None:
    """Gives the role of a module that is one op, by its type or arithmetic; None for a block."""
    for role_of in _libraries.values():
        if role := role_of(module):
            return role
    for kind, role in _BY_TYPE:
        if isinstance(module, kind):
            return role
    if is_linear(module):
        return LINEAR
    if expert_count(module):
        return EXPERTS
    if type(module).__name__ == "GuardsFn":  # an exported model's checks of its inputs
        return Role(WRAPPERS)
    if module._modules:
        return None
    name, code = type(module).__name__, code_of(module)
    if type(module).__module__ in _ACTIVATION_FILES and not isinstance(module, _NOT_ACTIVATIONS):
        return ACTIVATION
    if "inv_freq" in module._buffers or _ROTARY.search(name):
        return Role("RopeEmbedding")
    if code.mentions(*ATTENTION_CALLS):
        return None
    if code.multiplies_matrices or any(each.dim() > 1 for each in own_parameters(module)):
        return Role(name)
    if code.mentions("rms_norm", "layer_norm") or (
        code.mentions("rsqrt", "sqrt") and code.mentions("mean", "var")
    ):
        centres = code.mentions("layer_norm", "var") or "-" in code.operators
        return _LAYER_NORM if centres else _RMS_NORM
    if _NORM.search(name):
        return Role(name, "Norm")
    if code.mentions(*_ACTIVATION_CALLS) and re.search("LU|Swish|Act", name):
        return ACTIVATION
    return Role(name)


def is_linear(module: nn.Module) -> bool:
    """Whether the module is one matrix product: it states its widths, and holds the weights."""
    parts = set(module._modules.keys()) - {"parametrizations", "_packed_params"}
    if linear_widths(module) is None or isinstance(module, nn.Bilinear) or "base_layer" in parts:
        return False
    if isinstance(module, nn.Linear):
        return True
    held = [each for each in (*module.parameters(), *module.buffers()) if not is_lazy(each)]
    packed = "_packed_params" in module._modules
    return not parts and (packed or any(each.dim() == 2 for each in held))


def expert_count(module: nn.Module) -> int:
    """How many experts' matrices the module holds in stacks; 0 if it is not such a module."""
    stacks = [each for each in own_parameters(module) if each.dim() == 3 and min(each.shape) > 1]
    alike = len({len(each) for each in stacks}) == 1
    has_layers = any(own_parameters(child) for child in module.children())
    if not alike or has_layers:
        return 0
    attends = code_of(module).mentions("softmax", *ATTENTION_CALLS)  # its stacks are its heads
    # Square ones are the blocks of a block-diagonal matrix, as in a recurrent layer's gates.
    widens = len(stacks) > 1 and any(each.shape[1] != each.shape[2] for each in stacks)
    is_experts = "Expert" in type(module).__name__ or (widens and not attends)
    return len(stacks[0]) if is_experts else 0


def runs_package(module: nn.Module) -> bool:
    """Whether its code calls an AOTInductor package, whose weights and kernels cannot be seen."""
    kind = getattr(sys.modules.get("torch.export.pt2_archive._package"), "AOTICompiledModel", None)
    return kind is not None and any(type(each) is kind for each in values_named_by(module))


def does_nothing(module: nn.Module) -> bool:
    idle_dropout = isinstance(module, nn.modules.dropout._DropoutNd) and not module.training
    return idle_dropout or isinstance(module, (nn.Identity, nn.ParameterList, nn.ParameterDict))
