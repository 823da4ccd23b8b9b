"""What only the front end knows of a request. It travels to the scheduler in its time stats."""

import time
from typing import Any, NamedTuple

from otel_opscope.engines.scheduler import Features, parent_headers

LABEL = "_opscope_arrival"
features = Features("SGLang")


class Arrival(NamedTuple):
    unix_seconds: float | None = None
    headers: dict[str, str] | None = None
    family: str | None = None
    samples: int = 1
    response_id: str | None = None


def label(original: Any, manager: Any, obj: Any, request: Any = None, **more: Any) -> None:
    """SGLang comes here again for each sample of a prompt, with a copy that has our label."""
    original(manager, obj, request, **more)
    with features.trying("arrivals"):
        is_single, samples = getattr(obj, "is_single", True), getattr(obj, "parallel_sample_num", 1)
        ids = [obj.rid] if is_single else obj.rid
        for at, id in enumerate(ids):
            part = obj if is_single else obj[at]
            # A caller may use its own object again, so only SGLang's parts of it keep a label.
            if (arrival := vars(part).get(LABEL)) is None:
                headers = parent_headers(getattr(request, "headers", None) or {})
                family = id if samples > 1 else None
                arrival = (time.time(), headers, family, samples, None if family else ids[0])
            if arrival[2]:
                vars(part)[LABEL] = arrival
            vars(manager.rid_to_state[id].time_stats)[LABEL] = arrival


def pickled_with_label(original: Any, stats: Any) -> Any:
    """As built-in types, which a scheduler can unpickle without our package."""
    state = original(stats)
    return {**state, LABEL: vars(stats)[LABEL]} if LABEL in vars(stats) else state


def arrival_of(request: Any) -> Arrival:
    return Arrival(*vars(request.time_stats).pop(LABEL, None) or ())
