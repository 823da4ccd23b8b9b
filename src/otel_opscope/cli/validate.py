"""Lists what is inconsistent in a profile, a warning a line. It prints nothing for
a sound one.

what it warns of:
  any source     no samples; a second format that is not read; a mean outside
                 its minimum and maximum; more GPU time than wall time; a brick
                 longer than any step
  saved profile  tokens that differ from the sums of its steps
  JSON Lines     phases, GPU time or a call longer than their step; a bad
                 traceparent; a start time that is not in nanoseconds
  PyTorch trace  events that were left out; no shapes; an unknown device
  pmat           totals that differ from the sums of the rows
  encode log     a table that was cut short, or whose rows exceed its total
  PGO            counts, averages and probabilities that disagree

exit status: 0 for no warnings, 1 for some, and 2 if SOURCE cannot be read.
"""

import argparse
import sys

from otel_opscope.cli.sources import add_source, read_source
from otel_opscope.report.layout import as_text, printable
from otel_opscope.report.warnings import find_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)


def run(chosen: argparse.Namespace) -> int:
    warnings: list[str] = []
    profile = read_source(chosen.source, warn=warnings.append)
    warnings += find_warnings(profile)
    sys.stdout.write(as_text(map(printable, warnings)))
    return 1 if warnings else 0
