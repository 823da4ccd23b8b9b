"""Checks the set-up: says what would be timed and where the data would go, and how
to mend what is wrong. Run it with the server's Python and environment.

It times a trial model in a child process, names the libraries that would be
patched and the peaks that would be used, binds the metrics port, and sends an
empty export to the OTLP endpoint. Each line starts with ok, note or FAIL.

examples:
  opscope doctor
  opscope doctor -- llama-server

exit status: 0, or 1 if any line says FAIL.
"""

import argparse
import sys
from itertools import chain

from otel_opscope.cli.doctor import checks
from otel_opscope.cli.doctor.command import command_finding
from otel_opscope.report.layout import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opscope doctor [-- COMMAND...]"
    told = "also check that the llama.cpp in this program can be timed, by running its --version"
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help=told)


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
