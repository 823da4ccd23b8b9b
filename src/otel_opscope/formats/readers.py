"""Finds a source's format from its content, and hands it to that format's reader.

A reader is a module or package in `READERS` that exposes two functions. It is imported to be
asked, so it imports anything slow only inside `read`.

`recognises(head: bytes) -> bool`
    `head` is the first MiB of the stream without colour codes, and may end anywhere. If no reader
    knows it, each later MiB is shown in turn, since a log may begin with anything.
    Say yes to a damaged or cut-off file of the format too, so that `read` can name the fault.

`read(stream: BinaryIO, options: ReadOptions) -> Aggregates`
    `stream` starts at the first byte and cannot seek. It is unzipped, and in UTF-8 with no mark.
    It enforces the size limit and reports progress by itself. Bad content raises `ValueError`
    with the place and the cause; the caller adds the file's name. Only when `options.on_step`
    is set does the reader build `StepRecord`s, with their true `start_unix_ns` and `regions`,
    and pass each to it. Their `context` is None or a W3C `traceparent`, and a `start_unix_ns` of
    0 means that the file gives none.

A source holds one format, except that steps may share a log with encode tables, and pmat bricks a
file with tiles. Of any other two, one is read and a warning names the other. The format must show
within the first `MAX_SOURCE_BYTES`, which is also the limit of a file that is read whole.
"""

import importlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from types import ModuleType
from typing import BinaryIO

from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.text import files
from otel_opscope.formats.text.embedded_json import json_objects
from otel_opscope.formats.text.log_noise import without_colours
from otel_opscope.formats.text.streams import CHUNK_BYTES, as_stream, chunks_of

# Asked in this order: those with the surest signs come first.
READERS = {
    "PGO pickle": "otel_opscope.formats.pgo.as_pickle",
    "saved profile": "otel_opscope.formats.saved.reader",
    "PyTorch trace": "otel_opscope.formats.torch_trace",
    "log": "otel_opscope.formats.logs.reader",
    "pmat bricks": "otel_opscope.formats.pmat.brick_totals",
    "pmat tiles": "otel_opscope.formats.pmat.tile_totals",
    "PGO JSON": "otel_opscope.formats.pgo.as_json",
}
# Of a long log, this much is kept from before the first sign of a format.
_KEPT_CHUNKS = 16
_OVERLAP_BYTES = 1 << 16
# For `Unread`: a format's name, a sign that only it has, and the readers that take it in.
_SIGNS = (
    ("JSON Lines steps", rb'"opscope"\s*:\s*\d+\s*[,}]', ("log",)),
    ("encode tables", rb"ENCODE profile \(CPU", ("log",)),
    ("a saved profile", rb'"format"\s*:\s*"opscope-profile"', ("saved profile",)),
    ("a PyTorch trace", rb'"traceEvents"\s*:\s*\[', ("PyTorch trace",)),
    ("pmat bricks", rb'"total_throughput"\s*:', ("pmat bricks",)),
    ("pmat tiles", rb'"tile_profiling_enabled"\s*:', ("pmat bricks", "pmat tiles")),
    ("a PGO profile", rb'"indirect_calls"\s*:\s*\{', ("PGO JSON", "saved profile")),
)
_SIGN_BYTES = 64


def find_reader(head: bytes) -> ModuleType | None:
    head = without_colours(head)
    modules = map(importlib.import_module, READERS.values())
    return next((module for module in modules if module.recognises(head)), None)


def read_stream(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    """Reads a source in any known format. Raises `ValueError`, with the cause, for any other."""
    chunks, kept, lines_passed = chunks_of(stream), deque[bytes](), 0
    for position, chunk in enumerate(chunks):
        before = kept[-1][-_OVERLAP_BYTES:] if kept else b""
        kept.append(chunk)
        if reader := find_reader(before + chunk):
            content = _watched(chain(kept, chunks), reader, options)
            whole = chain(_blank_lines(lines_passed), content)
            found: Aggregates = reader.read(as_stream(whole), options)
            return found
        if position * CHUNK_BYTES >= files.MAX_SOURCE_BYTES:
            limit = f"{files.MAX_SOURCE_BYTES >> 20} MiB"
            raise ValueError(f"no known format begins within the limit of {limit}")
        if len(kept) > _KEPT_CHUNKS:
            lines_passed += kept.popleft().count(b"\n")
    raise ValueError(_why_unknown(b"".join(kept)))


def _watched(chunks: Iterator[bytes], reader: ModuleType, options: ReadOptions) -> Iterator[bytes]:
    """Passes the chunks on, and warns of any second format in them."""
    name = next(name for name, module in READERS.items() if module == reader.__name__)
    # Nothing else can stand among a trace's events, and searching them would slow its reader.
    return Unread(name, options.warn).watch(chunks, only_ends=name == "PyTorch trace")


def _blank_lines(count: int) -> Iterator[bytes]:
    """Stand-ins for the lines that were passed over, so that errors name the right line."""
    yield from repeat(b"\n" * CHUNK_BYTES, count // CHUNK_BYTES)
    yield b"\n" * (count % CHUNK_BYTES)


def _why_unknown(content: bytes) -> str:
    if not content.strip():
        return "the file is empty"
    if re.match(rb'\s*\{\s*"', content):
        first = next(json_objects(files.decode(content)))
        if isinstance(first, ValueError):
            return str(first)
    names = {"log": "JSON Lines steps, encode log"}
    others = ", ".join(names.get(name, name) for name in READERS if name != "saved profile")
    return f"it is not a saved profile, nor in another known format ({others})"


class Unread:
    """Warns of a second format in a source, which the reader of the first passes over."""

    def __init__(self, reader: str, warn: Callable[[str], None]) -> None:
        self._signs = {what: sign for what, sign, readers in _SIGNS if reader not in readers}
        self._warn, self._before = warn, b""

    def look_at(self, chunk: bytes) -> None:
        text, self._before = self._before + chunk, chunk[-_SIGN_BYTES:]
        for what in [what for what, sign in self._signs.items() if re.search(sign, text)]:
            del self._signs[what]
            self._warn(f"Not read: {what} in it; keep each format in a file of its own")

    def watch(self, chunks: Iterable[bytes], *, only_ends: bool) -> Iterator[bytes]:
        last = b""
        for position, chunk in enumerate(chunks):
            if only_ends and position:
                last = chunk
            else:
                self.look_at(chunk)
            yield chunk
        self.look_at(last)
