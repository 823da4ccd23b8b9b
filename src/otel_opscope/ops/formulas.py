"""The FLOPs and bytes of each kind of op, from its operands.

A multiply-add is 2 FLOPs. Bytes are the least traffic possible, and no measurement: each input,
weight and output once, at its stored width. Unlike torch's `FlopCounterMode`, we count biases and
leave out masked pairs.

Every source calls these through `table.py`. `source` is an op's main input, `out` its result where
the source knows it, and `others` are operands that are only read or written once, such as scales. A
formula gives None if its operands do not fit.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from math import prod
from string import digits
from typing import Any, NamedTuple

from otel_opscope.ops.operand import Operand

# FLOPs for each output element, before any learned scale and shift.
ELEMENTWISE_FLOPS = {
    "RmsNorm": 3,
    "LayerNorm": 5,
    "GroupNorm": 5,
    "BatchNorm": 2,
    "Activation": 1,
    "AttentionSoftmax": 5,
    "RopeEmbedding": 3,
}
# A trace gives a dtype as its number in c10::ScalarType.
_OUTPUT_WIDTHS = {"float16": 2, "float32": 4, "bfloat16": 2, "int32": 4, 5: 2, 6: 4, 15: 2}


class Cost(NamedTuple):
    flops: int | None
    bytes: int
    shape: str | None = None


class Allowed(NamedTuple):
    """What a mask allows, summed over the `grids` sequence-head pairs that it describes."""

    pairs: int
    keys: int
    """Those that some query sees."""
    grids: int = 1


class Paged(NamedTuple):
    """Stands for a decode's mask, where the step will say how much context the sequences have."""

    window: int | None
    written: int
    """The keys that the call adds to the cache."""


class Growing(NamedTuple):
    """The cost of attention over a cache that is filled only so far."""

    fixed: tuple[int, int]
    each_token: tuple[int, int]
    """Both are FLOPs and bytes."""
    room: int | None
    """The keys that one sequence has room for. None for sequences packed in one row."""
    window: int | None = None
    rows: int | None = None
    """Its queries with their padding, if a sequence may have several, as with drafts."""

    def at(self, kind: str, sequences: int | None, context_tokens: int | None) -> Cost | None:
        """The cost in a step with these counts, or None if they do not determine it."""
        if context_tokens is None or (self.room is None and kind != "decode"):
            return None
        if self.rows and self.rows >= 2 * (sequences or 0):
            return None
        if self.window and context_tokens > self.window:
            if sequences != 1:  # a sum does not say which sequences are past the window
                return None
            context_tokens = self.window
        if self.room and sequences:
            context_tokens = min(context_tokens, self.room * sequences)
        (flops, moved), (more_flops, more_moved) = self.fixed, self.each_token
        return Cost(flops + context_tokens * more_flops, moved + context_tokens * more_moved)


def total(costs: Iterable[object]) -> Cost | None:
    """The sum of some costs, or None unless every one is known."""
    flops = moved = 0
    for each in costs:
        if not isinstance(each, Cost):
            return None
        flops, moved = flops + (each.flops or 0), moved + each.bytes
    return Cost(flops, moved)


def product(
    source: Operand,
    right: Operand,
    bias: Operand | None = None,
    out: Operand | None = None,
    out_dtype: str | int = "",
    others: Sequence[Operand] = (),
) -> Cost | None:
    """`source @ right`, whose leading dimensions broadcast. A vector is one column."""
    if len(right.shape) == 1:
        right = right._replace(shape=(*right.shape, 1))
    if len(right.shape) < 2 or source.shape[-1:] != right.shape[-2:-1]:
        return None
    *stack, k, n = right.shape
    k *= 2 if source.dtype.startswith("float4") else 1  # two numbers share an element
    m = _broadcast_elements(source.shape[:-1], (*stack, 1))
    width = out.width if out else _OUTPUT_WIDTHS.get(out_dtype, source.width)
    moved = _stored(source, right, bias, *others) + m * n * width
    return Cost((2 * k + bool(bias)) * m * n, moved, f"{m}x{k}x{n}")


def linear(source: Operand, weight: Operand, **rest: Any) -> Cost | None:
    """A linear layer, whose weight has a row for each output."""
    return product(source, weight._replace(shape=weight.shape[::-1]), **rest)


def adapted_linear(adapters: Sequence[tuple[int, Operand]], **base: Any) -> Cost | None:
    """A linear layer with low-rank adapters: each is its rows, and both factors as one operand."""
    more = (Cost(2 * rows * factors.elements, factors.stored_bytes) for rows, factors in adapters)
    return total([linear(**base), *more])


def float4_linear(source: Operand, weight: Operand, **rest: Any) -> Cost | None:
    """A linear layer of FP4 operands, which are passed as plain bytes."""
    return linear(source._replace(dtype="float4"), weight, **rest)


def packed_product(
    source: Operand,
    weight: Operand,
    scales: Operand | None = None,
    others: Sequence[Operand] = (),
    **rest: Any,
) -> Cost | None:
    """A product with a packed weight, whose shape only its scales show: a column an output."""
    right = weight._replace(shape=source.shape[-1:] + (scales or weight).shape[-1:])
    rest.setdefault("out_dtype", "float16" if source.width == 1 else "")
    return product(source, right, others=[*others, scales] if scales else others, **rest)


def bilinear(
    source: Operand, right: Operand, weight: Operand, out: Operand, bias: Operand | None = None
) -> Cost:
    """Each output is `source` times a matrix of the weight's, and then times `right`."""
    _, k, n = weight.shape
    each = 2 * (k + 1) * n + bool(bias)
    return Cost(each * out.elements, _stored(source, right, weight, bias, out))


def recurrent(source: Operand, weights: Sequence[Operand], others: Sequence[Operand]) -> Cost:
    """An LSTM, GRU or RNN: each position goes through every weight. The gates are left out."""
    return Cost(_through(source, weights), _stored(source, *weights, *others))


def encoder_layer(source: Operand, weights: Sequence[Operand], pairs: int) -> Cost:
    """torch's fused encoder layer, without the bytes that pass between its parts.

    Its last two weights are those that narrow the feed-forward block.
    """
    width, wide = weights[-2].shape
    small = 2 * ELEMENTWISE_FLOPS["LayerNorm"] * width + ELEMENTWISE_FLOPS["Activation"] * wide
    flops = _through(source, weights) + small * prod(source.shape[:-1]) + 4 * width * pairs
    return Cost(flops, _stored(source, source, *weights))


def _through(source: Operand, weights: Sequence[Operand]) -> int:
    """The FLOPs for each row to be multiplied by the matrices, and to have the vectors applied."""
    each_row = sum(each.elements * (2 if len(each.shape) > 1 else 1) for each in weights)
    return prod(source.shape[:-1]) * each_row


def einsum(equation: str, terms: Sequence[Operand]) -> Cost | None:
    """An einsum that is one product: of two operands, which share every index that is summed."""
    given, arrow, kept = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow or len(terms) != 2 or given.count(",") != 1:
        return None
    sizes = []
    for letters, term in zip(given.split(","), terms, strict=True):
        unnamed = digits[: len(term.shape) - len(letters) + 1][::-1]
        sizes.append(dict(zip(letters.replace(".", unnamed), term.shape, strict=False)))
    (left, right), kept = sizes, kept.replace(".", digits)
    summed = {*left, *right} - {*kept}
    if not summed or any(left.get(each) != right.get(each) for each in summed):
        return None
    k, n = prod(left[each] for each in summed), prod(right[each] for each in right.keys() - left)
    m = prod(max(left[each], right.get(each, 0)) for each in left.keys() - summed)
    return Cost(2 * m * k * n, _stored(*terms) + m * n * terms[0].width, f"{m}x{k}x{n}")


def convolution(
    source: Operand,
    weight: Operand,
    bias: Operand | None = None,
    out: Operand | None = None,
    transposed: bool = False,
    **window: list[int],
) -> Cost | None:
    """A convolution, as a product with a row for each place where the filter is applied."""
    out = out or (None if transposed else _convolved(source, weight, **window))
    if out is None or not weight.elements:
        return None
    channels, each = weight.shape[0], prod(weight.shape[1:])
    m, k, n = out.elements // channels, each, channels
    if transposed:
        groups = out.shape[1 - len(weight.shape)] // weight.shape[1]
        m, k, n = source.elements // channels, channels // groups, each * groups
    flops = 2 * m * k * n + bool(bias) * out.elements
    return Cost(flops, _stored(source, weight, bias, out), f"{m}x{k}x{n}")


def embedding(
    source: Operand, indices: Operand | None = None, out: Operand | None = None
) -> Cost | None:
    """A look-up in a table, of which only the rows that are looked up are read."""
    out = out or (indices and source.shaped(indices.elements, *source.shape[1:]))
    if not (out and source.elements):
        return None
    return Cost(0, _stored(indices, out) + source.stored_bytes * out.elements // source.elements)


def embedding_bag(
    source: Operand,
    indices: Operand,
    offsets: Operand | None = None,
    scales: Operand | None = None,
    out: Operand | None = None,
    others: Sequence[Operand] = (),
) -> Cost | None:
    """Adds up the rows that are looked up, each times its scale, into one row for each bag."""
    out = out or (offsets and source.shaped(offsets.elements, *source.shape[1:]))
    if not (out and source.elements and len(source.shape) == 2):
        return None
    read = indices.elements * source.shape[1]
    moved = _stored(indices, offsets, scales, out, *others)
    return Cost(read * (1 + bool(scales)), moved + source.stored_bytes * read // source.elements)


def elementwise(
    brick: str,
    source: Operand,
    out: Operand | None = None,
    learned: Sequence[Operand] = (),
    residual: Operand | None = None,
    others: Sequence[Operand] = (),
) -> Cost:
    """A norm, activation, softmax or rotation. A `residual` is added in, and written back."""
    out = out or source.shaped(*source.shape)
    each = ELEMENTWISE_FLOPS[brick] + len(learned) + bool(residual)
    return Cost(each * out.elements, _stored(source, out, residual, residual, *learned, *others))


def arithmetic(updated: Operand | None = None, others: Sequence[Operand] = ()) -> Cost | None:
    """One operation for each element of the broadcast operands. One may be `updated` in place."""
    terms = [each for each in (updated, *others) if each and each.shape]  # a number has no shape
    floats = [each.width for each in terms if "float" in each.dtype]
    if not floats:
        return None
    elements = _broadcast_elements(*(each.shape for each in terms))
    return Cost(elements, _stored(*terms) + elements * (updated.width if updated else max(floats)))


def pooling(source: Operand, out: Operand) -> Cost:
    return Cost(source.elements, _stored(source, out))


def copy(source: Operand, out: Operand) -> Cost:
    return Cost(0, _stored(source, out))


def cache_update(others: Sequence[Operand], cache: Operand | None = None) -> Cost:
    """A write to a cache: only the new keys and values. Copying the old ones is lost time."""
    return Cost(
        0, sum(each.stored_bytes + each.elements * (cache or each).width for each in others)
    )


def rotation(
    positions: Operand, source: Operand, head_size: int, angles: Operand, key: Operand | None = None
) -> Cost | None:
    """Turns part of each head, reading one row of a table of angles for each position."""
    if head_size < 1 or not angles.shape:
        return None
    size = angles.shape[-1]
    turned = (source.elements + (key.elements if key else 0)) * size // head_size
    moved = positions.stored_bytes + positions.elements * size * angles.width
    return Cost(ELEMENTWISE_FLOPS["RopeEmbedding"] * turned, moved + 2 * turned * source.width)


def experts(
    weight: Operand,
    routed_rows: int,
    experts_read: int,
    biases: int = 0,
    dense: Sequence[Operand] = (),
    dense_rows: int = 1,
    others: Sequence[Operand] = (),
) -> Cost:
    """A mixture of experts: a product for each routed row, reading only the chosen experts.

    `weight` has a row for each expert. `dense` matrices, such as a router's, get every token.
    """
    count, each = weight.shape
    flops = routed_rows * (2 * each + biases) + 2 * dense_rows * sum(x.elements for x in dense)
    return Cost(flops, _stored(*dense, *others) + weight.stored_bytes * experts_read // count)


def attention(
    source: Operand,
    key: Operand,
    value: Operand,
    causal: bool = False,
    mask: Allowed | Paged | Operand | None = None,
    groups_by_width: Mapping[int, int] | None = None,
    latent: Operand | None = None,
    weight: Operand | None = None,
) -> Cost | Growing | None:
    """Attention: 2 * (key size + value size) FLOPs for each allowed pair, in each head.

    Only the key heads that exist are read, and only the keys that some query sees. Shapes are (...,
    heads, tokens, size). A mask that was not read leaves the cost `Growing`.

    `groups_by_width` says, for a query's width, how many copies of a key head the model makes.
    Latent attention caches one `latent` for each token, and expands it with a `weight`.
    """
    if min(len(source.shape), len(key.shape)) < 2 or not key.elements:
        return None
    (*heads, queries, size), keys = source.shape, key.shape[-2]
    if key.shape[-1] != size or value.shape[:-1] != key.shape[:-1]:
        return None
    grids, key_grids = prod(heads), prod(key.shape[:-2])
    if groups_by_width and len(heads) == 2 and key_grids == grids:
        key_grids //= groups_by_width.get(heads[1] * size, 1)
    key_grids = min(key_grids, key.stored_bytes // (keys * size * key.width))
    sizes = size + value.shape[-1]
    flops = 2 * queries * weight.elements if weight else 0
    moved = sizes * grids * queries * source.width + _stored(weight)
    key_bytes = latent.stored_bytes if latent else sizes * key.width
    if isinstance(mask, Paged):
        moved += mask.written * key_grids * key_bytes
        each = 2 * sizes * grids, key_grids * key_bytes
        return Growing((flops, moved), each, None, mask.window, queries)
    if isinstance(mask, Operand):
        # A group of heads may be passed as several queries, which then share one row of the mask.
        alike = queries == 1 or mask.shape[-2:-1] == (1,)
        if len(heads) != 2 or not grids or not (alike or heads[0] == 1):
            return None
        pairs, key_heads = heads[1] * (queries if alike else 1), max(1, key_grids // heads[0])
        each = 2 * sizes * pairs, key_heads * key_bytes
        return Growing((flops, moved), each, keys if alike else None)
    if causal and not mask:
        mask = Allowed(causal_pairs(queries, keys), min(queries, keys))
    elif causal or (mask and not mask.grids):
        return None
    pairs, seen, described = mask or Allowed(queries * keys, keys)
    pairs, key_rows = pairs * grids // described, seen * key_grids // described
    return Cost(flops + 2 * sizes * pairs, moved + key_rows * key_bytes)


def causal_pairs(queries: int, keys: int) -> int:
    """Pairs that a causal mask allows when the first query sees only the first key."""
    rising = min(queries, keys)
    return rising * (rising + 1) // 2 + (queries - rising) * keys


def _convolved(source: Operand, weight: Operand, **window: list[int]) -> Operand | None:
    axes = len(weight.shape) - 2
    settings = [(window[name] * axes)[:axes] for name in ("stride", "padding", "dilation")]
    if not 0 < axes < len(source.shape) or not all(settings) or min(settings[0]) < 1:
        return None
    sizes = zip(source.shape[-axes:], weight.shape[2:], *settings, strict=True)
    places = (
        max(0, (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1)
        for size, taps, stride, padding, dilation in sizes
    )
    return source.shaped(*source.shape[: -axes - 1], weight.shape[0], *places)


def _broadcast_elements(*shapes: Sequence[int]) -> int:
    sizes = zip_longest(*map(reversed, shapes), fillvalue=1)
    return prod(max(each) if all(each) else 0 for each in sizes)


def _stored(*operands: Operand | None) -> int:
    return sum(each.stored_bytes for each in operands if each)
