"""Suggests what to try next, where the figures call for it, with the most that each could gain.

A gain is an upper bound, and the true one is often far smaller. A change speeds up more than the
ops that call for it: a larger batch also shares every small op, and fusing also removes the code
between ops. So a bound takes in all that the change can reach, and the error of sampled bricks.
Wasted work comes first: most of it raises the floor, so a roofline calls it healthy.
"""

from collections.abc import Callable, Iterable, Iterator
from math import hypot
from typing import NamedTuple

from otel_opscope.data.profile import HALF_DTYPES, Aggregates
from otel_opscope.data.rows import BrickRow
from otel_opscope.ops.roofline import starved_bottleneck
from otel_opscope.report.layout import duration, listed, percent, significant
from otel_opscope.report.losses import CONV, PRODUCTS, Loss, Section

_MATRICES = PRODUCTS | {CONV}
_ATTENTION = frozenset({"FusedAttention", "AttentionScore", "AttentionSoftmax", "AttentionOutput"})
# Masks are made, and heads repeated, in the last two.
_ROUND_ATTENTION = _ATTENTION | {"KvCache", "AttentionGlue", "Unattributed"}
_NARROW_DTYPES = ("int", "uint", "qint", "quint", "float8", "float4", "fp8", "fp4")
# Advice is given where the ops that it concerns take this share of a step.
_LARGE_SHARE, _SMALL_SHARE = 0.2, 0.05
_SMALL_BATCH, _LONG_CONTEXT = 16, 256
# An op is small if one call's floor and time are under these. Many are this many a step.
_SMALL_FLOOR_NS, _SMALL_TIME_NS, _MANY_CALLS = 50_000, 2_000_000, 10
_FAR_FROM_FLOOR = 0.25
# A dtype is slow if its products take this many times their floor in float32.
_SLOW_DTYPE = 2.5
_ALREADY_FUSING = ("llama.cpp", "ONNX Runtime")


class Advice(NamedTuple):
    """One suggestion for one section, with the figures that call for it."""

    topic: str
    action: str
    reason: str
    gain_ns: float | None
    """The most that it could take off the section's time; None where timings cannot tell."""
    is_waste: bool = False
    by_bricks: bool = False
    """Whether the gain comes from bricks, which may be those of the detailed steps alone."""


def advise(profile: Aggregates, section: Section) -> list[Advice]:
    """What to try: wasted work first, then by gain. Gains overlap, so they do not add up."""
    noted = {each.what for each in profile.close_up.waste if each.model == section.model}
    scope = section.model, section.kind
    rows = [r for r in profile.bricks if (r.model, r.step) == scope and r.name in _MATRICES]
    found = [*_wasted(section, noted, rows), *_padding(section), *_idle_gpu(section)]
    found += [*_slow_dtype(profile, section, rows), *_long_context(section), *_fuse(section)]
    if _is_memory_bound(section) and not {"no_cache", "slow_dtype"} & {x.topic for x in found}:
        if "beam_search" not in noted:  # its sequences are one request's beams
            found += _batch(section)
        if "quantised" not in noted and not any(r.dtype.startswith(_NARROW_DTYPES) for r in rows):
            found += _quantise(section)
    return sorted(found, key=lambda each: (not each.is_waste, -(gain_share(section, each) or 0)))


def gain_share(section: Section, advice: Advice) -> float | None:
    if advice.gain_ns is None:
        return None
    return min(1, advice.gain_ns / (_measured(section, advice).time_ns or 1))


def gain_text(section: Section, advice: Advice) -> str:
    if (share := gain_share(section, advice)) is None:
        return "these timings cannot tell how much it would gain"
    measured = _measured(section, advice)
    count, unit = measured.unit
    where = "" if measured is section else " in the detailed steps"
    gain = duration(share * measured.time_ns / count)
    return f"saves at most {gain} {unit}{where} ({percent(share, 1)})"


def _measured(section: Section, advice: Advice) -> Section:
    """The section whose time the advice's gain is a part of."""
    return section.timed if advice.by_bricks else section


def _bricks(section: Section, wanted: Callable[[Loss], object]) -> list[Loss]:
    return [loss for loss in section.timed.main_bricks if wanted(loss)]


def _time_ns(losses: Iterable[Loss]) -> float:
    return sum(loss.time_ns for loss in losses)


def _least_ns(losses: Iterable[Loss]) -> float:
    """The least that these bricks could take: their floors, or their times if those are less."""
    return sum(min(loss.floor_ns or 0, loss.time_ns) for loss in losses)


def _share(section: Section, ns: float) -> float:
    return ns / (section.timed.time_ns or 1)


def _reach_ns(section: Section, wanted: Callable[[Loss], object]) -> float | None:
    """The most time that these bricks may have. None if too few steps were detailed to tell."""
    timed, found = section.timed, _bricks(section, wanted)
    errors = [loss.share_error for loss in found if loss.share_error is not None]
    if not found or (timed is section and section.is_estimate and not errors):
        return None
    return _time_ns(found) + hypot(*errors) * _time_ns(timed.main_bricks) + timed.unexplained_ns


def _batch_size(section: Section) -> float | None:
    steps = section.steps
    return steps.sequences / steps.count if steps and steps.sequences else None


def _context(section: Section) -> float | None:
    """The mean context of one sequence, in tokens."""
    steps = section.steps
    if not (steps and steps.context_tokens):
        return None
    return steps.context_tokens / (steps.sequences or steps.count)


def _is_memory_bound(section: Section) -> bool:
    """Whether reading the weights takes much of the time, at a batch that could be larger."""
    if (_batch_size(section) or 1) > _SMALL_BATCH:
        return False
    if products := _bricks(section, lambda x: x.name in PRODUCTS and x.floor_ns and x.flops):
        reading = [loss for loss in products if loss.bottleneck == "memory"]
        if any(loss.bottleneck != "unknown" for loss in products):
            # One core's real products may reach only a fifth of its peak bandwidth.
            is_most = _share(section, _time_ns(reading)) >= 1 / 2
            return _share(section, _least_ns(reading)) >= _LARGE_SHARE / (2 if is_most else 1)
    # With no compute roof, only a decode step is sure to be on the memory side.
    allowed = section.allowed
    if not (allowed and allowed.of_peak_bytes and section.steps and section.steps.floor_ns):
        return False
    computing = allowed.of_peak_flops or (0 if section.kind == "decode" else 1)
    is_short = (_context(section) or 0) < _LONG_CONTEXT or products  # or it may be the cache
    return bool(is_short) and allowed.of_peak_bytes >= max(_LARGE_SHARE, 2 * computing)


def _batch(section: Section) -> Iterator[Advice]:
    """A larger batch can save all but the time of the FLOPs at their peak."""
    batch, allowed = _batch_size(section), section.allowed
    size = f" at a batch of {significant(batch).removesuffix('.00')}" if batch else ""
    computing = allowed and allowed.of_peak_flops
    yield Advice(
        "batch",
        "Batch more sequences",
        f"The steps are memory-bound{size}. A larger batch shares each read of the weights, "
        "and each call of a small op.",
        section.time_ns * (1 - computing) if computing and computing < 1 else None,
    )


def _quantise(section: Section) -> Iterator[Advice]:
    yield Advice(
        "quantise",
        "Quantise the weights",
        "The products wait for their weights, and narrower ones are read sooner.",
        _reach_ns(section, lambda loss: loss.name in PRODUCTS),
        by_bricks=True,
    )


def _slow_dtype(profile: Aggregates, section: Section, rows: list[BrickRow]) -> Iterator[Advice]:
    """Finds 16-bit products on a CPU that has no instructions for them, and converts each value."""
    peaks = {each.dtype: each for each in profile.peaks if each.device == "cpu"}
    if not ((wide := peaks.get("float32")) and wide.flops_per_second and wide.bytes_per_second):
        return
    for dtype in HALF_DTYPES:
        own = [row for row in rows if (row.device, row.dtype) == ("cpu", dtype) and row.costed_ns]
        computing_ns = sum(row.flops or 0 for row in own) * 1e9 / wide.flops_per_second
        moving_ns = sum(2 * (row.bytes or 0) for row in own) * 1e9 / wide.bytes_per_second
        floor_ns = max(computing_ns, moving_ns)
        ns = sum(row.costed_ns for row in own)
        peak = peaks[dtype].flops_per_second if dtype in peaks else None
        if (steps := section.steps) and 0 < steps.first_steps < steps.represented:
            warm_ns = ns - sum(row.first.total_ns for row in own)
            ns = warm_ns * steps.represented // (steps.represented - steps.first_steps)
        elif steps and steps.first_steps and not peak:  # a cold step is slow in any dtype
            continue
        is_large = floor_ns > _SMALL_FLOOR_NS * sum(row.count for row in own)
        if not is_large or ns < _SLOW_DTYPE * floor_ns or 1.5 * (peak or 0) > wide.flops_per_second:
            continue
        if peak:
            why = f"This CPU's float32 peak is {wide.flops_per_second / peak:.1f} times as high."
        else:
            why = f"This CPU may have no instructions for {dtype}; `opscope peaks` would tell."
        timed = section.timed
        flops = sum(loss.flops or 0 for loss in timed.main_bricks if loss.name in _MATRICES)
        yield Advice(
            "slow_dtype",
            "Load the weights as float32",
            f"The {dtype} products take {ns / floor_ns:.1f} times their floor in float32. {why}",
            max(0, timed.time_ns - flops * 1e9 / wide.flops_per_second),
            is_waste=True,
            by_bricks=True,
        )


def _padding(section: Section) -> Iterator[Advice]:
    if (share := (section.steps and section.steps.padding_share) or 0) >= _LARGE_SHARE:
        yield Advice(
            "padding",
            "Batch inputs of like length, and pad only to the longest",
            f"{share:.0%} of the positions that the model computes are padding.",
            section.time_ns * (1 - (1 - share) ** 2),  # attention grows with the square
            is_waste=True,
        )


_IDLE_CAUSES = {
    "encode": "Steps are encode-bound: the GPU idles for {} of the time while the host issues ops.",
    "host": "Steps are host-bound: the GPU idles for {} of the time, mostly between launches.",
}


def _replays_graphs(section: Section) -> bool:
    thunks = section.timed.thunks
    return any("GraphLaunch" in thunk.name for thunk in thunks)


def _idle_gpu(section: Section) -> Iterator[Advice]:
    gpu, gap = section.gpu, section.gap
    if not (gpu and gap and gpu.gap_ns):
        return
    busy_ns, thunk_ns = gpu.gpu_wall_ns - gpu.gap_ns, round(section.gpu_thunk_ns)
    if cause := starved_bottleneck(gpu.gpu_wall_ns, busy_ns, thunk_ns):
        action = "Capture the step as a graph"
        if _replays_graphs(section):
            action = "Move the host's work off the step, or into its graphs"
        reason = _IDLE_CAUSES[cause].format(f"{gap.time_ns / (section.time_ns or 1):.0%}")
        yield Advice(cause, action, reason, gap.time_ns)


def _fuse(section: Section) -> Iterator[Advice]:
    """Finds many small ops far from their roof. Fusing can save all but the products' floors."""
    timed = section.timed
    is_fused = any(loss.name.startswith("triton_") for loss in timed.main_bricks)
    steps = section.steps
    # Those engines give their users no way to fuse more.
    if is_fused or (steps and (steps.compiled or steps.engine in _ALREADY_FUSING)):
        return
    small = [
        loss
        for loss in timed.main_bricks
        if loss.name not in _MATRICES | _ATTENTION
        and loss.floor_ns is not None
        and loss.floor_ns < min(_FAR_FROM_FLOOR * loss.floored_ns, _SMALL_FLOOR_NS * loss.calls)
        and loss.time_ns < _SMALL_TIME_NS * loss.calls
    ]
    lost_ns = sum(loss.lost_ns or 0 for loss in small)
    calls = sum(loss.calls for loss in small) / ((timed.steps and timed.steps.count) or 1)
    if calls >= _MANY_CALLS and _share(section, lost_ns) >= _SMALL_SHARE:
        floored_ns = sum(loss.floored_ns for loss in small)
        names = listed([loss.name for loss in small])
        matrices = _bricks(section, lambda loss: loss.name in _MATRICES)
        yield Advice(
            "fuse",
            "Fuse the small ops, as torch.compile does",
            f"{calls:,.0f} calls{' a step' if timed.steps else ''} of {names} "
            f"run at {percent(floored_ns - lost_ns, floored_ns)} of their roof.",
            timed.time_ns - _least_ns(matrices),
            by_bricks=True,
        )


def _long_context(section: Section) -> Iterator[Advice]:
    ns = _time_ns(_bricks(section, lambda x: x.name in _ATTENTION or x.name == "KvCache"))
    context = _context(section)
    if context and context >= _LONG_CONTEXT and _share(section, ns) >= _LARGE_SHARE:
        yield Advice(
            "context",
            "Shorten the context, or use a sliding window or a quantised cache",
            f"Attention and its cache take {_share(section, ns):.0%} of the time at a mean context "
            f"of {context:,.0f} tokens, and grow with it.",
            _attention_ns(section),
            by_bricks=True,
        )


def _attention_ns(section: Section) -> float | None:
    return _reach_ns(section, lambda loss: loss.name in _ROUND_ATTENTION)


def _adapter_ns(section: Section) -> float | None:
    """The time of an adapter and the other small ops, which it slows by cooling the caches."""
    return _reach_ns(section, lambda loss: loss.name not in _MATRICES)


def _device_ns(section: Section) -> float | None:
    return _time_ns(section.timed.bricks.get("device", ())) or None


def _other_beams_ns(section: Section) -> float | None:
    """The time beyond one beam's share of the floor, as sorting beams and caches takes time too."""
    beams = _batch_size(section) or 1
    return section.time_ns - min(section.allowed_ns or 0, section.time_ns) / beams


def _recomputed_ns(section: Section) -> float | None:
    """The time that a cache would save, as a step would then work on one token a sequence."""
    context = _context(section)
    return section.time_ns * (1 - 1 / context) if context and context > 1 else None


# These concern decode steps only, and their gains need no bricks.
_OF_DECODING = {"no_cache", "beam_search"}
_WASTE: dict[str, tuple[str, str, Callable[[Section], float | None]]] = {
    "unmerged_adapter": (
        "Merge the adapter into the weights",
        "An unmerged adapter adds two products to each layer that it adapts.",
        _adapter_ns,
    ),
    "fp32_on_gpu": (
        "Load the weights as bfloat16 or float16",
        "fp32 weights on a GPU move twice the bytes, and have a far lower compute roof.",
        _device_ns,
    ),
    "no_cache": (
        "Turn the key-value cache on, with use_cache=True",
        "The cache is disabled, so each step works through its whole context again.",
        _recomputed_ns,
    ),
    "eager_attention": (
        'Load the model with attn_implementation="sdpa"',
        "Eager attention writes out every score, which a fused kernel never stores.",
        _attention_ns,
    ),
    "beam_search": (
        "Use fewer beams, if the answers stay good enough",
        "Beam search works out several sequences for each that it returns.",
        _other_beams_ns,
    ),
    "gradients": (
        "Run under torch.inference_mode(), unless you are training",
        "Gradients are on, so each op keeps its inputs and records a graph.",
        lambda _: None,
    ),
}


def _wasted(section: Section, noted: set[str], rows: list[BrickRow]) -> Iterator[Advice]:
    """Advice on the waste that instrumentation noticed, or that any source's bricks give away."""
    found = set(noted) if section.kind == "decode" else noted - _OF_DECODING
    if _bricks(section, lambda loss: loss.name == "Adapter" and loss.flops):
        found.add("unmerged_adapter")
    on_device = [row for row in rows if row.clock == "device"]
    wide_ns = sum(row.total_ns for row in on_device if row.dtype == "float32")
    if 2 * wide_ns > sum(row.total_ns for row in on_device):
        found.add("fp32_on_gpu")
    for topic, (action, reason, gain_ns) in _WASTE.items():
        if topic in found and (section.steps or section.main_bricks):
            yield Advice(topic, action, reason, gain_ns(section), True, topic not in _OF_DECODING)
