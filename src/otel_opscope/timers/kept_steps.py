"""Keeps the latest traced steps, for reports that show single steps."""

from collections import deque

from otel_opscope.timers.steps import Step

kept: deque[Step] = deque(maxlen=1)


def keep(step: Step) -> None:
    """Hears of each finished step that deserves a trace, whether or not it gets one."""
    kept.append(step)
