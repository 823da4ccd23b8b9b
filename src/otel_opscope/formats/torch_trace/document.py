"""Parses a trace's text as it streams by, into batches of events and a header.

msgspec parses only whole documents, so the text is cut where one event seems to end and the next
to begin. A piece that then parses was cut in a right place. Any other piece (the last one, a
wrong cut, invalid JSON) goes event by event through the standard parser, which is slower but
forgives more and says where it stopped.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import msgspec

from otel_opscope.formats.text.embedded_json import Damage, decoder, placed_objects
from otel_opscope.formats.text.log_noise import json_prefix, without_colours
from otel_opscope.formats.torch_trace.repairs import repaired
from otel_opscope.formats.torch_trace.schema import Event, Header, as_event, as_header

PIECE_BYTES = 1 << 18
HEAD_BYTES = 1 << 20
MAX_PART_BYTES = 64 << 20
"""For one event, and for the text on either side of the events."""
_LONGEST_WORD = len("-Infinity")

_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*(\S)')
_BARE_LIST = re.compile(rb"\s*(\[)\s*\{")
_NEXT_EVENT = re.compile(rb"\}\s*,\s*(?=\{)")
_SPACE = re.compile(r"\s*")

_decode_events = msgspec.json.Decoder(list[Event]).decode
_decode_leniently = decoder(strict=False)
_LONGEST_LINE_BYTES = 1 << 20


class Document:
    """A trace's text, which gives its events through `batches` and then its `header`."""

    def __init__(self, stream: BinaryIO) -> None:
        self.header = Header()
        """Complete once the last batch has been taken."""
        self._chunks = _clean_chunks(
            stream.read(HEAD_BYTES), iter(lambda: stream.read(PIECE_BYTES), b"")
        )
        self._unread = b""
        self._line = 1  # of the first unread byte
        self._events = 0  # before the current batch
        self._piece = b""  # the current batch's text
        self._piece_line = 1
        self._closed = False

    def batches(self) -> Iterator[list[Event]]:
        try:
            known = self._read_opening()
            while not self._closed:
                more = self._read_more("an event")
                self._piece_line = self._line
                batch = self._quick_batch() or self._careful_batch(more)
                yield batch
                self._events += len(batch)
            if known is not None:
                self._read_closing(known)
        except RecursionError:
            raise ValueError(f"line {self._line} or later: the JSON is nested too deeply") from None

    def place(self, index: int) -> str:
        """Names the line and index of an event of the current batch, for an error."""
        text, position = _as_text(self._piece), 0
        for _ in range(index):
            position = _skip(text, _decode_leniently(text, _skip(text, position))[1]) + 1
        line = self._piece_line + text.count("\n", 0, _skip(text, position))
        return f"line {line}, traceEvents[{self._events + index}]"

    def _read_more(self, what: str) -> bool:
        """Reads on, at least doubling what is unread so that going over it again stays linear."""
        size = len(self._unread)
        if size > MAX_PART_BYTES:
            limit = f"the limit of {MAX_PART_BYTES >> 20} MiB"
            raise ValueError(f"line {self._line}: {what} is larger than {limit}")
        parts, added = [self._unread], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added > size:
                break
        self._unread = b"".join(parts)
        return added > 0

    def _take(self, size: int) -> bytes:
        taken, self._unread = self._unread[:size], self._unread[size:]
        self._line += taken.count(b"\n")
        return taken

    def _read_opening(self) -> dict[str, Any] | None:
        """The header's keys that come before the events, or None for a bare list of events."""
        while not (found := _EVENTS_KEY.search(self._unread) or _BARE_LIST.match(self._unread)):
            if not self._read_more("the header"):
                _outermost_object(_as_text(self._unread), whole=False)
                raise ValueError("the header has no traceEvents")
        opening = self._take(found.end(1))
        if found[1] != b"[":
            raise ValueError(f"line {self._line}: traceEvents must be a list")
        if found.re is _BARE_LIST:
            return None
        known = _outermost_object(repaired(_as_text(opening)) + "]}", whole=True)
        self.header = as_header(known)
        return known

    def _read_closing(self, known: dict[str, Any]) -> None:
        while self._read_more("the text after the events"):
            pass
        if second := _EVENTS_KEY.search(self._unread):
            self._take(second.start())
            raise ValueError(f"line {self._line}: a second trace begins; keep one in each file")
        text = '{"": []' + repaired(_as_text(self._unread))
        try:
            self.header = as_header(known | _decode_leniently(text, 0)[0])
        except json.JSONDecodeError as error:
            raise _damage(error, self._line) from None

    def _quick_batch(self) -> list[Event]:
        text = self._unread
        brace = len(text)
        while (brace := text.rfind(b"}", 0, brace)) > 0:
            if cut := _NEXT_EVENT.match(text, brace):
                try:
                    batch = _decode_events(b"".join((b"[", memoryview(text)[: brace + 1], b"]")))
                except (msgspec.DecodeError, UnicodeDecodeError):
                    break
                self._piece = self._take(cut.end())
                return batch
        return []

    def _careful_batch(self, more: bool) -> list[Event]:
        text = self._unread_text()
        batch, done = [], 0
        try:
            while not self._closed:
                start = _skip(text, done)
                if text.startswith("]", start):  # an empty list, or a comma after the last event
                    self._closed, done = True, start + 1
                    break
                found, end = _decode_leniently(text, start)
                end = _skip(text, end)
                if not text.startswith((",", "]"), end):
                    raise json.JSONDecodeError("Expecting ',' delimiter", text, end)
                batch.append(as_event(found))
                self._closed, done = text[end] == "]", end + 1
        except json.JSONDecodeError as error:
            if not (more and _may_be_cut(error)):
                raise _damage(error, self._line) from None
        except ValueError as error:
            raise ValueError(f"{self.place(len(batch))}: {error}") from None
        self._take(len(_as_bytes(text[:done])))
        return batch

    def _unread_text(self) -> str:
        text = repaired(_as_text(self._unread))
        self._piece = self._unread = _as_bytes(text)
        return text


def _as_text(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _may_be_cut(error: json.JSONDecodeError) -> bool:
    rest = error.doc[error.pos :].strip()
    in_a_word = len(rest) <= _LONGEST_WORD and not re.search(r"[\s,\]}]", rest)
    return in_a_word or error.msg.startswith("Unterminated")


def _damage(error: json.JSONDecodeError, first_line: int) -> ValueError:
    problem = "is cut short" if _may_be_cut(error) else f"is damaged ({error.msg})"
    return ValueError(f"line {first_line + error.lineno - 1}: the JSON {problem}")


def _outermost_object(text: str, *, whole: bool) -> dict[str, Any]:
    """Finds the header among any log lines before it, which may hold braces of their own."""
    errors = []
    for _, end, found in placed_objects(text, inside_damage=True, decode=_decode_leniently):
        if isinstance(found, Damage):
            errors.append(found.error)
        elif end == len(text) if whole else not errors:
            return found
    if errors:
        raise _damage(max(errors, key=lambda error: error.pos), 1)
    raise ValueError("line 1: the JSON is damaged (it does not open with a brace)")


def _clean_chunks(head: bytes, rest: Iterator[bytes]) -> Iterator[bytes]:
    """Takes colours and log prefixes off a trace as it streams by, keeping its line numbers."""
    plain = without_colours(head)
    chunks: Iterator[bytes] = chain([head], rest)
    prefix = _prefix(plain)
    if len(plain) < len(head):
        chunks = map(without_colours, _whole_lines(chunks))
    if prefix is None:
        return chunks
    return (prefix.sub(b"", chunk) for chunk in _whole_lines(chunks))


def _prefix(head: bytes) -> re.Pattern[bytes] | None:
    """The log prefix, learned from the line that opens the events."""
    position = head.find(b'"traceEvents"')
    if position < 0:
        return None
    lines = head[head.rfind(b"\n", 0, position) + 1 :].decode("latin-1")
    line, _, following = lines.partition("\n")
    prefix = json_prefix(line, following)
    return re.compile(prefix.pattern.encode("latin-1"), re.MULTILINE) if prefix else None


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        text = rest + chunk
        end = text.rfind(b"\n") + 1
        if len(text) - end > _LONGEST_LINE_BYTES:
            end = text.rfind(b",") + 1 or len(text)  # never inside a colour code
        yield text[:end]
        rest = text[end:]
    yield rest
