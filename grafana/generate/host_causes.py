"""The time that the host takes from steps, by the names that `opscope why` gives its causes."""

from .figures import STEP_DURATION, Window
from .promql import REPLICA, first_of, labelled, positive, total, within_replicas

_HOST, _OTHERS = "opscope_host_seconds_total", "opscope_host_other_threads_seconds_total"
_WAITING = 'state="waiting_for_cpu"'


def time_a_step(window: Window) -> str:
    """Each `cause`'s time a step. The evidence is a process's, so all of its steps share it."""

    def rate(name: str, *matchers: str) -> str:
        offset = " offset $baseline" * window.earlier
        return total(REPLICA, f"rate({name}{within_replicas(*matchers)}[$window]{offset})")

    between, gc = rate("opscope_between_steps_seconds_total"), rate(_HOST, 'state="gc"')
    throttled = rate(_HOST, 'state="throttled"')
    waits = _of_both("max", rate(_HOST, _WAITING), rate(_OTHERS, _WAITING))
    # A throttled thread waits for a core too, and a collection holds the GIL.
    waiting = _less(waits, throttled)
    threads, cores = (rate(f"opscope_host_{each}_seconds_total") for each in ("op_thread", "core"))
    crowded = f"({threads} > {cores})"
    on_cores = rate(_HOST, 'state=~"running|waiting_for_cpu"')
    off_cores = f"({rate(f'{STEP_DURATION}_sum')} - {on_cores})"
    causes = {
        "cpu_throttled": throttled,
        "threads": first_of(f"{waiting} and {crowded}", f"0 * {waiting}"),
        "cpu_contention": _of_both(
            "sum",
            first_of(f"{waiting} unless {crowded}", f"0 * {waiting}"),
            rate("opscope_host_stolen_seconds_total"),
        ),
        "gc": gc,
        "gil": _less(_of_both("min", off_cores, rate(_OTHERS, 'threads="python"')), gc),
        "between_steps": between,
    }
    seconds = " or ".join(labelled(f"sum({each})", "cause", name) for name, each in causes.items())
    steps = f"sum({rate(f'{STEP_DURATION}_count')})"
    return f"(({seconds}) / on () group_left () {positive(steps)})"


def _of_both(operation: str, first: str, second: str) -> str:
    """Combines two series for each replica. One that has only either of them keeps that."""
    return f"{operation} by ({REPLICA}) ({first} or {labelled(second, 'part', 'second')})"


def _less(whole: str, part: str) -> str:
    return f"clamp_min({_of_both('sum', whole, f'(-{part})')}, 0)"
