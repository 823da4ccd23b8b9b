"""The output of `opscope shapes`: a workload's roofline as JSON figures, and as text."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from math import ceil
from typing import Any

from otel_opscope.data.profile import Peaks
from otel_opscope.data.workload import Footprint, Workload, WorkloadOp
from otel_opscope.ops.roofline import floor_ns, roofline_bottleneck
from otel_opscope.report.layout import (
    duration,
    percent,
    plural,
    printable,
    scaled,
    significant,
    table,
)

Figures = dict[str, Any]
DEFAULT_RIDGE, _HOTTEST = 10.0, 10
_ADVICE = {
    "compute": "fuse epilogues, and tile for the cache",
    "memory": "fuse ops, to move fewer bytes",
}


def figures(workload: Workload, peaks: Peaks | None, faster: Mapping[str, float]) -> Figures:
    """A workload's sums and floors. `faster` has the FLOP/s of dtypes narrower than the peaks'."""
    roofs = (peaks.flops_per_second, peaks.bytes_per_second) if peaks else (None, None)
    ridge = roofs[0] / roofs[1] if roofs[0] and roofs[1] else DEFAULT_RIDGE

    def load(op: WorkloadOp) -> int:
        """The FLOPs in the peaks' dtype that take as long as its own."""
        speed = faster[op.dtype] / roofs[0] if roofs[0] and op.dtype in faster else 1
        return round((op.flops or 0) / speed)

    def sums(ops: Sequence[WorkloadOp]) -> Figures:
        costed = [op for op in ops if op.flops is not None]
        flops = sum(op.flops or 0 for op in costed) if costed else None
        moved = sum(op.bytes or 0 for op in costed) if costed else None
        floors = [floor_ns(load(op), op.bytes, *roofs) for op in costed]
        is_partial = any(op.is_partial for op in ops)
        has_floor = floors and None not in floors and not is_partial
        side = roofline_bottleneck(sum(map(load, costed)), None if is_partial else moved, ridge, 1)
        return {
            "count": len(ops),
            "flops": flops,
            "bytes": moved,
            "intensity": flops / moved if flops is not None and moved and not is_partial else None,
            "bottleneck": side,
            "floor_ns": sum(filter(None, floors)) if has_floor else None,
            "partial": is_partial,
        }

    by_name, sides = defaultdict(list), Counter[str]()
    for op in workload.ops:
        by_name[op.name].append(op)
        side = roofline_bottleneck(load(op), None if op.is_partial else op.bytes, ridge, 1)
        sides[side] += op.flops or 0
    bricks = [{"name": name, **sums(ops)} for name, ops in by_name.items()]
    whole = sums(workload.ops)
    floor, tokens = whole["floor_ns"], workload.tokens
    return {
        "name": workload.name,
        "total_flops": whole["flops"],
        "total_bytes": whole["bytes"],
        "partial": whole["partial"],
        "uncosted": [row["name"] for row in bricks if row["partial"]],
        "intensity": whole["intensity"],
        "ridge": ridge,
        "bottleneck": whole["bottleneck"],
        "compute_bound_flops": sides["compute"],
        "memory_bound_flops": sides["memory"],
        "floor_ns": floor,
        "tokens": tokens,
        "best_tokens_per_second": tokens * 1e9 / floor if tokens and floor else None,
        "bricks": sorted(bricks, key=lambda row: (-(row["floor_ns"] or 0), -(row["flops"] or 0))),
        "gemms": _gemms(workload.ops),
    }


def _gemms(ops: Sequence[WorkloadOp]) -> list[Figures]:
    calls, flops = Counter[tuple[int, ...]](), Counter[tuple[int, ...]]()
    for gemm in (gemm for op in ops for gemm in op.gemms):
        calls[gemm[:3]] += gemm.calls
        flops[gemm[:3]] += gemm.flops
    return [
        {**dict(zip("mkn", shape, strict=True)), "count": calls[shape], "flops": total}
        for shape, total in flops.most_common()
    ]


def shapes_lines(found: Figures) -> list[str]:
    flops, moved = found["total_flops"] or 0, found["total_bytes"] or 0
    totals = f"{significant(flops / 1e9)} GFLOP, {significant(moved / 1e6)} MB"
    if found["partial"]:
        lines = [
            f"{found['name']}: at least {totals}",
            printable(
                f"This sum is partial: the cost of {', '.join(found['uncosted'])} is not known."
            ),
        ]
    else:
        ratios = (
            f"{significant(found['intensity'])} FLOP/byte (ridge {significant(found['ridge'])})"
        )
        lines = [printable(f"{found['name']}: {totals}, {ratios}")]
    if rate := found["best_tokens_per_second"]:
        step = f"{duration(found['floor_ns'])} a step, {found['bottleneck']}-bound"
        lines.append(f"At best {significant(rate)} tok/s, in {step}")
    sides = [
        (f"{side}-bound", percent(found[f"{side}_bound_flops"], flops), advice)
        for side, advice in _ADVICE.items()
    ]
    bricks = [
        (
            row["name"] + " (partial)" * row["partial"],
            *(f"{row['count']:,}", scaled(row["flops"]), scaled(row["bytes"], "B")),
            *(significant(row["intensity"]), row["bottleneck"], duration(row["floor_ns"])),
        )
        for row in found["bricks"]
    ]
    gemm_flops = sum(row["flops"] for row in found["gemms"])
    gemms = [
        (
            *("{m}x{k}x{n}".format(**row), f"{row['count']:,}"),
            *(percent(row["flops"], gemm_flops), significant(row["flops"] / 1e9)),
        )
        for row in found["gemms"][:_HOTTEST]
    ]
    header = ("brick", "calls", "FLOPs", "bytes", "FLOP/byte", "bottleneck", "floor")
    return [
        *(*lines, ""),
        *(*table(("roofline", "of FLOPs", "what helps"), sides, left=(0, 2)), ""),
        *(*table(header, bricks, left=(0, 5)), ""),
        "Hot GEMM shapes, the candidates for tuned kernels",
        *table(("MxKxN", "count", "share", "GFLOP"), gemms),
    ]


def memory_figures(footprint: Footprint, memory_bytes: int | None) -> Figures:
    weights, cache = footprint.weight_bytes, footprint.cache_bytes
    fits = None
    if memory_bytes is not None and weights is not None and cache is not None:
        fits = weights + cache <= memory_bytes
        fits = None if fits and footprint.language_part_only else fits
    return {**asdict(footprint), "memory_bytes": memory_bytes, "fits": fits}


def memory_lines(found: Figures, batch: int) -> list[str]:
    """Says whether a model fits a device, in GiB, as devices report their memory."""

    def size(count: int | None) -> str:
        if count is None:
            return "an unknown size"
        unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB")
        return f"{significant(count / unit)} {name}"

    def listed(parameters: Mapping[str, int]) -> str:
        return ", ".join(f"{name} ({scaled(count)})" for name, count in parameters.items())

    weights, cache, memory = found["weight_bytes"], found["cache_bytes"], found["memory_bytes"]
    lines = [f"Parameters: {scaled(found['parameters'])}"]
    if (active := found["active_parameters"]) not in (None, found["parameters"]):
        lines[0] += f", of which a token uses {scaled(active)}"
        if tables := found["table_parameters"]:
            lines[0] += f", or {scaled(active - tables)} without the embedding table"
    if found["language_part_only"]:
        lines.append("That is its language part alone: transformers cannot build the rest here.")
    if found["not_run"]:
        lines.append(
            f"Text does not go through these, so no step counts them: {listed(found['not_run'])}"
        )
    lines.append(f"Weights: {size(weights)}, as {listed(found['formats'])}")
    if cache != 0:
        lines.append(f"Cache: {size(cache)}")
    if found["fits"]:
        room = (
            f", with room for {plural((memory - weights) * batch // cache, 'such sequence')}"
            if cache
            else ""
        )
        lines.append(f"It fits the device's {size(memory)}{room}, before activations.")
    elif found["fits"] is not None:
        needed = ceil((weights + cache) / memory)
        lines.append(f"It does not fit the device's {size(memory)}: it needs {needed:,} at least.")
        lines.append("The figures below are for one device that had the room.")
    return list(map(printable, lines))
