"""`opscope run`: starts a command with us inside, and exports the numbers of all its processes."""

import argparse
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from otel_opscope.cli.diagnostics import discard_output
from otel_opscope.cli.options import between, given_settings, port_of
from otel_opscope.cli.peaks.automatic import ensure_peaks
from otel_opscope.cli.run.child import Child, end_like
from otel_opscope.cli.run.preloading import prepare_preload, why_not_preloaded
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
    add = parser.add_argument
    add("--host", metavar="H", help="where to serve the metrics; default: 127.0.0.1")
    add("--port", metavar="N", type=between(0, 65535), help="default: 9464; 0 takes a free one")
    add("--save", metavar="FILE", help="write the profile here when the command ends")
    add("--report", action="store_true", help="detail more steps, and print a report at the end")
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
        _check_writable(Path(chosen.save))

    if os.getpid() == 1:  # a container's first process is not ended by a signal it does not handle
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    why_no_peaks = ensure_peaks(settings)
    listening, preload = listen(), prepare_preload()
    variables = _environment(settings, details_more=chosen.report)
    child, launcher = Child(command, variables | (preload.variables if preload else {})), None
    try:
        # Only now, since its imports would delay the start.
        from otel_opscope.cli.run.launcher import Launcher

        launcher = Launcher(*listening, settings)
        if preload:
            launcher.read_native_servers(preload, details_more=chosen.report)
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


def _check_writable(path: Path) -> None:
    """Refuses a --save path that cannot be written now, and not after a day of serving."""
    if path.is_dir():
        raise ValueError(f"{path}: it is a folder")
    existing = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not (os.access(existing, os.W_OK) and (existing == path or existing.is_dir())):
        raise ValueError(f"{path}: it cannot be written")


def _print(report: str) -> None:
    try:
        print(report, end="", flush=True)
    except OSError as error:
        discard_output()
        _say(f"the report could not be written: {error.strerror}")


def _say(text: str) -> None:
    write_line(printable(f"opscope: {text}"))
