"""Takes off what a terminal or a logger added to some text, keeping its line numbers.

That is colour codes, and a prefix on each line. Between the lines of one JSON document, a prefix
may change only in its numbers and its level.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

from otel_opscope.formats.text.files import decode, decode_line, read_limited

MAX_LINE_BYTES = 64 << 20
# `tput sgr0` also chooses the character set, by `ESC ( B` or a shift-in.
_COLOUR = re.compile(rb"\x1b(?:\[[0-9:;?]*[A-Za-z]\x0f?|[()][0-9A-Z])")
JSON_KEY = re.compile(r'(?<!=)"[^\n"]*"\s*:')  # and not the end of `model="tiny": `
_AFTER_AN_OPENING = re.compile(r"\{[ \t\r]*\n(?=([^\n]*))")
# From line to line a prefix keeps its words, while its numbers, level and padding change.
_LEVEL = r"\b(?:TRACE|DEBUG|INFO|WARN(?:ING)?|ERROR)\b"
_CHANGING = re.compile(rf"( *\d+| *{_LEVEL} *)")
_WHEN_AND_LEVEL = re.compile(rf"\d\d:\d\d[\d:.,]*|\b\d+\.\d+|{_LEVEL}|\s")


def without_colours(content: bytes) -> bytes:
    return _COLOUR.sub(b"", content) if b"\x1b" in content else content


def prefix_pattern(prefix: str) -> re.Pattern[str]:
    """Matches this log prefix as it will stand on other lines."""
    pieces = [
        (r" *\d+" if piece[-1].isdigit() else " *[A-Z]{4,7} *") if n % 2 else re.escape(piece)
        for n, piece in enumerate(_CHANGING.split(prefix.rstrip()))
    ]
    return re.compile("^" + "".join(pieces), re.MULTILINE)


def writer_of(prefix: str) -> str:
    """The part of a log prefix that tells one process from another, such as its rank."""
    return _WHEN_AND_LEVEL.sub("", prefix)


def json_prefix(line: str, neighbour: str) -> re.Pattern[str] | None:
    """The log prefix before the first key on a line of JSON, if there is one."""
    key = JSON_KEY.search(line)
    prefix = line[: key.start()].rstrip().removesuffix("{") if key else ""
    if not prefix.strip(" \t[],}"):
        return None
    pattern = prefix_pattern(prefix)
    # Quotes and braces are taken for the JSON's own, unless another line begins the same way.
    return pattern if set(prefix).isdisjoint('"{}') or pattern.match(neighbour) else None


def without_prefixes(text: str) -> str:
    """Takes log prefixes off objects printed over several lines. Each may have its own."""
    starts: list[tuple[int, re.Pattern[str] | None]] = [(0, None)]
    for opening in _AFTER_AN_OPENING.finditer(text):
        start = text.rfind("\n", 0, opening.start()) + 1
        prefix = json_prefix(opening[1], text[start : opening.end()])
        if prefix != starts[-1][1] and JSON_KEY.search(opening[1]):
            starts.append((start, prefix))
    return "".join(
        prefix.sub("", text[start:end]) if prefix else text[start:end]
        for (start, prefix), (end, _) in pairwise([*starts, (len(text), None)])
    )


def document_text(stream: BinaryIO) -> str:
    """Reads a whole stream that holds JSON, without its colours and log prefixes."""
    return without_prefixes(decode(without_colours(read_limited(stream))))


def clean_lines(line: bytes) -> list[str]:
    """A line as plain text, split where a progress bar left a carriage return."""
    return decode_line(without_colours(line)).strip("\r\n\0\ufeff").split("\r")


def numbered_lines(stream: BinaryIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
        if len(line) > MAX_LINE_BYTES:
            raise ValueError(
                f"line {number} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB"
            )
        yield from ((number, text) for text in clean_lines(line))
