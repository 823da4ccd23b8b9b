"""How the commands read a SOURCE and write a result."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from otel_opscope.cli.diagnostics import tell
from otel_opscope.data.step import StepRecord
from otel_opscope.formats.text.files import write_atomically
from otel_opscope.report.layout import printable
from otel_opscope.results import Profile, read_profile_from, source_name
from otel_opscope.runtime.settings import read_options, read_settings
from otel_opscope.writers import BINARY

SOURCE_HELP = "a file in any known format, - for standard input, or a running process's URL"
MAX_SHOWN_WARNINGS = 20
_BAR_AFTER_BYTES = 4 << 20


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)


def add_output(parser: argparse.ArgumentParser) -> None:
    told = "write here, making any missing folders (default: standard output)"
    parser.add_argument("-o", "--output", metavar="FILE", help=told)


def read_source(
    source: str,
    on_step: Callable[[StepRecord], None] | None = None,
    warn: Callable[[str], None] | None = None,
) -> Profile:
    """Reads a SOURCE. Warnings wait for the end, so that a bad file gives one line and no more."""
    warnings: list[str] = []
    options = replace(
        read_options(read_settings({})), on_step=on_step, warn=warn or warnings.append
    )
    with _ProgressBar(printable(source_name(source))) as bar:
        profile = None
        with contextlib.suppress(MemoryError):  # its traceback would hold on to all that was read
            profile = read_profile_from(source, options, bar.show if sys.stderr.isatty() else None)
    if profile is None:
        raise ValueError(f"{source_name(source)}: there is not enough memory to read it")
    if (more := len(warnings) - MAX_SHOWN_WARNINGS) > 0:
        warnings[MAX_SHOWN_WARNINGS:] = [f"{more:,} more warnings; `opscope validate` lists all"]
    for warning in warnings:
        tell(f"{source_name(source)}: {warning}")
    return profile


class _ProgressBar(contextlib.ExitStack):
    """Shows how much of a large source has been read, and is erased at the end."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._bar: Any = None

    def show(self, done: int, total: int | None) -> None:
        if self._bar is None and done >= _BAR_AFTER_BYTES:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                *progress.Progress.get_default_columns()[1:],
                progress.DownloadColumn(),
                console=console.Console(stderr=True),
                transient=True,
            )
            self._bar.add_task(self._name, total=total, completed=done)
            self.enter_context(self._bar)
        elif self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done)


def write_result(content: bytes, format: str, output: str | None) -> None:
    if output not in (None, "-"):
        write_atomically(str(output), content)
    elif format not in BINARY:
        sys.stdout.write(content.decode())
    elif sys.stdout.isatty():
        raise ValueError(f"{format} is not text; give -o FILE, or redirect standard output")
    else:
        sys.stdout.buffer.write(content)
