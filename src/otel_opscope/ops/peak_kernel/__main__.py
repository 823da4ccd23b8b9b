"""Prints a line of threads, FLOP/s and bytes/s for all the threads, and another for one.

Its arguments are the threads, the most bytes to use, the least share of its cores' time that a turn
must get to count, and the seconds to wait for such a turn. It imports little, as a command waits.
"""

import itertools
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from otel_opscope.ops.peak_kernel import _kernel

# The figures take short turns. A hypervisor may hold a core back, or put two of ours on one of its
# own, for long enough to spoil any single stretch.
_SECONDS, _ARITHMETIC_TURN_SECONDS, _MEMORY_TURN_SECONDS = 0.55, 0.02, 0.035
_TOUCH_SECONDS = 0.04
_HUGE_PAGE_BYTES = 2 << 20
NO_MEMORY = memoryview(bytearray())
Result = TypeVar("Result")


def _on_threads(count: int, job: Callable[[int], Result]) -> list[Result]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    results: dict[int, Result] = {}

    def run(index: int) -> None:
        # A core each, near its own memory. With cores to spare, the scheduler knows the idle ones.
        if 1 < count == len(cores):
            os.sched_setaffinity(0, [cores[index]])
        results[index] = job(index)

    threads = [threading.Thread(target=run, args=(each,), daemon=True) for each in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[index] for index in range(count)]


def take_turn(instruction_set: str, parts: list[memoryview], seconds: float) -> tuple[float, float]:
    """Runs a thread on each part. Returns their best trial's rate, and their share of the cores."""
    _kernel.form_team(len(parts), seconds)
    found = _on_threads(len(parts), lambda index: _kernel.work(instruction_set, parts[index]))
    trials = zip(*(memoryview(rates).cast("d") for _, rates in found), strict=True)
    return max(map(sum, trials)), sum(share for share, _ in found) / len(parts)


def touched_part(most_bytes: int) -> memoryview:
    memory = mmap.mmap(-1, most_bytes // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[: _kernel.touch(memoryview(memory), _TOUCH_SECONDS)]


def _fail(failure: threading.ExceptHookArgs) -> None:
    """Ends the process when a thread fails, since its team would wait for it for ever."""
    print(failure.exc_value, file=sys.stderr, flush=True)
    os._exit(1)


def main(cores: int, most_bytes: int, least_share: float, patience_seconds: float) -> None:
    threading.excepthook = _fail
    start, widest = time.monotonic(), _kernel.instruction_sets()[0]
    counts = sorted({1, cores}, reverse=True)
    memory = _on_threads(cores, lambda _: touched_part(most_bytes // cores))
    kinds = {
        "flops": ([NO_MEMORY] * cores, _ARITHMETIC_TURN_SECONDS),
        "bytes": (memory, _MEMORY_TURN_SECONDS),
    }
    best = dict.fromkeys(itertools.product(counts, kinds), 0.0)
    worst_share = 1.0
    for threads, kind in itertools.cycle(best):
        parts, seconds = kinds[kind]
        rate, share = take_turn(widest, parts[:threads], seconds)
        if share >= least_share:
            best[threads, kind] = max(rate, best[threads, kind])
        worst_share, elapsed = min(share, worst_share), time.monotonic() - start
        if elapsed >= _SECONDS and all(best.values()):
            break
        has_had_all_cores = any(best[cores, each] for each in kinds)
        if elapsed > patience_seconds + (_SECONDS if has_had_all_cores else 0):
            sys.exit(f"the machine is busy: we got as little as {worst_share:.0%} of the cores")
    for threads in counts:
        print(threads, *(max(best[threads, kind], best[1, kind]) for kind in kinds))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), float(sys.argv[4]))
