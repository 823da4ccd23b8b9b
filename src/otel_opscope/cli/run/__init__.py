"""Runs a command with its models timed, in all of its processes and with no change
to its code, and serves the live page and /metrics for it.

It finds torch, transformers, vLLM, SGLang, ONNX Runtime and llama.cpp. Spans go
to OTEL_EXPORTER_OTLP_ENDPOINT, if that is set. The first line on standard error
says where everything goes; if nothing was timed, the last one says so. The
first run on a kind of CPU takes under a second to measure its peaks. A bad
OPSCOPE_* variable gives a warning, and is ignored.

Install otel-opscope for the Python that COMMAND uses. It is reached through
PYTHONPATH, and llama.cpp through LD_PRELOAD, so a start script must add to
those and not replace them. Python started with -I, -E or -S is not reached. A
program built for musl or a much older glibc does not start with our LD_PRELOAD:
put `env -u LD_PRELOAD` before it.

Standard streams and signals pass through. Keep COMMAND in the foreground, since
serving ends when it does. If opscope is killed, Linux sends COMMAND SIGTERM,
unless it is one of llama.cpp's programs, which go on. Under systemd, socket
activation works, and Type=notify and the watchdog need NotifyAccess=all.

examples:
  opscope run -- transformers serve HuggingFaceTB/SmolLM2-135M-Instruct
  opscope run --report --save run.json -- python generate.py

exit status: COMMAND's own, or the signal that ended it. It is 2 if COMMAND
cannot be started, or if it succeeded and --save failed.
"""

import argparse
import gc
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from otel_opscope.cli.diagnostics import discard_output
from otel_opscope.cli.options import add_address, given_settings, port_of
from otel_opscope.cli.peaks.automatic import ensure_peaks
from otel_opscope.cli.run.child import Child, end_like
from otel_opscope.cli.run.preloading import prepare_preload, why_not_preloaded
from otel_opscope.formats.text.files import check_writable
from otel_opscope.report.layout import printable
from otel_opscope.runtime.attach import bootstrap
from otel_opscope.runtime.settings import (
    ATTACH_VARIABLE,
    REPORT_VARIABLE,
    Settings,
    unset_bad_variables,
)
from otel_opscope.runtime.stderr import write_line
from otel_opscope.runtime.tree.address import listen

_NOT_REACHED = (
    "no model was reached, so nothing was timed. If one ran, see that nothing replaces PYTHONPATH "
    "or LD_PRELOAD or clears the environment on the way to it, and try `opscope doctor -- COMMAND`"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "opscope run [--host H] [--port N] [--save FILE] [--report] -- COMMAND..."
    add_address(parser)
    add = parser.add_argument
    add("--save", metavar="FILE", help="save the profile of all processes here when COMMAND ends")
    told = "print a report at the end; for it, early steps are detailed far above the budget"
    add("--report", action="store_true", help=told)
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def run(chosen: argparse.Namespace) -> int:
    command = chosen.words[1:] if chosen.words[:1] == ["--"] else chosen.words
    if not command:
        raise ValueError("no command was given, as in: opscope run -- python server.py")
    for complaint in unset_bad_variables():
        _say(complaint)
    settings = given_settings(chosen)
    if not settings.enabled:
        _say("OPSCOPE_ENABLED is off, so nothing is timed")
        return end_like(Child(command, {}).wait())
    settings = replace(settings, port=port_of(settings))
    if chosen.save:
        check_writable(chosen.save)

    if os.getpid() == 1:  # a container's first process is not ended by a signal it does not handle
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    why_no_peaks = ensure_peaks(settings)
    listening, preload = listen(), prepare_preload()
    variables = _environment(settings, details_more=chosen.report)
    child, launcher = Child(command, variables | (preload.variables if preload else {})), None
    try:
        # Imported after the command has started, which it would otherwise delay.
        from otel_opscope.cli.run.launcher import Launcher

        launcher = Launcher(*listening, settings)
        if preload:
            launcher.read_native_servers(preload, details_more=chosen.report)
        gc.freeze()  # or a full collection would walk our imports, on a core that the model wants
        _say(launcher.destinations())
        if not preload and "llama" in Path(command[0]).name and (why_not := why_not_preloaded()):
            _say(why_not)
        if why_no_peaks:
            _say(why_no_peaks)
    except Exception as error:  # the command is running, and must not suffer for it
        listening[0].close()
        _say(f"metrics are not exported: {error}")
    status = child.wait()
    try:
        if launcher:
            launcher.conclude()
            if not launcher.has_timed:
                _say(_NOT_REACHED)
            if chosen.save:
                launcher.profile.save(chosen.save)
    except (OSError, ValueError) as error:
        if not status:
            raise
        _say(str(error))
    finally:
        if launcher and chosen.report:
            child.stop_passing_signals()  # a reader may keep us waiting
            _print(launcher.report())
    return end_like(status)


def _environment(settings: Settings, *, details_more: bool) -> dict[str, str]:
    folder = str(Path(bootstrap.__file__).parent)
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
        "OPSCOPE_PORT": str(settings.port),
        ATTACH_VARIABLE: "1",
        REPORT_VARIABLE: "1" if details_more else "",
    }


def _print(report: str) -> None:
    try:
        print(report, end="", flush=True)
    except OSError as error:
        discard_output()
        _say(f"the report could not be written: {error.strerror}")


def _say(text: str) -> None:
    write_line(printable(f"opscope: {text}"))
