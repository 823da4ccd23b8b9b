"""Keeps up with a source that another program is writing, for `opscope export --follow`.

A log or JSON Lines file is tailed, and a line counts once it has its newline. A file of totals, or
a process's URL, is read again whole, and a half-written version is passed over. A file that does
not exist yet, or shows no known format yet, is waited for.

Bad input never stops it. It is counted as dropped, as a `line`, an encode `table` that lacks rows,
or a `version` of a file of totals that stayed unreadable, with one warning for each kind of fault.
"""

import errno
import os
import re
import threading
import time
from collections import Counter
from dataclasses import replace
from itertools import chain

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import DropRow, merge_rows
from otel_opscope.formats import torch_trace
from otel_opscope.formats.following.running_totals import RunningTotals
from otel_opscope.formats.following.tail import Lines, Tail
from otel_opscope.formats.logs import reader as log_format
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.readers import Unread, find_reader, read_stream
from otel_opscope.formats.text.log_noise import clean_lines
from otel_opscope.formats.text.streams import (
    CHUNK_BYTES,
    GZIP_MARK,
    as_stream,
    chunks_of,
    open_stream,
)
from otel_opscope.formats.text.urls import is_url

POLL_SECONDS = 0.1
_URL_POLL_SECONDS = 5.0
# A file's time stamp is coarse, so a rewrite may leave both it and the size as they were.
_SETTLED_NS = 2 * 10**9
_MAX_REMEMBERED_WARNINGS = 100
# For this long, a file that cannot be read may only have been caught half-written.
_PATIENCE_SECONDS = 1.0
_KEPT_LINES = 100


class Follower:
    """Adds up a source as it grows. One thread calls `advance`; any may ask for the totals."""

    def __init__(self, source: str, options: ReadOptions, max_label_sets: int) -> None:
        self.is_idle = False
        """Whether the last move found nothing left to read."""
        self._source, self._warn = source, options.warn
        self._options = replace(options, warn=self._warn_once)
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._log = log_format.Log(self._options, self._reject, max_label_sets)
        self._totals, self._unread = RunningTotals(), Unread("log", self._warn_once)
        self._rejected: Counter[str] = Counter()
        self._tail = None if is_url(source) else Tail(source)
        self._is_log = self._is_zipped = False
        self._undetected: Lines = []
        self._unreadable_since: float | None = None
        self._settled_version: object = None
        self._rejected_version: object = None
        self._next_fetch = 0.0
        if self._tail and source != "-":
            self._check_path()

    @property
    def ended(self) -> bool:
        return self._tail is not None and self._tail.ended

    def advance(self) -> None:
        """Takes in a little of what is new, or else waits a little."""
        if self._tail is None:
            self._read_again()
            self.is_idle = self._tail is None
            time.sleep(POLL_SECONDS)
            return
        lines = self._tail.read(POLL_SECONDS)
        self.is_idle = self._tail.is_idle
        if not self._is_log:
            lines = self._detect(self._tail, lines)
        self._unread.look_at(b"\n".join(line for _, line in lines))
        for number, line in lines:
            for text in clean_lines(line):
                with self._lock:
                    self._log.take(number, text)

    def finish(self) -> None:
        if self._is_log:
            with self._lock:
                self._log.finish()
        elif self.ended:
            raise ValueError("it held no steps and no encode tables")
        elif self._tail is None and not is_url(self._source):
            self._read_again()
        if self._tail:
            self._tail.close()

    def profile(self) -> Aggregates:
        with self._lock:
            counts = self._rejected.items()
            drops = tuple(DropRow(what=what, reason="bad_input", count=n) for what, n in counts)
            read = Aggregates.merge([self._log.profile(), self._totals.profile])
        return replace(read, dropped=merge_rows([*read.dropped, *drops]))

    def requests_active(self) -> dict[str, int]:
        with self._lock:
            return self._log.requests_active()

    def _check_path(self) -> None:
        path = self._source
        if os.path.isdir(path):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not os.path.exists(path):
            os.stat(os.path.dirname(path) or ".")
            self._warn("It does not exist yet; waiting for it")

    def _detect(self, tail: Tail, new: Lines) -> Lines:
        """Looks for the format in the lines so far. Returns them once they prove to be a log."""
        if tail.is_idle:
            if (self._undetected or tail.unfinished) and self._is_out_of_patience():
                self._warn_once("Nothing in it is in a known format yet; waiting for more")
            return []
        # A format's signs may come in separate writes.
        lines = self._undetected + new
        self._undetected = lines[-_KEPT_LINES:]
        head = b"\n".join([*(line for _, line in lines), tail.unfinished])
        module = find_reader(head)
        self._is_log = module is log_format
        self._is_zipped = head.startswith(GZIP_MARK) and (not lines or lines[0][0] == 1)
        if module is torch_trace:
            raise ValueError("a PyTorch trace does not grow; export it without --follow")
        if module or self._is_zipped:
            self._undetected, self._unreadable_since = [], None
            if self._is_log:
                return lines
            if tail.is_pipe:
                raise ValueError("only steps and encode tables can be followed through a pipe")
            tail.close()
            self._tail = None
        return []

    def _read_again(self) -> None:
        version, is_settled = self._current_version()
        if version == self._settled_version:
            return
        try:
            self._read_totals()
            self._unreadable_since = None
        except (OSError, ValueError) as error:
            if (is_settled or self._is_out_of_patience()) and version != self._rejected_version:
                self._rejected_version = version
                self._warn_once(f"Keeping the last totals: {error}")
                if isinstance(error, ValueError):
                    with self._lock:
                        self._rejected["version"] += 1
        self._settled_version = version if is_settled else None

    def _read_totals(self) -> None:
        with open_stream(self._source) as stream:
            head = stream.read(CHUNK_BYTES)
            can_be_tailed = not (
                self._is_zipped or is_url(self._source) or self._totals.profile.pgo
            )
            if can_be_tailed and find_reader(head) is log_format:  # it only began like totals
                self._tail = Tail(self._source)
                return
            whole = as_stream(chain([head], chunks_of(stream)))
            totals = read_stream(whole, replace(self._options, on_step=None))
        with self._lock:
            self._totals.update(totals)

    def _current_version(self) -> tuple[object, bool]:
        """A stamp of the source, and whether the stamp is sure to change when the source does."""
        if is_url(self._source):
            if time.monotonic() >= self._next_fetch:
                self._next_fetch = time.monotonic() + _URL_POLL_SECONDS
            return self._next_fetch, True
        try:
            status = os.stat(self._source)
        except FileNotFoundError:
            return self._settled_version, False
        is_settled = abs(time.time_ns() - status.st_mtime_ns) >= _SETTLED_NS
        return (status.st_ino, status.st_size, status.st_mtime_ns), is_settled

    def _is_out_of_patience(self) -> bool:
        self._unreadable_since = self._unreadable_since or time.monotonic()
        return time.monotonic() - self._unreadable_since >= _PATIENCE_SECONDS

    def _reject(self, what: str, error: ValueError) -> None:
        self._rejected[what] += 1
        self._warn_once(f"Left out: {error}")

    def _warn_once(self, message: str) -> None:
        """Warns once for each kind of fault, as a producer may repeat one at every step."""
        kind = re.sub(r"\d+", "", message)
        if kind not in self._warned and len(self._warned) < _MAX_REMEMBERED_WARNINGS:
            self._warned.add(kind)
            self._warn(message)
