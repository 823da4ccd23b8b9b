"""The child program in which `opscope peaks` measures with torch. It prints its result as JSON.

A peak is the best rate that any kernel reached. The arguments are the usable cores, the most bytes
to use, and the least share of the cores' time below which the machine counts as busy.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from otel_opscope.data.profile import MEASURABLE_DTYPES
from otel_opscope.ops import allowance, scheduling

_SIDES = (256, 512, 1024, 2048, 4096)
_ROW_FLOATS = 4096
_BYTES_A_CELL = 32  # two operands, their copies in another layout, and the product
_TRIAL_SECONDS = 0.15


def _best_seconds(kernel: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TRIAL_SECONDS:
        start = time.perf_counter()
        kernel()
        times.append(time.perf_counter() - start)
    return min(times)


def flops_per_second(dtype: str, most_bytes: int) -> float:
    best = 0.0
    for side in _SIDES:
        flops = 2 * side**3
        is_slow = best and flops / best > 2 * _TRIAL_SECONDS  # an emulated dtype would take minutes
        if is_slow or (best and _BYTES_A_CELL * side**2 > most_bytes):
            break
        left, right = (torch.rand(side, side).to(getattr(torch, dtype)) for _ in range(2))
        best = max(best, flops / _best_seconds(partial(torch.nn.functional.linear, left, right)))
        if dtype == "float32" and torch.backends.mkldnn.is_available():
            # On some processors oneDNN, which convolutions use, is far ahead of the BLAS.
            blocked = partial(torch.nn.functional.linear, left.to_mkldnn(), right.to_mkldnn())
            best = max(best, flops / _best_seconds(blocked))
    return best


def bytes_per_second(most_bytes: int) -> float:
    data = torch.ones(most_bytes // (8 * _ROW_FLOATS) * 2, _ROW_FLOATS)
    source, target = data.chunk(2)
    kernels = (
        data.sum,
        partial(torch.nn.functional.linear, data[:1], data),
        partial(torch.dot, source.view(-1), target.view(-1)),
        partial(target.copy_, source),
    )
    return float(data.nbytes / min(map(_best_seconds, kernels)))


def _ran_and_waited() -> tuple[int, int]:
    """Our threads' time on a core, and in the queue for one. Only Linux says."""
    times = list(filter(None, map(scheduling.running_and_waiting_ns, allowance.thread_ids())))
    return sum(ran for ran, _ in times), sum(waited for _, waited in times)


def _rates(threads: int, most_bytes: int, least_share: float) -> list[float]:
    """The bandwidth, then each dtype's FLOP/s."""
    torch.set_num_threads(threads)
    before = _ran_and_waited()
    rates = [
        bytes_per_second(most_bytes),
        *(flops_per_second(d, most_bytes) for d in MEASURABLE_DTYPES),
    ]
    ran, waited = (now - then for now, then in zip(_ran_and_waited(), before, strict=True))
    if ran > 0 and (share := ran / (ran + waited)) < least_share:
        sys.exit(f"the machine is busy: the measurement got {share:.0%} of its cores' time")
    return rates


def main(cores: int, most_bytes: int, least_share: float) -> None:
    # torch's own choice leaves out hyper-threads, and may be faster than all of them.
    counts = sorted({1, min(torch.get_num_threads(), cores), cores})
    rates = {threads: _rates(threads, most_bytes, least_share) for threads in counts}
    best = {cores: [max(each) for each in zip(*rates.values(), strict=True)], 1: rates[1]}
    peaks = [
        (n, moved, dict(zip(MEASURABLE_DTYPES, flops, strict=True)))
        for n, (moved, *flops) in best.items()
    ]
    names = {torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    print(json.dumps({"peaks": peaks, "accelerators": sorted(names)}))


if __name__ == "__main__":
    with torch.inference_mode():
        main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
