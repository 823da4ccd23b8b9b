"""Shows a running process's tok/s, verdict and bricks in the terminal, live.

The figures are for the last minute that it has watched. Until there are some,
and while the process is idle, it shows everything so far, and says so. It waits
for a process that is not there yet. If it loses one, as after 5 s of silence,
it keeps the last figures and tries again.

Polls are spaced so that answering them takes at most 0.25% of the process's
time, so one with many label sets is polled less often than --interval. If
standard output is not a terminal, it prints one report and exits.

keys:
  a                     switch between the last minute and everything
  Tab, Left, Right      show another model or kind of step
  j, k, Down, Up        scroll the bricks; Page Down and Page Up do too
  q, Ctrl-C             quit

example:
  opscope top gpu-7:9464

exit status: 0, or 2 if it is to print one report and nothing answers.
"""

import argparse
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace

from rich.console import Console
from rich.control import Control

from otel_opscope.cli.options import add_url, number_between
from otel_opscope.cli.sources import read_source
from otel_opscope.cli.top.keyboard import keyboard
from otel_opscope.cli.top.polling import Watch
from otel_opscope.cli.top.screen import Screen
from otel_opscope.formats.text.urls import process_url
from otel_opscope.runtime.settings import read_options, read_settings

_TICK_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument(
        "--interval",
        metavar="SECONDS",
        type=number_between(1, 3600),
        default=1.0,
        help="the least time between polls, from 1 to 3600 (default: 1)",
    )


def run(chosen: argparse.Namespace) -> int:
    url, console = process_url(chosen.url), Console()
    if not sys.stdout.isatty() or console.is_dumb_terminal:
        sys.stdout.write(read_source(url).report())
        return 0
    # A warning on standard error would tear the screen.
    options = replace(read_options(read_settings({})), warn=lambda _: None)
    watch = Watch(url, options, chosen.interval)
    threading.Thread(target=watch.run, name="opscope-top", daemon=True).start()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with suppress(KeyboardInterrupt):
        _show(watch, console)
    return 0


def _show(watch: Watch, console: Console) -> None:
    screen, drawn = Screen(watch.url, console), None
    with keyboard() as read_keys, console.screen() as terminal:
        while "quit" not in (keys := read_keys(_TICK_SECONDS)):
            for key in keys:
                screen.press(key)
            reading, now = watch.reading, time.monotonic()
            if all(size := os.get_terminal_size(sys.stdout.fileno())):
                console.size = size.columns, size.lines  # rich would believe a stale $COLUMNS
            # We may share a processor with the model, so nothing is drawn twice.
            state = (reading.taken_at, reading.trouble, console.size, reading.trouble and int(now))
            if keys or state != drawn:
                console.control(Control.home())
                terminal.update(screen.draw(reading, now))
                drawn = state
