"""A model's weights as its checkpoint stores them, and which of them the passes use."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from math import prod
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from otel_opscope.data.workload import Footprint
from otel_opscope.engines.torch.eager.layers import expert_count, is_linear
from otel_opscope.engines.torch.eager.operands import linear_widths
from otel_opscope.ops.weight_formats import Format, Matrix

FormatOf = Callable[[Matrix], Format | None]
# Checkpoints of multimodal models have had the language part in each of these.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.")


@dataclass(eq=False)
class Weight:
    """One parameter, as it is stored and as far as the passes use it."""

    path: str
    tensor: Tensor
    shape: tuple[int, ...]
    """A matrix has its outputs first, then its inputs, however the model holds it."""
    format: Format
    used: Fraction | None = Fraction(0)
    """The share that one token goes through, if that is known."""
    is_multiplied: bool = False
    is_table: bool = False

    @property
    def elements(self) -> int:
        return prod(self.shape)

    @property
    def stored_bytes(self) -> int | None:
        return self.format.stored_bytes(self.shape)


def routed_experts(module: nn.Module) -> int:
    """How many experts a module holds, in stacks or in any other way; 0 for other modules."""
    is_named = type(module).__name__.endswith("Experts")
    return expert_count(module) or (getattr(module, "num_experts", 0) if is_named else 0)


def weights_of(
    model: Any, bricks: dict[nn.Module, str], plain: Format, format_of: FormatOf
) -> dict[Tensor, Weight]:
    """Lists a model's weights. One that layers share is listed once, as the first has it."""
    renamings = [
        each.reverse_transform() for each in get_model_conversion_mapping(model, add_legacy=False)
    ]
    found: dict[Tensor, Weight] = {}
    for path, module in model.named_modules():
        for name, tensor, shape, kind in _held_by(module, bricks.get(module)):
            if tensor not in found:
                full = f"{path}.{name}".lstrip(".")
                stored = kind and format_of(Matrix(_spellings(full, renamings), kind))
                found[tensor] = Weight(
                    full, tensor, shape, stored or plain, is_table=kind == "table"
                )
    return found


def _held_by(module: nn.Module, brick: str | None) -> Iterator[tuple[str, Tensor, Any, Any]]:
    """Each parameter's name, its shape as `Weight` has it, and its kind if it is a matrix."""
    if count := routed_experts(module):
        held = dict(module.named_parameters())
        matrices = [each for name, each in held.items() if each.dim() > 1 and "bias" not in name]
        # As outputs by inputs, the last gives back what the first takes.
        is_turned = matrices[0].dim() == 3 and matrices[0].shape[2] != matrices[-1].shape[1]
        for name, tensor in held.items():
            if not any(tensor is each for each in matrices):
                yield name, tensor, tensor.shape, None
            elif tensor.dim() == 3:
                yield name, tensor, (tensor.mT if is_turned else tensor).shape, "experts"
            else:
                stack = 1 if len(tensor) % count or len(matrices) >= count else count
                yield name, tensor, (stack, len(tensor) // stack, tensor.shape[1]), "experts"
        return
    for name, tensor in module.named_parameters(recurse=False):
        shape, kind = tuple(tensor.shape), None
        if tensor.dim() == 2 and isinstance(module, nn.Embedding):
            kind = "table"
        elif tensor.dim() == 2 and (is_linear(module) or brick == "MoeRouter"):
            kind = {"LmHead": "head", "MoeRouter": "router"}.get(brick or "", "linear")
            shape = shape[::-1] if shape == linear_widths(module) else shape
        yield name, tensor, shape, kind


def _spellings(path: str, renamings: list[Any]) -> tuple[str, ...]:
    """Gives the name of a weight's layer here, and those that it may have had in the checkpoint."""
    saved = path
    for renaming in reversed(renamings):
        saved = renaming.rename_source_key(saved)[0]
    # The first of the experts stands for them all.
    names = [each.replace("*", "0").removesuffix(".weight") for each in (path, saved)]
    for name in names[:]:
        if inner := re.search(r"(?:model\.|^)((?:layers\.|embed_tokens).*)", name):
            is_language = name[: inner.start(1)] in ("", *_PREFIXES)
            names += [prefix + inner[1] for prefix in _PREFIXES if is_language]
    return (*dict.fromkeys(names),)


def footprint(weights: list[Weight], cache_bytes: int | None) -> Footprint:
    formats, not_run = Counter[str](), Counter[str]()
    used = {part for each in weights if each.used != 0 for part in _enclosing(each.path)}
    for each in weights:
        formats[each.format.name] += each.elements
        if each.used == 0:
            part = next(part for part in _enclosing(each.path) if part not in used)
            not_run[re.sub(r"\.\d+\b", ".N", part)] += each.elements
    sizes = [each.stored_bytes for each in weights]
    active = sum(each.elements * (each.used or 0) for each in weights)
    return Footprint(
        parameters=formats.total(),
        active_parameters=None if any(each.used is None for each in weights) else round(active),
        table_parameters=sum(
            each.elements
            for each in weights
            if each.is_table and each.used and not each.is_multiplied
        ),
        weight_bytes=None if None in sizes else sum(filter(None, sizes)),
        cache_bytes=cache_bytes,
        formats=dict(formats.most_common()),
        not_run=dict(not_run.most_common()),
    )


def _enclosing(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))
