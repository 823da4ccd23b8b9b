"""Finds the steps of our JSON Lines format among a log's lines.

Lines are first grouped into records: one line, or all those of a pretty-printed object. A record
gives its whole steps. What is left of it is a fault if it looks like a step's remains, and is
otherwise the log's own.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from otel_opscope.formats.logs.steps.counting import CountedStep
from otel_opscope.formats.logs.steps.schema import StepLine, parse_step
from otel_opscope.formats.logs.tally import Reject, Tally
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.text.embedded_json import placed_objects
from otel_opscope.formats.text.files import decode_line
from otel_opscope.formats.text.log_noise import JSON_KEY, MAX_LINE_BYTES, without_prefixes

_KEYS = frozenset(StepLine.__struct_fields__)
_SIGN = re.compile(rb'"opscope"\s*:\s*(\d+(\.0)?[\s,}]|\d+\Z)', re.IGNORECASE)
_WALL_TIME = re.compile(rb'"wall_seconds"\s*:', re.IGNORECASE)
_VERSION_KEY = re.compile(r'"opscope"\s*:', re.IGNORECASE)
_FIRST_KEY = re.compile(r'\{\s*"(?P<name>\w*)(?P<end>"?)')
_OPENING_OR_KEY = re.compile(r'(?P<opening>\{\s*("|$))|' + JSON_KEY.pattern)


def recognises(head: bytes) -> bool:
    if _SIGN.search(head):
        return True
    # A first step whose version is missing or mistyped, so that reading can say so.
    line = head.lstrip().partition(b"\n")[0]
    return bool(_WALL_TIME.search(line) and _Record.of(decode_line(line), 1).steps)


@dataclass
class _Record:
    """What one line, or one pretty-printed object, held: whole steps, and what is left over."""

    number: int
    steps: list[dict[str, Any]] = field(default_factory=list)
    rest: str = ""
    """The text that is in no whole object."""
    damage: ValueError | None = None

    @classmethod
    def of(cls, text: str, number: int) -> "_Record":
        record, position = cls(number), 0
        try:
            # A step may stand inside damage: after the half line of a writer that died.
            for start, end, found in placed_objects(text, number, inside_damage=True):
                if isinstance(found, ValueError):
                    record.damage = record.damage or found
                    continue
                if _is_step(found, is_alone=not position and not text[:start].strip()):
                    record.steps.append(found)
                record.rest, position = record.rest + text[position:start], end
        except ValueError as error:
            record.damage = ValueError(f"line {number}: {error}")
        record.rest += text[position:]
        return record

    def lost_a_step(self, first_keys: Collection[str]) -> bool:
        """Whether what is left over is a cut-off step: it has the version, or begins as one."""
        if _VERSION_KEY.search(self.rest) or self.rest.strip() == "{":
            return True
        # It may have been cut before its version, and then only its first key can tell.
        key = _FIRST_KEY.search(self.rest)
        if key is None or _depth(self.rest) <= 0:
            return False
        name = key["name"].lower()
        return name in first_keys if key["end"] else any(k.startswith(name) for k in first_keys)


@dataclass
class _OpenObject:
    """The lines so far of an object whose closing brace has not come yet."""

    number: int
    lines: list[str]
    depth: int
    size: int = 0

    def is_abandoned_at(self, line: str) -> bool:
        """Whether the line opens an object that cannot be a part of this one."""
        first = _OPENING_OR_KEY.search(line)
        if not (first and first["opening"]):
            return False
        awaits_a_value = self.lines[-1].rstrip().endswith(("[", ",", ":"))
        return not awaits_a_value or line == self.lines[0] or bool(_VERSION_KEY.search(line))

    def add(self, line: str) -> None:
        self.lines.append(line)
        self.depth += _depth(line)
        self.size += len(line) + 1


class StepLines:
    """Takes a log line by line, and counts each step as soon as it is whole."""

    def __init__(self, tally: Tally, options: ReadOptions, reject: Reject) -> None:
        self.tally, self._options, self._reject = tally, options, reject
        self._open: _OpenObject | None = None
        self._first_keys = _KEYS

    def take(self, number: int, line: str) -> None:
        if self._open and self._open.is_abandoned_at(line):
            self.finish()
        if self._open:
            self._open.add(line)
            if self._open.depth <= 0 or self._open.size > MAX_LINE_BYTES:
                self.finish()
        elif "{" in line or _VERSION_KEY.search(line):
            record = _Record.of(line, number)
            if not record.steps and (depth := _depth(record.rest)) > 0:
                self._open = _OpenObject(number, [line], depth)
            else:
                self._settle(record)

    def finish(self) -> None:
        held, self._open = self._open, None
        if held:
            self._settle(_Record.of(without_prefixes("\n".join(held.lines)), held.number))

    def _settle(self, record: _Record) -> None:
        if record.lost_a_step(self._first_keys):
            unopened = ValueError(f"the JSON is cut short at line {record.number}")
            self._reject("line", record.damage or unopened)
        for found in record.steps:
            self._count(record.number, found)

    def _count(self, number: int, found: dict[str, Any]) -> None:
        try:
            step = parse_step(found)
        except ValueError as error:
            self._reject("line", ValueError(f"line {number}: {error}"))
            return
        if (first_key := next(iter(found))) not in self._first_keys:
            self._first_keys = _KEYS | {first_key}
        counted = CountedStep(step, self.tally, self._options)
        for doubt in counted.doubts():
            self._options.warn(f"Line {number}: {doubt}")
        if self._options.on_step:
            self._options.on_step(counted.record)


def _is_step(found: dict[str, Any], *, is_alone: bool) -> bool:
    """Whether it is meant as a step. Structured logs have wall times too, among their own keys."""
    if "opscope" in found:
        return "wall_seconds" in found or isinstance(found["opscope"], int | float)
    return is_alone and "wall_seconds" in found and found.keys() <= _KEYS


def _depth(text: str) -> int:
    return text.count("{") - text.count("}")
