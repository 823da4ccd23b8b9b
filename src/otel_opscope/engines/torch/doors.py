"""Finds a model's doors: the parts that are called without going through the model.

Each door needs an entry of its own. An encoder that `generate` runs by itself is one.
"""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from otel_opscope.data.rows import ENCODER
from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.torch.passes import can_generate

SOUND_INPUTS = ("input_features", "input_values")
IMAGE_INPUTS = ("pixel_values", "pixel_values_videos", "flattened_patches")


class Door(NamedTuple):
    """Says how the calls of one such part are counted."""

    kind: str | None = None
    """Of its steps, if it is a stage of its own and does not stand for the whole model."""
    is_encoder: bool = False


WHOLE = Door()


def doors_of(root: nn.Module) -> dict[nn.Module, Door]:
    """Finds each of the model's doors.

    `generate` may belong to an inner model, as under PEFT, and calls encoders by itself.
    """
    doors: dict[nn.Module, Door] = {}
    writers = [each for each in root.modules() if _writes(each)]
    for module in root.modules():
        if module in writers or getattr(type(module), "main_input_name", "") not in (
            "",
            "input_ids",
        ):
            doors[module] = WHOLE
    for writer in writers:
        doors = {**dict(_stages(writer)), **doors, **dict(_encoders(writer))}
    if hasattr(root, "decode") and hasattr(root, "config"):  # an autoencoder, used half at a time
        halves = (pair for pair in root.named_children() if pair[0] in (ENCODER, "decoder"))
        doors = {**{half: Door(name) for name, half in halves}, **doors}
    return doors


def own_generate(kind: type) -> FunctionType | None:
    """A class's `generate`, unless it is transformers' usual one or PEFT's, which only calls on."""
    owner = next((each for each in kind.__mro__ if "generate" in vars(each)), None)
    if not owner or owner.__name__ == "GenerationMixin" or owner.__module__.startswith("peft."):
        return None
    method = vars(owner)["generate"]
    return method if type(method) is FunctionType else None


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that a function's code mentions."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())


def _writes(module: nn.Module) -> bool:
    """Whether the module has a `generate` that we follow."""
    return hasattr(type(module), "generate") and bool(
        can_generate(module) or own_generate(type(module))
    )


def _encoders(writer: Any) -> Iterator[tuple[nn.Module, Door]]:
    """Finds the encoders of a model that generates.

    An encoder of text reads the prompt, and one beside a language model only adds to it. Both stay
    in the prefill. Any other is a step of its own.
    """
    if can_generate(writer) and writer.config.is_encoder_decoder:
        encoder = writer.get_encoder()
        if encoder is not writer and _perceives(encoder):
            yield encoder, Door(ENCODER, True)
            return
        yield encoder, Door(None, encoder is not writer)
    kind = ENCODER if own_generate(type(writer)) else None
    waiting = list(writer.children())
    for part in waiting:  # grows as it is read
        if _writes(part):
            continue
        if _perceives(part) and not _is_trunk(part, writer):
            yield part, Door(kind, True)
        else:
            waiting += part.children()


def _perceives(part: nn.Module) -> bool:
    """Whether the part reads images or sound."""
    is_main = getattr(type(part), "main_input_name", None) in (*SOUND_INPUTS, *IMAGE_INPUTS)
    return is_main or "text" not in getattr(type(part), "input_modalities", "text")


def _is_trunk(part: nn.Module, writer: nn.Module) -> bool:
    return part is writer._modules.get(getattr(writer, "base_model_prefix", ""))


def _stages(writer: nn.Module) -> Iterator[tuple[nn.Module, Door]]:
    """Finds the parts that a model's own `generate` names, such as a Q-Former or a vocoder."""
    names = names_in(own_generate(type(writer)))
    for name, part in writer.named_children():
        if name in names and not _is_trunk(part, writer) and (weights := _matrix_count(part)):
            is_most = 2 * weights > _matrix_count(writer)
            if not (isinstance(part, nn.Embedding) or any(map(_writes, part.modules()))):
                yield part, WHOLE if is_most else Door(as_label(name, "kind"))


def _matrix_count(module: nn.Module) -> int:
    known = (each for each in module.parameters() if not nn.parameter.is_lazy(each))
    return sum(each.numel() for each in known if each.dim() > 1)
