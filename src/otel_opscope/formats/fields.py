"""Takes checked values out of a parsed object. Each error names the place and the cause."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NoReturn

from otel_opscope.data.vocabulary import as_label

MAX_NUMBER = 2**64
_MAX_SECONDS = 10**9


class Fields:
    """A getter gives None for a key that is missing or null."""

    def __init__(self, source: object, where: str = "") -> None:
        if not isinstance(source, dict):
            raise ValueError(f"{where or 'it'} must be an object, not {_shown(source)}")
        self._source, self._where = source, where

    def place(self, key: str) -> str:
        return f"{self._where}.{key}" if self._where else key

    def refuse(self, key: str, wanted: str) -> NoReturn:
        raise ValueError(f"{self.place(key)} must be {wanted}, not {_shown(self._source[key])}")

    def require(self, *keys: str) -> None:
        for key in keys:
            if self._source.get(key) is None:
                raise ValueError(f"{self.place(key)} is missing")

    def number(self, key: str, below: int = MAX_NUMBER) -> float | None:
        value = self._source.get(key)
        if value is None:
            return None
        if type(value) not in (int, float) or not value >= 0:
            self.refuse(key, "a number from 0 up")
        if value >= below:
            self.refuse(key, f"less than {below:.2g}")
        return min(float(value), math.nextafter(below, 0))  # rounding must not reach the limit

    def count(self, key: str, below: int = MAX_NUMBER) -> int | None:
        number = self.number(key, below)
        if number is not None and not number.is_integer():
            self.refuse(key, "a whole number")
        return None if number is None else int(self._source[key])

    def ns(self, key: str, unit_ns: int = 10**9) -> int | None:
        """A duration that is written in seconds, or in another unit."""
        number = self.number(key, _MAX_SECONDS * 10**9 // unit_ns)
        return None if number is None else round(number * unit_ns)

    def text(self, key: str) -> str | None:
        value = self._source.get(key)
        if not isinstance(value, str | None):
            self.refuse(key, "text")
        return value

    def label(self, key: str) -> str:
        return as_label((self.text(key) or "").strip(), key)

    def name(self) -> str:
        self.require("name")
        return self.label("name") or self.refuse("name", "a name")

    def choice(self, key: str, choices: Collection[str]) -> str | None:
        value = self.label(key).lower()
        if self._source.get(key) is not None and value not in choices:
            self.refuse(key, f"one of {', '.join(choices)}")
        return value or None

    def flag(self, key: str) -> bool | None:
        value = self._source.get(key)
        if not isinstance(value, bool | None):
            self.refuse(key, "true or false")
        return value

    def part(self, key: str) -> "Fields":
        value = self._source.get(key)
        return Fields({} if value is None else value, self.place(key))

    def rows(self, key: str) -> Iterator["Fields"]:
        value = self._source.get(key)
        if not isinstance(value, list | None):
            self.refuse(key, "a list")
        return (Fields(row, f"{self.place(key)}[{n}]") for n, row in enumerate(value or ()))

    def by_name(self, key: str) -> "Fields":
        """An object whose keys are the user's own names, so that their case matters."""
        part = self.part(key)
        part._source = getattr(part._source, "as_written", part._source)
        if not all(isinstance(name, str) for name in part._source):
            self.refuse(key, "an object whose keys are text")
        return part

    def names(self) -> list[str]:
        return sorted(self._source)

    def raw(self, key: str) -> Any:
        return self._source.get(key)


def _shown(value: object) -> str:
    kinds = ((dict, "an object"), (list | tuple, "a list"), (type(None), "null"))
    if isinstance(value, int) and value.bit_length() > 256:
        return "a number that long"
    return next((name for kind, name in kinds if isinstance(value, kind)), None) or f"{value!r:.40}"
