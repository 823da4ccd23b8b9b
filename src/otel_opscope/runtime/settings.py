"""Reads and checks the settings. Each is a `start()` keyword and an `OPSCOPE_*` variable."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from otel_opscope.core.settings import Settings as Settings
from otel_opscope.data.vocabulary import as_label
from otel_opscope.formats.options import ReadOptions

ATTACH_VARIABLE, REPORT_VARIABLE = "OPSCOPE_ATTACH", "OPSCOPE_REPORT"
"""Flags that `opscope run` sets for its processes."""
_OFF = ("", "0", "false", "off", "no")


def is_set(variable: str) -> bool:
    return _flag(os.environ.get(variable, ""))


def _flag(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in _OFF
    if not isinstance(value, int):
        raise TypeError("must be true or false")
    return bool(value)


def _number(kind: type, low: float, high: float, rule: str) -> Callable[[Any], Any]:
    def parse(value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, (str, int, kind)):
            raise TypeError(f"must be {rule}")
        try:
            number = kind(value)
        except (ValueError, OverflowError):
            number = math.nan
        if not low <= number <= high:
            raise ValueError(f"must be {rule}")
        return number

    return parse


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("must be text")
    if not value.strip():
        raise ValueError("must not be empty")
    return value.strip()


def _device_timing(value: Any) -> str:
    level = _text(value).lower()
    if level not in ("off", "events", "full"):
        raise ValueError("must be off, events or full")
    return level


_COUNT = _number(int, 1, 10**9, "a whole number from 1 to 1000000000")
_PEAK = _number(float, 1, 1e30, "a number from 1 to 1e30")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "enabled": _flag,
    "budget": _number(float, 0, 1, "a share between 0 and 1"),
    "trace_every": _COUNT,
    "port": _number(int, 0, 65535, "a port from 0 to 65535"),
    "host": _text,
    "peak_flops_per_second": _PEAK,
    "peak_bytes_per_second": _PEAK,
    "measure_peaks": _flag,
    "max_label_sets": _COUNT,
    "encode_profile": _flag,
    "split_kernels": _flag,
    "device_timing": _device_timing,
    "metrics_only": _flag,
    "push_metrics": _flag,
    "model_name": lambda value: as_label(_text(value), "model_name"),
}


def read_settings(given: Mapping[str, Any], *, lenient: bool = False) -> Settings:
    """Reads them all; `given` wins over variables. If `lenient`, a bad variable only warns."""
    if unknown := sorted(set(given) - set(_PARSERS)):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(_PARSERS)}")
    values: dict[str, Any] = {}
    for name in _PARSERS:
        try:
            values[name] = _parsed(name, name, given[name]) if name in given else _variable(name)
        except (TypeError, ValueError) as error:
            if name in given or not lenient:
                raise
            logging.getLogger("otel_opscope").warning("%s; using the default", error)
    return Settings(**{name: value for name, value in values.items() if value is not None})


def unset_bad_variables() -> Iterator[str]:
    """Removes each bad variable and says what was wrong, so that child processes need not."""
    for name in _PARSERS:
        try:
            _variable(name)
        except ValueError as error:
            del os.environ[f"OPSCOPE_{name.upper()}"]
            yield f"{error}; it is ignored"


def _variable(name: str) -> Any:
    text = os.environ.get(variable := f"OPSCOPE_{name.upper()}")
    is_unset = text is None or (not text.strip() and _PARSERS[name] is not _flag)
    return None if is_unset else _parsed(name, variable, text)


def _parsed(name: str, source: str, value: Any) -> Any:
    try:
        return None if value is None else _PARSERS[name](value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{source} {error}, not {value!r}") from None


def read_options(settings: Settings) -> ReadOptions:
    return ReadOptions(
        peak_flops_per_second=settings.peak_flops_per_second,
        peak_bytes_per_second=settings.peak_bytes_per_second,
    )
