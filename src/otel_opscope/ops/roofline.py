"""Floors and bottlenecks. The C recorder repeats the first two functions; tests hold them equal."""


def floor_ns(
    flops: int | None, moved: int | None, peak_flops: float | None, peak_bytes: float | None
) -> float | None:
    """The least time that the hardware could take, or None if a peak it needs is unknown.

    Bytes need a bandwidth. They then give a floor, even where their dtype has no FLOP/s.
    """
    needed = peak_bytes if moved else peak_flops if flops else peak_flops or peak_bytes
    if (flops is None and moved is None) or not needed:
        return None
    roofs = (flops, peak_flops), (moved, peak_bytes)
    return max((amount * 1e9 / peak for amount, peak in roofs if amount and peak), default=0.0)


def roofline_bottleneck(
    flops: int | None, moved: int | None, peak_flops: float | None, peak_bytes: float | None
) -> str:
    """`compute` if the FLOPs for each byte reach the ratio of the peaks, and `memory` below it."""
    if flops is None or moved is None or not (flops or moved) or not (peak_flops and peak_bytes):
        return "unknown"
    return "compute" if flops * peak_bytes >= moved * peak_flops else "memory"


def starved_bottleneck(wall_ns: int, gpu_ns: int | None, thunk_ns: int) -> str | None:
    """Why the GPU idled through most of a step or phase, or None if that is not known to be so."""
    if gpu_ns is None or 2 * gpu_ns >= wall_ns:
        return None
    return gap_bottleneck(wall_ns - gpu_ns, thunk_ns)


def gap_bottleneck(gap_ns: float, thunk_ns: float) -> str:
    """`encode` if issuing ops took most of a GPU's idle time, and otherwise `host`."""
    return "encode" if 2 * thunk_ns > gap_ns else "host"
