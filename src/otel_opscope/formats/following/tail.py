"""Reads each line of a growing file once, through rotation, truncation and half-written lines.

When a longer copy replaces or overwrites the file, as with `rsync` or `cp`, reading goes on where
it was. A copy is known by its content, so a new run that repeats the old one byte for byte is taken
for one. A shorter copy that stops growing is taken for a new run. After two rotations between one
read and the next, the middle file is never seen, and cannot be counted as dropped.
"""

import codecs
import os
import select
import stat
import sys
import time

from otel_opscope.formats.text.files import encoding_of
from otel_opscope.formats.text.log_noise import MAX_LINE_BYTES
from otel_opscope.formats.text.streams import CHUNK_BYTES

Lines = list[tuple[int, bytes]]
_FINGERPRINT_BYTES = 4096
_HEAD_BYTES = 1 << 16
_STALLED_COPY_SECONDS = 2.0


class _Splitter:
    """Turns one file's bytes, as they come, into numbered lines of UTF-8."""

    def __init__(self) -> None:
        self.unfinished = b""
        self._count, self._opening = 0, b""
        self._decoder: codecs.IncrementalDecoder | None = None

    def feed(self, chunk: bytes) -> Lines:
        if len(self._opening) < 4:  # too few to tell the encoding by
            chunk = self._opening + chunk
            self._opening = chunk[:4]
            if len(chunk) < 4:
                return []
            if (encoding := encoding_of(chunk)) != "utf-8-sig":
                self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        if self._decoder:
            chunk = self._decoder.decode(chunk).encode()
        *lines, rest = (self.unfinished + chunk).split(b"\n")
        # After a truncation, a writer that kept its position leaves a run of zeros.
        self.unfinished = rest.lstrip(b"\0")[:MAX_LINE_BYTES]
        self._count += len(lines)
        return list(enumerate(lines, self._count - len(lines) + 1))

    def rest(self) -> Lines:
        return [(self._count + 1, self.unfinished)] if self.unfinished else []


class Tail:
    """Hands out the new lines of a file, a named pipe or standard input."""

    def __init__(self, path: str) -> None:
        self.ended = False
        """Only standard input ends."""
        self.is_idle = False
        """Whether the last read found nothing new."""
        self._path = path
        self._file = sys.stdin.fileno() if path == "-" else None
        self._splitter, self._offset = _Splitter(), 0
        self._head = self._fingerprint = b""  # the first and the last bytes that were read

    @property
    def unfinished(self) -> bytes:
        return self._splitter.unfinished

    @property
    def is_pipe(self) -> bool:
        if self._file is None:
            return False
        return self._path == "-" or not stat.S_ISREG(os.fstat(self._file).st_mode)

    def read(self, wait_seconds: float) -> Lines:
        """Some new whole lines. It waits only if nothing has been written."""
        self.is_idle = False
        if self._file is None:
            self._file = self._open()
        if self._file is None:
            return self._wait(wait_seconds)
        if self.is_pipe:
            return self._read_pipe(self._file, wait_seconds)
        # Looked for first: once the writer has moved on, what we then read is the old file's last.
        moved_on = self._has_successor(self._file)
        chunk = os.pread(self._file, CHUNK_BYTES, self._offset)
        if not self._continues_in(self._file):
            if not self._is_being_copied(self._file):
                return self._start_over()
        elif chunk:
            self._head += chunk[: _HEAD_BYTES - len(self._head)]
            self._offset += len(chunk)
            self._fingerprint = (self._fingerprint + chunk)[-_FINGERPRINT_BYTES:]
            return self._splitter.feed(chunk)
        return self._move_on(self._file) if moved_on else self._wait(wait_seconds)

    def close(self) -> None:
        if self._file is not None and self._path != "-":
            os.close(self._file)
        self._file = None

    def _open(self) -> int | None:
        try:
            return os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError:
            return None

    def _wait(self, seconds: float) -> Lines:
        self.is_idle = True
        time.sleep(seconds)
        return []

    def _read_pipe(self, file: int, wait_seconds: float) -> Lines:
        if not select.select([file], [], [], wait_seconds)[0]:
            return self._wait(0)
        if chunk := os.read(file, CHUNK_BYTES):
            return self._splitter.feed(chunk)
        self.ended = self._path == "-"  # a named pipe may get another writer
        return self._start_over() or self._wait(0 if self.ended else wait_seconds)

    def _continues_in(self, file: int) -> bool:
        """Whether the file still holds what we last read. An emptied one may have regrown."""
        size = len(self._fingerprint)
        return os.pread(file, size, self._offset - size) == self._fingerprint

    def _is_being_copied(self, file: int) -> bool:
        """Whether the file may yet grow back into what we have read, as under `cp` or `scp`."""
        status = os.fstat(file)
        if status.st_size >= self._offset:
            return self._continues_in(file)
        has_stalled = abs(time.time() - status.st_mtime) > _STALLED_COPY_SECONDS
        begins_alike = self._head.startswith(os.pread(file, len(self._head), 0))
        return not status.st_size or (begins_alike and not has_stalled)

    def _has_successor(self, file: int) -> bool:
        """Whether a new file has the name, and content: till then the writer uses the old one."""
        try:
            named = os.stat(self._path)
        except FileNotFoundError:
            return False
        return named.st_size > 0 and not os.path.samestat(named, os.fstat(file))

    def _move_on(self, old: int) -> Lines:
        """Opens the successor. The next read tells by content whether it is a longer copy."""
        if (new := self._open()) is not None:
            os.close(old)
            self._file = new
        return []

    def _start_over(self) -> Lines:
        rest = self._splitter.rest()
        self._splitter, self._offset = _Splitter(), 0
        self._head = self._fingerprint = b""
        return rest
