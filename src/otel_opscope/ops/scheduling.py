"""What Linux says of how this process was scheduled. Elsewhere, each of these is unknown."""

import os
import re
import sys
import time
from functools import lru_cache
from pathlib import Path

from otel_opscope.ops import allowance

_THROTTLED = re.compile(rb"^throttled_(usec|time) (\d+)", re.M)  # cgroup version 2, and 1
_STEAL_COLUMN, _IDLE_COLUMNS = 7, slice(3, 5)


def running_ns(thread: int) -> int | None:
    """A thread's processor time, or None once it has ended. It never gives up the GIL."""
    try:
        # The clock that `pthread_getcpuclockid` gives, which needs a pthread's handle.
        return time.clock_gettime_ns(~thread << 3 | 6) if sys.platform == "linux" else None
    except OSError:
        return None


def waiting_ns(thread: int) -> int | None:
    times = running_and_waiting_ns(thread)
    return times[1] if times else None


def running_and_waiting_ns(thread: int, process: int | str = "self") -> tuple[int, int] | None:
    """A thread's time on a core, and in the queue for one. None if the kernel keeps no count."""
    words = _head(f"/proc/{process}/task/{thread}/schedstat").split()
    # Such a kernel gives zeros, or no file.
    return (int(words[0]), int(words[1])) if len(words) == 3 and words[2] != b"0" else None


def throttled_ns() -> dict[str, int]:
    """The time that each cgroup above us was held back by its own quota, by its file."""
    files = _cpu_stat_files(allowance.PROC, _head(f"{allowance.PROC}/self/cgroup"))
    found = ((file, _THROTTLED.search(_head(file))) for file in files)
    return {file: int(m[2]) * (1000 if m[1] == b"usec" else 1) for file, m in found if m}


@lru_cache(1)
def _cpu_stat_files(proc: Path, groups: bytes) -> list[str]:
    """Each cgroup's `cpu.stat`. The arguments only tell the cache when to look again."""
    return [str(folder / "cpu.stat") for folder in allowance.cgroup_folders("cpu")]


def stolen_and_busy_ticks() -> tuple[int, int] | None:
    """The whole machine's time that a hypervisor withheld, and that which was used."""
    ticks = [int(word) for word in _head(f"{allowance.PROC}/stat").partition(b"\n")[0].split()[1:]]
    if len(ticks) <= _STEAL_COLUMN:
        return None
    return ticks[_STEAL_COLUMN], sum(ticks[:_STEAL_COLUMN]) - sum(ticks[_IDLE_COLUMNS])


def _head(path: str) -> bytes:
    """Reads a file's start in three system calls. `open` makes seven, and each gives up the GIL."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
