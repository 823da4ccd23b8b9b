"""What the two pmat files share: finding the totals, a row's timing keys, and writing numbers."""

import json
import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from otel_opscope.data.distribution import Distribution
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.text.embedded_json import matching_objects
from otel_opscope.formats.validation import checked, tidied

_Microseconds = Annotated[float, Meta(lt=1e15)]


class Timing(Struct, kw_only=True):
    """The keys that a row of either file has."""

    count: int
    total_ns: int
    avg_us: float | None = None
    # Checked only in a row with calls: in another, the minimum is the largest 64-bit number.
    min_us: Any = None
    max_us: Any = None

    def __post_init__(self) -> None:
        if self.total_ns and not self.count:
            raise ValueError("total_ns must be 0 when count is 0")
        for key in ("min_us", "max_us") if self.count else ():
            if getattr(self, key) is not None:
                checked(getattr(self, key), _Microseconds, key)

    @property
    def duration(self) -> Distribution:
        least, most = (None if us is None else round(us * 1e3) for us in (self.min_us, self.max_us))
        return Distribution(self.count, self.total_ns, least, most)


def newest_totals(
    text: str, keys: set[str], sign: re.Pattern[bytes], what: str, options: ReadOptions
) -> Any:
    """The last object that has one of these keys. Totals only grow, so it includes the others."""
    found = matching_objects(text, lambda each: not keys.isdisjoint(each), sign, what)
    if len(found) > 1:
        options.warn(f"It holds {what} more than once; as totals run on, only the last is used")
    return tidied(found[-1], 3)


def duration_keys(duration: Distribution) -> dict[str, str]:
    least, most = duration.min_ns, duration.max_ns
    return {
        "count": str(duration.count),
        "total_ns": str(duration.total_ns),
        "avg_us": ratio(duration.total_ns / 1000, duration.count),
        "min_us": "null" if least is None else ratio(least, 1000),
        "max_us": "null" if most is None else ratio(most, 1000),
    }


def ratio(amount: float | None, per: float | None, decimals: int = 2) -> str:
    """A quotient as the format writes it, with 0 for what was not recorded."""
    return f"{amount / per if amount and per else 0:.{decimals}f}"


def json_object(written: dict[str, str]) -> str:
    """Joins values that are JSON already, since `json` would drop their trailing zeros."""
    return "{" + ",".join(f"{json.dumps(key)}:{value}" for key, value in written.items()) + "}"
