"""Carries what only the front end knows of a request to the scheduler, in its time stats."""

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


def label(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Labels a new request. SGLang comes here again for each sample, with a labelled copy."""
    result = original(*args, **kwargs)
    with features.trying("arrivals"):
        given = dict(zip(("manager", "obj", "request"), args, strict=False), **kwargs)
        manager, obj, request = given["manager"], given["obj"], given.get("request")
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
    return result


def pickled_with_label(original: Any, stats: Any) -> Any:
    """Adds our label, of built-in types, which a scheduler can unpickle without our package."""
    state = original(stats)
    return {**state, LABEL: vars(stats)[LABEL]} if LABEL in vars(stats) else state


def arrival_of(request: Any) -> Arrival:
    return Arrival(*vars(request.time_stats).pop(LABEL, None) or ())
