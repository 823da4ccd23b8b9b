"""Makes a PGO profile of the plain data that both of its encodings hold."""

import math
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from otel_opscope.data.pgo import SECTIONS, PgoProfile
from otel_opscope.formats.text.embedded_json import as_written
from otel_opscope.formats.validation import MAX_NUMBER, Tidier, checked

NEVER_ENTERED = 2**31 - 1
"""What the format's own classes hold as `min_iterations` until a loop has run."""
MAX_METADATA_DEPTH = 100
MAX_METADATA_VALUES = 10**6

_tidied = Tidier(text=str)  # names are written back as they were


def from_document(found: object, where: str = "") -> PgoProfile:
    """Checks and builds a profile. Derived fields are kept as they were stored, right or wrong."""
    source = checked(found, dict[Any, Any], where)
    values = _given(source, ("module_name", "total_samples"))
    for section, kind in SECTIONS.items():
        entries = by_name(source.get(section), f"{where}.{section}").items()
        values[section] = {
            key: _entry(kind, key, x, f"{where}.{section}.{key}") for key, x in entries
        }
    metadata = by_name(source.get("metadata"), f"{where}.metadata")
    return checked({**values, "metadata": _Metadata().plain(metadata, 1)}, PgoProfile, where)


def by_name(found: object, where: str) -> dict[str, Any]:
    """An object whose keys are the user's own names, in their order and with their letter case."""
    named = checked({} if found is None else as_written(found), dict[str, Any], where)
    return dict(sorted(named.items()))


def _given(source: dict[Any, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The values of those keys that are there. A null takes the default, like a missing key."""
    return {key: _tidied(source[key], 0) for key in keys if source.get(key) is not None}


def _entry(kind: type[Any], key: str, found: object, where: str) -> Any:
    types = {each.name: each.type for each in fields(kind)}
    values = {next(iter(types)): key} | _given(checked(found, dict[Any, Any], where), types)
    for name, value in values.items():
        if types[name] == dict[str, int]:
            counts = by_name(value, f"{where}.{name}").items()
            values[name] = {
                k: checked(_tidied(n, 0), int, f"{where}.{name}.{k}") for k, n in counts
            }
        elif types[name] is float and type(value) is int:  # rounding must not reach the limit
            values[name] = min(value, math.nextafter(MAX_NUMBER, 0))
    if values.get("min_iterations") == NEVER_ENTERED:
        del values["min_iterations"]
    return checked(values, kind, where)


class _Metadata:
    """Copies metadata within limits, since a pickle's values may repeat or contain themselves."""

    def __init__(self) -> None:
        self._values = 0

    def plain(self, value: Any, depth: int) -> Any:
        self._values += 1
        if depth > MAX_METADATA_DEPTH:
            raise ValueError(f"metadata is nested deeper than {MAX_METADATA_DEPTH} levels")
        if self._values > MAX_METADATA_VALUES:
            raise ValueError(f"metadata holds more than {MAX_METADATA_VALUES:,} values")
        if isinstance(value, dict):
            pairs = as_written(value).items()
            copy = {str(self.plain(k, depth)): self.plain(v, depth + 1) for k, v in pairs}
            return dict(sorted(copy.items()))
        if isinstance(value, list | tuple):
            return [self.plain(each, depth + 1) for each in value]
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"metadata holds {value}, which JSON cannot")
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"metadata holds a {type(value).__name__}, which JSON cannot")
        return value
