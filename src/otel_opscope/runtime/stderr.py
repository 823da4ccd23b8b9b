"""Writes our warnings so that a full, closed or unread standard error cannot harm the host.

What `sys.stderr` fails to write stays in its buffer, and turns the exit status into 120.
"""

import logging
import os
import select
import sys
from contextlib import suppress

_ATOMIC_BYTES = 512  # a pipe that has any room takes this many without blocking


def write_line(text: str) -> None:
    """Writes to standard error without blocking or raising. What does not fit is lost."""
    stream = sys.stderr
    with suppress(Exception):  # it may be None
        if stream is not sys.__stderr__ or not hasattr(select, "poll"):
            stream.write(text + "\n")
            return
        left = f"{text}\n".encode(sys.stderr.encoding, "backslashreplace")
        number = sys.stderr.fileno()
        poll = select.poll()
        poll.register(number, select.POLLOUT)
        # With no reader, a write would end a host that has given SIGPIPE its default action.
        while left and any(not events & select.POLLERR for _, events in poll.poll(0)):
            left = left[os.write(number, left[:_ATOMIC_BYTES]) :]


def guard_warnings() -> None:
    """Sends our warnings through `write_line`, if the host has not set up logging."""
    if logging.lastResort:
        logging.lastResort.addFilter(_write_if_ours)


def _write_if_ours(record: logging.LogRecord) -> bool:
    """Takes our records, and those that the stock exporters log on our threads."""
    if record.name != "otel_opscope" and not (record.threadName or "").startswith("opscope-"):
        return True
    with suppress(Exception):
        write_line(logging.Formatter().format(record))
    return False
