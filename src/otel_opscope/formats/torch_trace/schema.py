"""The keys of a trace that we read. All others are skipped, so no header's secret gets further."""

import json
from math import isfinite, nan
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct, field

from otel_opscope.formats.validation import refusal

SCHEMA_VERSION = 1
# These keep every time within 64 bits of nanoseconds.
MAX_TIME_US = 4e15
MAX_BASE_NS = 4 * 10**18

_ABSENT = Raw(b"null")


class Args(Struct, gc=False):
    external: int | None = field(default=None, name="External id")
    old_external: int | None = field(default=None, name="external id")
    correlation: int | None = None
    device: int | None = None
    bytes: Annotated[int, Meta(ge=0, le=2**63 - 1)] | str | None = None
    # Left as text: most are never needed, and the rest repeat from layer to layer.
    dims: Raw = field(default=_ABSENT, name="Input Dims")
    strides: Raw = field(default=_ABSENT, name="Input Strides")
    types: Raw = field(default=_ABSENT, name="Input type")
    values: Raw = field(default=_ABSENT, name="Concrete Inputs")


class Event(Struct, gc=False):
    """One entry of `traceEvents`. JSON has no NaN, so here that stands for an absent time."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = nan
    dur: float = nan
    args: Args | None = None


class Device(Struct):
    id: int | None = None
    name: str | None = None


class Header(Struct):
    version: int = field(default=SCHEMA_VERSION, name="schemaVersion")
    devices: list[Device] | None = field(default=None, name="deviceProperties")
    base_ns: Annotated[int, Meta(ge=0, le=MAX_BASE_NS)] = field(
        default=0, name="baseTimeNanoseconds"
    )


_Checked = TypeVar("_Checked", Event, Header)


def as_event(found: object) -> Event:
    for key in ("ts", "dur"):
        value = found.get(key) if isinstance(found, dict) else None
        if isinstance(value, float) and not isfinite(value):
            raise ValueError(f"{key} must be a finite number, not {value}")
    return _checked(found, Event)


def as_header(found: dict[str, Any]) -> Header:
    try:
        header = _checked(found, Header)
    except ValueError as error:
        raise ValueError(f"the header: {error}") from None
    if header.version > SCHEMA_VERSION:
        newest = f"the newest that this release reads is {SCHEMA_VERSION}"
        raise ValueError(f"the header: schemaVersion is {header.version}, and {newest}")
    return header


def _checked(found: object, schema: type[_Checked]) -> _Checked:
    """Checks parsed data by way of JSON, since msgspec fills a Raw field from nothing else."""
    text = json.dumps(found, ensure_ascii=False)
    if "NaN" in text or "Infinity" in text:  # any float will do: only times may be floats
        text = json.dumps(json.loads(text, parse_constant=lambda _: 0.5), ensure_ascii=False)
    try:
        return msgspec.json.decode(text.encode(errors="replace"), type=schema)
    except msgspec.ValidationError as error:
        raise refusal(error) from None
