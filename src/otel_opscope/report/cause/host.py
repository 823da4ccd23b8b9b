"""How much of a slowdown the machine and the interpreter explain.

Each kind of evidence is taken as a share of the models' time, and only its rise counts. The kinds
overlap, so each claims from what those before it have left: throttling before the run queue, and
garbage collection before the GIL.
"""

from collections.abc import Iterator

from otel_opscope.data.profile import Aggregates
from otel_opscope.report.cause.pace import LEAST_SLOWDOWN, Claim
from otel_opscope.report.layout import percent

STRETCHING = ("cpu_throttled", "cpu_contention", "threads")
"""These multiply whatever else takes time."""
_NEEDS = {
    "throttled_ns": "CPU throttling",
    "waiting_ns": "waiting for a core",
    "gc_ns": "garbage collection",
    "python_running_ns": "the GIL",
}
# More runnable threads a core than this is a crowd.
_CROWDED = 1.1
# A process that gets less than this of the CPU time that it got before has lost it to others.
_KEPT_CORES = 0.8
# Of what the GIL is to explain, this much must be sleep. A thread that only waits lacks a core.
_LEAST_ASLEEP = 0.15
# Ops give up the GIL, so a wait for it lies mostly inside the steps.
_GIL_BEYOND_STEPS = 1.5


class Shares:
    """One profile's evidence, as shares of its models' time. What is unknown counts as 0."""

    def __init__(self, profile: Aggregates) -> None:
        self._host = host = profile.host
        steps_ns = sum(row.total_ns for row in profile.steps)
        ns = max(1, steps_ns + sum(row.between_steps_ns for row in profile.models))
        self.wall_ns = profile.wall_ns or ns
        self.busy_ns = min(ns, self.wall_ns)
        self.at_once = max(1, steps_ns / self.wall_ns)
        """How many steps were open at a time, at least."""
        # The threads may also work outside steps and requests.
        ns = max(ns, (host.running_ns or 0) + (host.waiting_ns or 0))
        self.running, self.waiting, self.native_running, self.native_waiting, self.stolen = (
            (getattr(host, f"{name}_ns") or 0) / ns
            for name in ("running", "waiting", "native_running", "native_waiting", "stolen")
        )
        self.asleep = max(0, 1 - self.running - self.waiting - self.stolen)
        self.op_threads = (host.op_thread_ns or 0) / (host.watched_ns or 1)
        self.cores = (host.core_ns or 0) / (host.watched_ns or 1)
        helpers = self.native_running + self.native_waiting + self.of("python_running_ns")
        self.runnable = self.running + self.waiting + helpers
        """The threads that want a core, for each open step."""

    def of(self, name: str) -> float:
        """A whole process's evidence as a share of its busy time, since it holds up all steps."""
        return float(getattr(self._host, name) or 0) / self.busy_ns

    @property
    def cores_used(self) -> float:
        return sum(map(self.of, ("running_ns", "native_running_ns", "python_running_ns")))


def ruled_out(before: Aggregates, after: Aggregates) -> tuple[list[str], list[str]]:
    """The host's causes in words: those that both profiles have evidence of, and the others."""
    known = [
        words
        for name, words in _NEEDS.items()
        if None not in (getattr(before.host, name), getattr(after.host, name))
    ]
    return known, [words for words in _NEEDS.values() if words not in known]


def more_sleep(before: Aggregates, after: Aggregates) -> str | None:
    """Says so if the threads that run steps sleep more, as a hint where no cause is known."""
    old, new = Shares(before).asleep, Shares(after).asleep
    if None in (before.host.waiting_ns, after.host.waiting_ns) or new < old + LEAST_SLOWDOWN:
        return None
    return f"its threads sleep {_from(new, old)}, as for a disk, a lock or a device"


def fewer_cores(before: Aggregates, after: Aggregates) -> str | None:
    """Says so if an op may use fewer cores, which slows parallel ops through no fault of theirs."""
    old, new = (min(x.op_threads, x.cores or x.op_threads) for x in map(Shares, (before, after)))
    if 0 < new * (1 + LEAST_SLOWDOWN) < old:
        return f"the cores that an op may use went from {round(old, 1):g} to {round(new, 1):g}"
    return None


def host_claims(
    before: Aggregates, after: Aggregates, ns: float, extra_ns: float, extra_in_steps_ns: float
) -> Iterator[Claim]:
    """The host's parts of the `extra_ns` by which some model's `ns` has grown."""
    left_ns = extra_ns
    for kind, share, evidence in _risen(before, after, extra_in_steps_ns / ns):
        if (claimed_ns := min(share * ns, left_ns)) > 0:
            left_ns -= claimed_ns
            yield Claim(kind, claimed_ns, evidence)


def _risen(
    before: Aggregates, after: Aggregates, in_steps: float
) -> Iterator[tuple[str, float, str]]:
    """Each of the host's causes, with the share of the time that it newly takes, and why."""
    old, new = Shares(before), Shares(after)

    def rise(name: str) -> float:
        """Its growth, apart from how a steady background looks larger with less traffic."""
        if getattr(before.host, name) is None:
            return 0
        thinner = max(1, old.busy_ns / old.wall_ns * new.wall_ns / new.busy_ns)
        return max(0, new.of(name) - old.of(name) * thinner) / max(0.5, 1 - old.of(name))

    def told(name: str) -> str:
        return _from(min(1, new.of(name)), min(1, old.of(name)))

    # A cgroup counts once for each core, so its figure can be far more than the threads lost.
    lost = max(0, 1 - new.running / (old.running or 1))
    throttled, collecting = min(rise("throttled_ns"), lost), rise("gc_ns")
    yield "cpu_throttled", throttled, f"its cgroup is throttled {told('throttled_ns')}"
    yield "gc", collecting, f"collections take {told('gc_ns')}"

    gil = min(rise("python_running_ns"), 1 - new.running - throttled) - collecting
    gil = max(0, min(gil, _GIL_BEYOND_STEPS * in_steps))
    # Time asleep is compared for the same time running.
    asleep = new.asleep - old.asleep * min(1, new.running / (old.running or 1))
    if before.host.waiting_ns is None or asleep < _LEAST_ASLEEP * gil:
        gil = 0
    idle = f"the threads that run steps sleep {_from(new.asleep, old.asleep)}"
    yield "gil", gil, f"{idle}, while other Python threads run {told('python_running_ns')}"

    if before.host.waiting_ns is not None:
        # Helpers that waited before, and are idle now, must not hide the stepping threads' wait.
        held = max(_more_waiting(old, new, helpers) for helpers in (False, True))
        if kind := _who_has_the_cores(old, new):
            yield kind, held - throttled, _waiting(kind, old, new)


def _more_waiting(old: Shares, new: Shares, helpers: bool) -> float:
    """How much more of the time the threads wait for a core, for the same time running."""
    ran, runs = (x.running + x.native_running * helpers for x in (old, new))
    waited, waits = (x.waiting + x.stolen + x.native_waiting * helpers for x in (old, new))
    return waits - (waited * runs / ran if ran else 0)


def _who_has_the_cores(old: Shares, new: Shares) -> str | None:
    """The cause of a wait for cores. None where the process's other steps have them."""
    crowd, was = (x.op_threads / x.cores if x.cores else 0 for x in (new, old))
    if crowd > _CROWDED * max(1, was):
        return "threads"
    if not new.cores or new.cores_used < _KEPT_CORES * old.cores_used:
        return "cpu_contention"
    if max(crowd, new.runnable / new.cores) > _CROWDED:
        return "threads"
    is_crowded_by_steps = new.at_once * new.runnable / new.cores > _CROWDED
    return None if is_crowded_by_steps else "cpu_contention"


def _waiting(kind: str, old: Shares, new: Shares) -> str:
    if new.stolen > new.waiting + new.native_waiting:
        return f"the hypervisor withholds its cores {_from(new.stolen, old.stolen)}"
    who, now, then = "the threads that run steps", new.waiting, old.waiting
    if new.native_waiting > 2 * new.waiting and kind != "threads":
        who, now, then = "their helper threads", min(1, new.native_waiting), old.native_waiting
    waits = f"{who} wait for a core {_from(now, then)}"
    if kind != "threads":
        return waits
    threads, cores = round(max(new.op_threads, new.runnable), 1), round(new.cores, 1)
    return f"{threads:g} threads share {cores:g} core{'s' * (cores != 1)}, and {waits}"


def _from(now: float, then: float) -> str:
    return f"{percent(now, 1)} of the time (before, {percent(then, 1)})"
