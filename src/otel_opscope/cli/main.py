"""The `opscope` command: finds the subcommand, runs it, and turns its failure into one line.

Each subcommand is a module with `add_arguments` and `run`, and its docstring is its `--help`. The
first paragraph is shown above the options and the rest below, as written, so keep to 80 columns.
"""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from otel_opscope.cli.diagnostics import discard_output
from otel_opscope.data.version import VERSION
from otel_opscope.report.layout import printable
from otel_opscope.runtime.stderr import write_line

COMMANDS = {
    "demo": "generate text with a real model, and show where its time goes",
    "run": "instrument a program and its child processes, with no change to its code",
    "top": "watch a running process's tok/s and bricks in the terminal",
    "why": "name the cause of a running process's slowdown, from its own history",
    "record": "take a close look at a running process for some seconds",
    "report": "show or convert a profile",
    "diff": "say what changed between two profiles, and why",
    "export": "send a profile over OTLP, print it for Prometheus, or follow it as it grows",
    "merge": "add up several profiles",
    "validate": "list what is inconsistent in a profile",
    "peaks": "measure the CPU's peak FLOP/s and bytes/s, and keep them for later runs",
    "shapes": "work out a model's best possible tok/s, and whether it fits a device",
    "doctor": "check the set-up, and say how to mend what is wrong",
    "stack": "write out the files of the Collector, Prometheus and Grafana stack",
}
_EPILOG = """\
`opscope COMMAND --help` describes each command.

Results go to standard output. Warnings, and a progress bar on a terminal, go
to standard error.

exit status:
  0    done
  1    a check found something, or some data was not delivered
  2    bad usage or bad input; one line says where and why
  130  interrupted by Ctrl-C
  141  standard output was closed, as by `head`
"""
_BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, printable(f"{self.prog}: {message} (see {self.prog} --help)") + "\n")


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser(arguments[0] if arguments else None)
    chosen = parser.parse_args(arguments)
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return _BAD_INPUT
    try:
        status: int = chosen.run(chosen)
        if sys.stdout:  # None, if it was closed when we were started
            sys.stdout.flush()
    except BrokenPipeError:  # as in `opscope report big.json | head`
        discard_output()
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except MemoryError:  # said below, once the traceback has let go of what was read
        cause = "there is not enough memory for this input"
    except (OSError, ValueError) as error:
        cause = _cause(error)
    else:
        return status
    write_line(printable(f"opscope {chosen.command}: {cause}"))
    return _BAD_INPUT


def _parser(wanted: str | None) -> argparse.ArgumentParser:
    about = "Shows which ops a served model's time goes to, and how fast each could be."
    parser = _Parser(prog="opscope", description=about, epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"opscope {VERSION}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == wanted:  # the others' imports would only slow it down
            module = importlib.import_module(f"otel_opscope.cli.{name}")
            # `python -OO` leaves docstrings out.
            command.description, _, command.epilog = (module.__doc__ or summary).partition("\n\n")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return str(error)
