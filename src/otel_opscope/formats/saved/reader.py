"""Reads our own saved profile. The row dataclasses are its schema, so a new field needs no edit.

Keys that this release does not know are ignored, and optional keys that a file lacks take their
defaults, so older and newer files of one version are read. Bricks keep the floors that they were
recorded with.
"""

import re
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, BinaryIO, get_args, get_origin, get_type_hints

from msgspec import Meta, Struct, defstruct
from msgspec.structs import asdict

from otel_opscope.data.close_up import CloseUp
from otel_opscope.data.distribution import BUCKET_COUNT, FIRST_BUCKET, Distribution
from otel_opscope.data.host import HostTimes
from otel_opscope.data.profile import TABLES, Aggregates, Peaks, distinct_peaks
from otel_opscope.data.vocabulary import BOTTLENECKS, CLOCKS, TILE_LEVELS, as_label
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.pgo.document import from_document
from otel_opscope.formats.saved.profile_json import FORMAT, VERSION
from otel_opscope.formats.text.embedded_json import json_objects
from otel_opscope.formats.text.log_noise import document_text
from otel_opscope.formats.validation import Tidier, checked
from otel_opscope.ops.peaks import file_peaks
from otel_opscope.ops.roofline import floor_ns, roofline_bottleneck

_SIGN = re.compile(rb'"format"\s*:\s*"\s*opscope-profile\s*"', re.IGNORECASE)
_PROFILE_LINE = re.compile(rb'"version"\s*:|opscope-profile\s*"[\s,]*\Z', re.IGNORECASE)
_CHOICES = {"clock": CLOCKS, "level": TILE_LEVELS, "stated_bottleneck": BOTTLENECKS}

_tidied = Tidier(lambda text: as_label(text, "text"), below=2**256, keeps_nulls=True)
_with_buckets = replace(_tidied, lowest=FIRST_BUCKET)
_hints = cache(get_type_hints)
_columns = cache(lambda kind: defstruct(kind.__name__, _hints(kind).items()))
_Sum = Annotated[int, Meta(ge=0)]


class _Totals(Struct):
    wall_ns: int = 0
    overhead_ns: int = 0
    tile_profiling: bool | None = None
    run_id: str = ""


class _Tokens(Struct):
    input: int | None = None
    output: int | None = None


class _SavedDistribution(Struct):
    count: _Sum
    total_ns: _Sum
    min_ns: _Sum | None = None
    max_ns: _Sum | None = None
    buckets: tuple[tuple[Annotated[int, Meta(lt=FIRST_BUCKET + BUCKET_COUNT)], _Sum], ...] = ()
    advised: tuple[tuple[_Sum, _Sum], ...] = ()

    def __post_init__(self) -> None:
        if len(dict(self.buckets)) < len(self.buckets):
            raise ValueError("it lists a bucket twice")
        if max(sum(n for _, n in each) for each in (self.buckets, self.advised)) > self.count:
            raise ValueError(f"its buckets hold more than its count of {self.count}")
        if self.total_ns and not self.count:
            raise ValueError("it has time but a count of 0")


def recognises(head: bytes) -> bool:
    """Whether the format's name ends its line, is beside a version or is cut off.

    A log's own lines may name the format too.
    """
    if not _SIGN.search(head):
        return False
    signed = (line for line in head.splitlines(keepends=True) if _SIGN.search(line))
    return any(_PROFILE_LINE.search(line) or not line.endswith(b"\n") for line in signed)


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    """Reads one profile. Several are refused: they may be parts, or versions of one total."""
    text = document_text(stream)
    found = list(json_objects(text))
    damage = next((each for each in found if isinstance(each, ValueError)), None)
    ours = [each for each in found if isinstance(each, dict) and _is_profile(each)]
    if len(ours) > 1 or (ours and damage and text.lower().count(f'"{FORMAT}"') > 1):
        raise ValueError("it holds more than one profile; save each to its own file")
    if ours:
        return _with_floors(_profile(ours[0], options), options)
    if damage and FORMAT in text.lower():
        raise damage
    raise ValueError(f'it is not a saved profile: no JSON object has "format": "{FORMAT}"')


def _is_profile(document: dict[str, Any]) -> bool:
    return str(document.get("format")).strip().lower() == FORMAT


def _profile(document: dict[str, Any], options: ReadOptions) -> Aggregates:
    if (version := checked(_tidied(document.get("version"), 0), int, "version")) != VERSION:
        raise ValueError(f"its format version is {version}; this release reads {VERSION}")
    values: dict[str, Any] = {}
    for table in (*TABLES, "peaks"):
        kind = get_args(_hints(Aggregates)[table])[0]
        rows = checked(document.get(table, []), list[dict[str, Any]], table)
        values[table] = tuple(_row(kind, row, f"{table}[{n}]") for n, row in enumerate(rows))
    if document.get("close_up") is not None:
        values["close_up"] = _close_up(_tidied(document["close_up"], 5))
    if document.get("host") is not None:
        values["host"] = checked(_tidied(document["host"], 1), HostTimes, "host")
    totals = checked(_tidied(document, 1), _Totals)
    profile = Aggregates.merge([Aggregates(**values, **asdict(totals))])
    if document.get("tokens") is not None:
        tokens = checked(_tidied(document["tokens"], 1), _Tokens, "tokens")
        for key, total in profile.tokens.items():
            if (stated := getattr(tokens, key)) not in (None, total):
                options.warn(f"Its tokens.{key} is {stated}, but its steps add up to {total}")
    pgo = document.get("pgo")
    return replace(profile, pgo=None if pgo is None else from_document(pgo, "pgo"))


def _row(kind: Any, source: dict[str, Any], where: str) -> Any:
    values = {}
    for name, hint in _hints(kind).items():
        if name == "duration":  # its keys are among the row's own
            keys = source.keys() & _SavedDistribution.__struct_fields__
            values[name] = _distribution({key: source[key] for key in keys}, where)
        elif name in source and hint is Distribution:
            values[name] = _distribution(source[name], f"{where}.{name}")
        elif name in source:
            values[name] = _tidied(source[name], 1)
    row = _with_known_words(checked(values, kind, where), where)
    if kind is Peaks and 0 in (row.flops_per_second, row.bytes_per_second):
        raise ValueError(f"{where}: it has a peak of 0")
    return row


def _distribution(source: object, where: str) -> Distribution:
    found = checked(_with_buckets(source, 3), _SavedDistribution, where)
    found.buckets, found.advised = tuple(sorted(found.buckets)), tuple(sorted(found.advised))
    return Distribution(**asdict(found))


def _with_known_words(row: Any, where: str) -> Any:
    for name, words in _CHOICES.items():
        if getattr(row, name, None) not in (None, *words):
            raise ValueError(f"{where}: {name} must be one of {', '.join(words)}")
    return row


def _close_up(source: object) -> CloseUp:
    return CloseUp(**_with_arrays(CloseUp, checked(source, dict[str, Any], "close_up"), "close_up"))


def _with_arrays(owner: Any, named: dict[str, Any], where: str) -> dict[str, Any]:
    """Reads the lists of rows among some named values. Such a row is an array of its fields."""
    found = {name: named[name] for name in _hints(owner) if name in named}
    for name, hint in _hints(owner).items():
        if name in found and get_origin(hint) is tuple:
            place = f"{where}.{name}"
            rows = enumerate(checked(found[name], list[list[Any]], place))
            found[name] = tuple(_array(get_args(hint)[0], row, f"{place}[{n}]") for n, row in rows)
    return found


def _array(kind: Any, row: list[Any], where: str) -> Any:
    """Reads a row that is an array. Columns that a later release adds are ignored."""
    named = _with_arrays(kind, dict(zip(kind._fields, row, strict=False)), where)
    return _with_known_words(kind(**asdict(checked(named, _columns(kind), where))), where)


def _with_floors(profile: Aggregates, options: ReadOptions) -> Aggregates:
    """Judges by the user's peaks the bricks that were recorded without any.

    Only sums are left, so a brick whose calls lie on both sides of the ridge gets a lower floor.
    """
    roofs = options.peak_flops_per_second, options.peak_bytes_per_second
    rows, used = [], list(profile.peaks)
    for row in profile.bricks:
        floor = floor_ns(row.flops, row.bytes, *roofs)
        peaks = file_peaks(row.device, row.dtype, "host", (None, None), roofs)
        if row.floor_ns is None and floor is not None and peaks:
            side = roofline_bottleneck(row.flops, row.bytes, *roofs)
            row = replace(
                row,
                floor_ns=round(floor),
                floored_ns=row.costed_ns,
                compute_bound_ns=row.costed_ns * (side == "compute"),
                memory_bound_ns=row.costed_ns * (side == "memory"),
            )
            used.append(peaks)
        rows.append(row)
    return replace(profile, bricks=tuple(rows), peaks=distinct_peaks(used))
