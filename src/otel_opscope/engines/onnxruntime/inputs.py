"""What a run's inputs say of its step: its kind, its items, its tokens and their padding."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy

from otel_opscope.ops.formulas import Allowed
from otel_opscope.ops.onnx import Masked
from otel_opscope.ops.step_cost import causal_work

_TEXT = ("decoder_input_ids", "input_ids", "input_ids:0", "inputs_embeds")
_MASKS = ("attention_mask", "attention_mask:0", "input_mask", "input_mask:0")
_DECODER_MASKS = ("decoder_attention_mask",)
_ALL_MASKS = _MASKS + _DECODER_MASKS
_CACHE = re.compile("past|present")
# These have sizes that follow from the text's and the mask's.
_BESIDE_TEXT = re.compile("token_type_ids|segment_ids|position_ids|cache_position|use_cache_branch")


class Shaped(NamedTuple):
    """An input whose values we do not read."""

    shape: tuple[int, ...]


class Batch(NamedTuple):
    """What the inputs of one run say of its step. A count that we cannot know is None."""

    kind: str = "forward"
    counts: tuple[int | None, ...] = (None,) * 4
    """Sequences, context, and input and output tokens."""
    padding: int | None = None
    masked: Masked | None = None
    sizes: tuple[int, ...] = ()
    """The counts in which its cost is linear, among runs of one `family`."""
    family: object = None

    def sizes_with_tokens(self, more: int) -> tuple[int, ...]:
        """The sizes of an encoder's batch that has the same shape, and more tokens in it."""
        *of_shape, seen, pairs = self.sizes
        return *of_shape, seen + more, pairs + more * of_shape[1]


class Inputs:
    """Reads the inputs of one session's runs, whose meanings it knows by their usual names.

    A session with a cache among its inputs or outputs has prefills and decodes. One with text and
    no cache has forward steps with tokens. Any other has items: its first input's batch size.
    """

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        names = [each.name for each in inputs]
        cache = [name for name in names if _CACHE.match(name)]
        own_cache = [name for name in cache if "encoder" not in name and "cross" not in name]
        self._text = next((name for name in _TEXT if name in names), None)
        masks = _DECODER_MASKS if self._text == _TEXT[0] else _MASKS
        self._mask = next((name for name in masks if name in names), None)
        self._past = own_cache[0] if own_cache else None
        self._generates = bool(cache) or any(_CACHE.match(each.name) for each in outputs)
        self._is_encoded = self._text == _TEXT[0] or any("encoder" in name for name in names)
        if self._text:  # of an encoder's cache, one tensor's shape says all
            known = {self._text, self._mask, *cache}
            names = [name for name in names if name not in known and not _BESIDE_TEXT.match(name)]
            names += [name for name in cache if name not in own_cache][:1]
        self._others = names
        is_encoder = self._text and not (self._generates or self._is_encoded or names)
        self.masked = self._text if self._mask else None
        """The input that it has a mask for."""
        self.telling = self._mask or "" if is_encoder else ""
        """The input whose shape, and count of tokens if it is a mask, say all that there is."""
        if not self._text and len(names) == 1:
            self.telling = names[0]
        # A recurrent model may have time first, and says so by the name of its second axis.
        axes = (*inputs[0].shape[:2], "", "") if inputs else ("", "")
        self._batch_axis = int("batch" in str(axes[1]) and "batch" not in str(axes[0]))

    def read(self, feed: Mapping[str, Any]) -> Batch:
        try:
            others = tuple([_shape(feed[name]) for name in self._others]) if self._others else ()
            if self._text is None:
                return _items(others, self._batch_axis)
            rows, width = _shape(feed[self._text])[:2]
            if self._mask is None:
                past = _shape(feed[self._past])[-2] if self._past else 0
                length, keys, new = past + width, rows * (past + width), rows * width
                lengths = None
            else:
                length, keys, new, lengths = self._read_mask(feed[self._mask], rows, width)
        except (LookupError, ValueError):  # ONNX Runtime will refuse it, or we missed a binding
            return Batch()
        return _text(
            rows, width, length, keys, new, lengths, self._generates, self._is_encoded, others
        )

    def _read_mask(self, mask: Any, rows: int, width: int) -> tuple[int, Any, Any, Any]:
        """Gives a mask's width, its tokens, its new tokens, and each padded prompt's length."""
        if type(mask) is not numpy.ndarray or mask.ndim != 2:
            shape, mask = _shape(mask), _values(mask)
            if len(shape) != 2:  # a mask for each pair marks no padding
                return shape[-1], rows * shape[-1], rows * width, None
            if mask is None:
                return shape[1], None, None, None
        if len(mask) != rows:  # one row may stand for all
            if len(mask) != 1:
                return mask.shape[1], None, None, None
            mask = numpy.broadcast_to(mask, (rows, mask.shape[1]))
        length, keys = mask.shape[1], int(_count_nonzero(mask))
        if keys == rows * length:
            return length, keys, rows * width, None
        new = keys if length <= width else int(_count_nonzero(mask[:, -width:]))
        is_prompt = self._generates and width > 1
        return length, keys, new, tuple((mask != 0).sum(1).tolist()) if is_prompt else None


# numpy's public function takes several times as long to reach this.
_count_nonzero = (getattr(numpy, "_core", None) or numpy.core).multiarray.count_nonzero


def as_bound(name: str, value: Any) -> Any:
    """An input as a binding holds it. That copies an array which is not contiguous, so later
    changes to such a mask are not run."""
    is_copied = name in _ALL_MASKS and type(value) is numpy.ndarray and not value.flags.c_contiguous
    return value.copy() if is_copied else value


def _shape(value: Any) -> tuple[int, ...]:
    shape = getattr(value, "shape", None)
    if type(shape) is tuple:
        return shape
    if callable(shape) and value.is_tensor():  # an OrtValue
        return tuple(shape())
    if type(value) is list and value and isinstance(value[0], list | int | float | str):
        return len(value), *(_shape(value[0]) if type(value[0]) is list else ())
    raise ValueError("not a tensor")


def _values(value: Any) -> Any:
    """An input as an array, or None if it is on a device or behind a bare pointer."""
    if hasattr(value, "device_name"):
        return value.numpy() if value.device_name().lower() == "cpu" else None
    return None if isinstance(value, Shaped) else numpy.asarray(value)


@lru_cache(maxsize=1024)
def _items(shapes: tuple[tuple[int, ...], ...], axis: int) -> Batch:
    rows = shapes[0][axis] if shapes and len(shapes[0]) > 1 else None
    return Batch(
        "forward", (rows, None, None, None), None, None, (1, rows or 0), _each(shapes, rows)
    )


@lru_cache(maxsize=1024)
def _text(
    rows: int,
    width: int,
    length: int,
    keys: int | None,
    new: int | None,
    lengths: tuple[int, ...] | None,
    generates: bool,
    is_encoded: bool,
    others: tuple[tuple[int, ...], ...],
) -> Batch:
    kind = "forward" if not generates else "decode" if width == 1 < length else "prefill"
    seen = rows * length if keys is None else keys
    pairs = width * seen
    if generates and width > 1:
        pairs = causal_work(((each, width) for each in lengths or (length,) * rows), 0, 0, 0).pairs
    tokens: tuple[int | None, int | None] = None, None
    padding = None
    if kind == "decode":
        tokens = 0, rows
    elif new is not None:
        tokens, padding = (0, 0) if is_encoded else (new, 0), rows * width - new
    each_row = 1, width, length, width * length
    sizes = (*each_row, *(rows * each for each in each_row), seen, pairs)
    masked = Masked(width, length, Allowed(pairs, seen, rows)) if rows else None
    family = length > width, _each(others, rows)
    return Batch(kind, (rows, keys, *tokens), padding, masked, sizes, family)


def _each(shapes: tuple[tuple[int, ...], ...], rows: int | None) -> object:
    """The shapes without the batch size."""
    return tuple((..., *shape[1:]) if shape[:1] == (rows,) else shape for shape in shapes)
