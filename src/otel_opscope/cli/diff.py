"""Says what changed between two profiles: which bricks got slower or faster, and
whether noise or a different load explains it.

Each kind of step is compared with its own kind. If both sides are saves of one
run, the earlier is compared with what came after it. At the default budget a
short run times the ops of too few steps to tell bricks apart, so record both
sides with OPSCOPE_TRACE_EVERY=1, and give them the same requests.

example:
  OPSCOPE_TRACE_EVERY=1 opscope run --save after.json -- python generate.py
  opscope diff before.json after.json --fail-over 5

exit status: 0; 1 if --fail-over is exceeded; 2 if a side cannot be read, or the
two have nothing to compare.
"""

import argparse
import sys

from otel_opscope.cli.diagnostics import tell
from otel_opscope.cli.options import add_format, number_between
from otel_opscope.cli.sources import SOURCE_HELP, add_output, read_source, write_result
from otel_opscope.report.diff.as_html import diff_html
from otel_opscope.report.diff.as_json import diff_json
from otel_opscope.report.diff.as_text import diff_text
from otel_opscope.report.diff.profiles import compare_saves
from otel_opscope.report.diff.wording import regression
from otel_opscope.results import source_name

_WRITERS = {"text": diff_text, "json": diff_json, "html": diff_html}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", help=SOURCE_HELP)
    parser.add_argument("after", metavar="AFTER", help="the profile to compare with it")
    parser.add_argument(
        "--fail-over",
        metavar="PERCENT",
        type=number_between(0, 1e6, suffix="%"),
        help="exit 1 if any kind of step is slower by more than this, and not by noise or load "
        "(default: never)",
    )
    add_format(parser, _WRITERS)
    add_output(parser)


def run(chosen: argparse.Namespace) -> int:
    if chosen.before == chosen.after == "-":
        raise ValueError("only one of BEFORE and AFTER can be standard input")
    names = source_name(chosen.before), source_name(chosen.after)
    diff = compare_saves(read_source(chosen.before), read_source(chosen.after), names)
    write_result(_WRITERS[chosen.format](diff).encode(), chosen.format, chosen.output)
    worst = diff.worst
    if chosen.fail_over is None or worst.real_percent <= chosen.fail_over:
        return 0
    sys.stdout.flush()  # so that the reason comes last in a CI log
    tell(f"{regression(worst)}; the limit is {chosen.fail_over:g}%")
    return 1
