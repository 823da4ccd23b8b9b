"""`opscope doctor`: says what would be instrumented and exported, and how to mend the rest."""

import argparse
import sys
from itertools import chain

from otel_opscope.cli.doctor import checks
from otel_opscope.cli.doctor.command import command_finding
from otel_opscope.report.layout import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opscope doctor [-- COMMAND...]"
    told = "also says whether this program, such as llama-server, can be reached"
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help=told)
    parser.epilog = "Run it with the server's Python and environment. It exits 1 if a check fails."


def run(chosen: argparse.Namespace) -> int:
    failed = False
    command = chosen.words[1:] if chosen.words[:1] == ["--"] else chosen.words
    first = [command_finding(command[0])] if command else []
    is_native = any(each.subject.startswith("llama.cpp") for each in first)
    for finding in chain(first, checks.findings(with_python=not is_native)):
        print(printable(f"{finding.verdict:<5} {finding.subject}: {finding.text}"))
        if finding.fix:
            print(printable(f"      fix: {finding.fix}"))
        sys.stdout.flush()
        failed |= finding.verdict == "FAIL"
    return int(failed)
