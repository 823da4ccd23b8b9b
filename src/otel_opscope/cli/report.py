"""Shows where a profile's time went, or converts it to another format.

SOURCE's format is found from its content, never its name. It may be a saved
profile, JSON Lines steps, a torch.profiler trace, trueno's pmat bricks or
tiles, rlx-metal's encode log, or machine-dialect's PGO profile. It may be
gzipped, be UTF-16, and have colour codes, log prefixes and log lines around it.
A trace or a log may be up to 64 GiB, and any other file 1 GiB.

formats:
  text         the verdict, then categories and bricks by lost time
  html         the page, as one file that works offline
  json         a saved profile, which keeps every sum
  summary      totals, then the mean time and share of each brick and category
  categories   the table of categories alone
  phases       wall, GPU and gap time of each phase, then each kernel: medians
               in order if SOURCE has single steps, else means by size
  encode       thunks by host time, and what idles the GPU if its time is known
  tiles        time, GFLOP/s and intensity for each level of tile
  pmat, pmat-tiles              trueno's files
  pgo, pgo-binary, pgo-summary  machine-dialect's JSON, pickle and text

pmat and the pgo formats need a SOURCE with bricks, and pmat-tiles one with
tiles. A PGO profile's times include callees, so it has no categories or pmat.

examples:
  opscope report trace.json
  opscope report http://127.0.0.1:9464 --format html -o page.html

exit status: 0, or 2 if SOURCE cannot be read or has nothing for that format.
FILE is then left as it was.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace

from otel_opscope.cli.options import add_format
from otel_opscope.cli.sources import add_output, add_source, read_source, write_result
from otel_opscope.data.step import StepRecord
from otel_opscope.data.step_keeper import StepKeeper
from otel_opscope.report.page.document import html_report
from otel_opscope.report.phases import median_tables
from otel_opscope.results import source_name
from otel_opscope.writers import WRITERS, render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_format(parser, WRITERS)
    add_output(parser)


def run(chosen: argparse.Namespace) -> int:
    steps: list[StepRecord] = []

    def keep(step: StepRecord) -> None:
        steps.append(replace(step, regions=(), thunks=()))

    # Medians, dispatch order and timelines need the steps themselves, which only some sources have.
    keeper = StepKeeper()
    listeners: dict[str, Callable[[StepRecord], None]] = {"phases": keep, "html": keeper}
    profile = read_source(chosen.source, listeners.get(chosen.format))
    if (kept := keeper.close_up()).steps:
        profile = replace(profile, close_up=kept)
    has_order = any(step.phases or step.kernels for step in steps)
    try:
        if chosen.format == "html":
            content = html_report(profile, source_name(chosen.source)).encode()
        else:
            content = median_tables(steps).encode() if has_order else render(profile, chosen.format)
    except ValueError as error:
        raise ValueError(f"{source_name(chosen.source)}: {error}") from None
    write_result(content, chosen.format, chosen.output)
    return 0
