"""What holds at this moment in a live process, and so has no place in a profile."""

from dataclasses import dataclass, field

from otel_opscope.data.profile import Peaks


@dataclass(frozen=True)
class Gauges:
    running_ns: dict[tuple[str, str], int]
    """The age of the oldest open step, by model and step kind."""
    requests_active: dict[str, int]
    requests_waiting: dict[str, int]
    peaks: tuple[Peaks, ...]
    uptime_ns: int
    recorder: str
    cache_used: dict[str, list[float]] = field(default_factory=dict)
    """The share of each engine's cache that is in use, by model."""
