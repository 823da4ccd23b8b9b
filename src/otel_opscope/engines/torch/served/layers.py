"""Names a server's layers and finds their operands, from this rank's shards.

Layers are told by their classes' names, so that we import none. No tensor's values are read.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from otel_opscope.engines.scheduler import Features
from otel_opscope.engines.torch.eager import operands
from otel_opscope.engines.torch.eager.layers import ACTIVATION, Role, as_op
from otel_opscope.engines.torch.eager.operands import Operands, Reader, like, weights
from otel_opscope.engines.torch.tensors import total_bytes
from otel_opscope.ops.formulas import Allowed, Paged
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.step_cost import causal_work

# By the last part of the layer's path, since one class serves for several projections.
_PROJECTIONS = (
    (
        "QkvProjection",
        r"(qkv|q|k|v|kv|(q|kv)_[ab]|fused_qkv_a)_proj\w*|w?qkv|query_key_value|c_attn",
    ),
    ("OutputProjection", r"(o|out)_proj|wo|(attn|attention)\.(output\.)?(dense|proj|c_proj)"),
    ("GateUpProjection", r"gate_up_proj|w13"),
    ("GateProjection", r"gate_proj|w1"),
    ("UpProjection", r"up_proj|w3|fc1|c_fc|dense_h_to_4h|intermediate\.dense"),
    ("DownProjection", r"down_proj|w2|fc2|dense_4h_to_h|mlp\.c_proj|output\.dense"),
    ("MoeRouter", r"gate|router"),
)
_BY_PATH = [(brick, re.compile(rf"(^|\.)({ending})$")) for brick, ending in _PROJECTIONS]


class Lengths:
    """A batch as its layers' costs need it: each sequence's cached and new tokens."""

    adapters_in: Callable[[nn.Module], Iterable[tuple[int, int | None]]] | None = None
    """For a layer, each adapter in the batch: its rows, and its elements on this rank."""

    def __init__(self, sequences: list[tuple[int, int]]) -> None:
        self._sequences = sequences
        self.rows = sum(new for _, new in sequences)
        self._known: dict[int | None, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def causal(self, window: int | None) -> tuple[int, int]:
        """The query-key pairs, and the keys that some query sees."""
        if window not in self._known:
            whole = ((cached + new, new) for cached, new in self._sequences)
            work = causal_work(whole, window or 0, 0, 0)
            self._known[window] = work[3:5] if window else work[1:3]
        return self._known[window]

    def unmasked(self) -> tuple[int, int]:
        return sum(new * new for _, new in self._sequences), self.rows


batch: ContextVar[Lengths | None] = ContextVar("opscope_served_batch", default=None)
"""The batch of the detailed step. While a graph is captured, it is not yet known."""
_paths: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()
_heads: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


@dataclass(frozen=True)
class Library:
    """Gives each of one server's layers its role: its brick, and how its operands are found."""

    features: Features
    package: str
    by_class: Mapping[str, Role]
    adapters: str
    """The package of its LoRA layers."""

    def role_of(self, module: nn.Module) -> Role | None:
        """None unless it is one of the server's layers, and one op."""
        if not type(module).__module__.startswith(self.adapters):
            role = self._own_role(module)
        elif role := self._own_role(module._modules.get("base_layer")):
            role = _adapted(role)
        if role is None or role.read is None:
            return role
        return replace(role, read=partial(self._read_aloud, role.brick, role.read))

    def _own_role(self, module: nn.Module | None) -> Role | None:
        for kind in type(module).__mro__:
            if not kind.__module__.startswith(self.package):
                continue
            if kind.__module__ == self.package + "activation":
                return ACTIVATION
            if role := self.by_class.get(kind.__name__) or _BY_CLASS.get(kind.__name__):
                return role
            if kind.__name__ == "LinearBase":
                named = (brick for brick, ending in _BY_PATH if ending.search(path_of(module)))
                return LINEAR.named(next(named, "Linear"))
        return None

    def _read_aloud(self, brick: str, read: Reader, layer: nn.Module, *tensors: Any) -> Operands:
        found = None
        with self.features.trying(feature := f"{brick}_cost"):
            if not (found := read(layer, *tensors)) and batch.get():
                self.features.miss(feature, f"we have no formula for its {type(layer).__name__}")
        return found


def _adapted(base: Role) -> Role:
    """The role of a LoRA layer, which does its base layer's work and its adapters' in one call."""
    if base.read is linear:
        return as_op("opscope::adapted_linear", _adapted_linear, by_shapes=False).named(base.brick)
    return replace(base, read=base.read and partial(_of_base_layer, base.read), custom_ops=())


def _of_base_layer(read: Reader, layer: nn.Module, *tensors: list[Tensor]) -> Operands:
    """We have no formula for an adapter of any layer but a linear one."""
    lengths = batch.get()
    is_adapted = lengths and lengths.adapters_in and any(lengths.adapters_in(layer))
    return None if is_adapted else read(layer.base_layer, *tensors)


def _adapted_linear(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    if (lengths := batch.get()) is None or lengths.adapters_in is None:
        return None
    adapters = [(rows, like(outputs[0], n)) for rows, n in lengths.adapters_in(layer) if n]
    return {**linear(layer.base_layer, inputs, outputs), "adapters": adapters}


def path_of(layer: nn.Module | None) -> str:
    return getattr(layer, "prefix", "") or _paths.get(layer, [""])[0]


def is_only_inside(part: nn.Module, whole: nn.Module) -> bool:
    """False for a part that a layer outside `whole` holds too, and so is a brick of its own."""
    starts = tuple(f"{path}." for path in _paths.get(whole, ()))
    return all(path.startswith(starts) for path in _paths.get(part, ()))


def note_places(model: nn.Module) -> None:
    """Notes each layer's paths, and the head whose weights each logits processor multiplies by."""
    for path, module in model.named_modules(remove_duplicate=False):
        _paths.setdefault(module, []).append(path.removesuffix(".base_layer"))
        processor, head = map(module._modules.get, ("logits_processor", "lm_head"))
        head = getattr(head, "base_layer", head)
        if processor is not None and hasattr(head, "num_embeddings_per_partition"):
            _heads[getattr(processor, "base_layer", processor)] = head


def head_of(processor: nn.Module) -> nn.Module | None:
    return _heads.get(processor)


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """N and K of a linear layer."""
    n = sum(getattr(layer, "output_partition_sizes", [layer.output_size]))
    return n, getattr(layer, "input_size_per_partition", layer.input_size)


def linear(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> dict[str, Any]:
    found, source = weights(layer, *shape_of(layer)), inputs[0]
    if source.shape[-1:] == (layer.input_size,):  # it takes its own share of the columns
        source = like(source, *source.shape[:-1], found["weight"].shape[1])
    if layer.skip_bias_add:
        found["bias"] = None
    return {"source": source, "out": outputs[0], **found}


def logits(processor: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    """The head's product. Its rows are the output's, since SGLang passes in all positions."""
    head = head_of(processor)
    if head is None or getattr(processor, "logits_as_input", False) or not outputs:
        return None
    found = weights(head, head.num_embeddings_per_partition, head.embedding_dim)
    hidden = next(filter(Tensor.is_floating_point, inputs))
    source = like(hidden, *outputs[0].shape[:-1], head.embedding_dim)
    return {"source": source, "out": outputs[0], **found}


def embedding(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    rows, width = layer.num_embeddings_per_partition, layer.embedding_dim
    # The other ranks hold the other rows.
    table = weights(layer, rows, width)["weight"]._replace(shape=(rows * layer.tp_size, width))
    return {"source": table, "indices": inputs[0], "out": outputs[0]}


def norm(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    residual = inputs[1] if len(inputs) > 1 else None
    return {**operands.norm(layer, inputs[:1], outputs[:1]), "residual": residual}


def rotary(layer: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> Operands:
    found = {"positions": inputs[0], **dict(zip(("source", "key"), outputs, strict=False))}
    return {**found, "head_size": layer.head_size, "angles": like(outputs[0], layer.rotary_dim)}


def attending(
    query: Tensor, heads: int, key: Operand, value_size: int, window: int | None, writes: bool
) -> Operands:
    """Causal attention, given one token's `key`. With `writes`, the cache's update is included."""
    lengths = batch.get()
    rows = lengths.rows if lengths else len(query)
    if len(query) < rows:
        return None
    mask: Allowed | Paged = Paged(window, rows * writes)
    if lengths:
        pairs, keys = lengths.causal(window)
        mask = Allowed(pairs, keys + rows * writes)
    source, value = like(query, heads, rows, key.shape[-1]), key.shaped(*key.shape[:-1], value_size)
    return {"source": source, "key": key, "value": value, "mask": mask}


def unmasked(found: Operands) -> Operands:
    """Makes `attending` an encoder's."""
    lengths = batch.get()
    return {**found, "mask": Allowed(*lengths.unmasked())} if found and lengths else found


def routed(
    source: Tensor, holder: nn.Module, local: int, among: int, chosen: int, elements: int
) -> Operands:
    """Routed experts: `holder` has `local` of them, and each row picks `chosen` of `among`.

    Each has so many `elements`. Only the device knows which were picked, so we take the routing to
    be even. That makes bytes an estimate, and FLOPs too where ranks share out the experts.
    """
    stacks = [each for each in holder.parameters() if each.dim() > 1 and len(each) == local]
    if not stacks or not all(map(Tensor.numel, stacks)):  # a kernel has taken them
        return None
    rows = source.numel() // source.shape[-1]
    return {
        "weight": like(stacks[0], local, elements)._replace(stored_bytes=total_bytes(stacks)),
        "routed_rows": round(rows * chosen * local / among),
        "experts_read": round(local * (1 - (1 - chosen / among) ** rows)),
        "others": [source, source],
    }


LINEAR = as_op("aten::linear", linear)
ROTARY = as_op("opscope::rope_from_table", rotary)
as_attention = partial(as_op, "aten::scaled_dot_product_attention", by_shapes=False)
as_experts = partial(as_op, "opscope::stacked_experts")
_BY_CLASS = {
    "QKVParallelLinear": LINEAR.named("QkvProjection"),
    "VocabParallelEmbedding": as_op("aten::embedding", embedding),
    "LogitsProcessor": as_op("aten::linear", logits, by_shapes=False).named("LmHead"),
    **dict.fromkeys(("RMSNorm", "GemmaRMSNorm", "Gemma3RMSNorm"), as_op("aten::rms_norm", norm)),
    "LayerNorm": as_op("aten::layer_norm", norm),
}
