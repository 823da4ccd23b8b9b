"""How many cores and threads, and how much memory, this process may use."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

PROC = Path("/proc")
pool_sizes: set[int] = set()
"""Where an engine's library has thread pools of its own, the engine adds their sizes."""
# A cgroup's files in version 2, then in version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def thread_ids() -> set[int]:
    try:
        return set(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return set()


def core_count(threads: Iterable[int]) -> int:
    """How many cores any of these threads may run on."""
    cores: set[int] = set()
    for thread in threads if hasattr(os, "sched_getaffinity") else ():
        with contextlib.suppress(OSError):  # it has ended
            cores |= os.sched_getaffinity(thread)
    return len(cores)


def affinity_cores() -> int:
    """How many cores the process may run on. OpenMP may bind each thread to a single one."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    own = core_count([0])
    return own if own == os.cpu_count() else core_count([0, *thread_ids()])


def quota_cores() -> float:
    """The tightest CPU quota above this process. Infinite if there is none."""
    quotas = [math.inf]
    for folder in cgroup_folders("cpu"):
        for names in _QUOTA_FILES:
            with contextlib.suppress(ValueError, ZeroDivisionError):  # absent, or "max"
                quota, period = (
                    int(word) for each in names for word in _text(folder / each).split()
                )
                quotas += [quota / period] if quota > 0 else []
    return min(quotas)


def usable_cores() -> int:
    """The cores of the affinity mask, or the CPU quota rounded up if that is less."""
    return math.ceil(min(affinity_cores(), quota_cores()))


def cpu_share(threads: int) -> float:
    """The share of the time that the quota lets each of that many threads run."""
    return min(1.0, quota_cores() / threads)


def op_threads() -> int:
    """How many threads an op of the calling thread is given, which may exceed the cores."""
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    if count or pool_sizes:
        return max((int(count()) if count else 0, *pool_sizes))
    stated = re.match(r"\s*([1-9]\d{0,5})", os.environ.get("OMP_NUM_THREADS", ""))
    return int(stated[1]) if stated else os.cpu_count() or 1


def free_bytes() -> float:
    """The least that the machine or any cgroup above us has left. Infinite if none says."""
    free = [1024 * _field(PROC / "meminfo", "MemAvailable:", math.inf)]
    for folder in cgroup_folders("memory"):
        for limit, used, reclaimable in _MEMORY_FILES:
            with contextlib.suppress(ValueError):  # absent, or "max"
                left = int(_text(folder / limit)) - int(_text(folder / used))
                free.append(left + _field(folder / "memory.stat", reclaimable, 0))
    return max(0, min(free))


def cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version."""
    groups = re.findall(r"^\d+:([^:\n]*):(.*)$", _text(PROC / "self/cgroup"), re.M)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S* (\S+)$", _text(PROC / "self/mountinfo"), re.M
    )
    for root, mounted, is_version_2, options in mounts:
        root, mounted = (re.sub(r"\\([0-7]{3})", _unescaped, each) for each in (root, mounted))
        wanted = "" if is_version_2 else controller
        for controllers, group in groups:
            if wanted in controllers.split(",") and (is_version_2 or wanted in options.split(",")):
                # A container may be shown its own group alone, as the root of the mount.
                below = (
                    Path(group).relative_to(root) if Path(group).is_relative_to(root) else Path()
                )
                yield from (mounted / each for each in (below, *below.parents))


def _unescaped(octal: re.Match[str]) -> str:
    return chr(int(octal[1], 8))


def _field(path: Path, name: str, otherwise: float) -> float:
    found = re.search(rf"^{name} +(\d+)", _text(path), re.M)
    return int(found[1]) if found else otherwise


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
