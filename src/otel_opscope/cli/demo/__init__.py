"""Answers four prompts with a transformers model, prints the report of where the
time went, and writes it as a page.

It needs torch and transformers: pip install 'otel-opscope[demo]'. No code from
the model's repository is run, and a model with no tokenizer gets random tokens.
If the CPU's peaks are not known, it runs `opscope peaks` first.

It times the ops of every prefill and of one decode step in four, which is far
more than the default budget allows. Warm-up is shown apart. Ctrl-C stops
generating, and still reports.

The usual settings apply. With OTEL_EXPORTER_OTLP_ENDPOINT the run is sent
there. With OPSCOPE_PORT it can be scraped, and on a terminal it goes on
serving after the report, until Ctrl-C.

example:
  opscope demo --device cuda --batch 8 --seconds 30 --save run.json

exit status: 0, or 2 if the model cannot be loaded or run, or the port is taken.
"""

import argparse
import contextlib
import itertools
import os
import socket
import sys
import tempfile
import threading
import time
from math import inf
from typing import TYPE_CHECKING

from otel_opscope import api
from otel_opscope.cli import peaks
from otel_opscope.cli.diagnostics import blamed_on, require, tell
from otel_opscope.cli.options import DTYPES, between, port_of
from otel_opscope.ops.measured_peaks import read_measured
from otel_opscope.report.layout import as_text, plural, printable
from otel_opscope.report.text import warm_up_note
from otel_opscope.results import Profile
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import Settings, read_settings

if TYPE_CHECKING:
    from otel_opscope.cli.demo.model import DemoModel

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PAGE = "opscope-demo.html"
_DETAIL_EVERY = {"prefill": 1, "decode": 4}
_FLUSH_SECONDS = 10
_SERVING_BUDGET = 0.03  # the page refreshes as often as the budget allows
_ROUNDS, _NEW_TOKENS, _WARM_UP_TOKENS = 4, 40, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    told = f"a Hugging Face id or a model's folder (default: {DEFAULT_MODEL})"
    add("--model", default=DEFAULT_MODEL, metavar="ID_OR_FOLDER", help=told)
    add("--device", default="cpu", help="a torch device, such as cuda or mps (default: cpu)")
    add("--dtype", help=f"{', '.join(DTYPES)} (default: float32 on a CPU, else the model's own)")
    told = "prompts at a time, up to 4096 (default: 1)"
    add("--batch", metavar="N", type=between(1, 4096), default=1, help=told)
    told = "go on generating for this long (default: stop after the four prompts)"
    add("--seconds", metavar="N", type=between(0, 10**9), default=0, help=told)
    add("--save", metavar="FILE", help="also save the profile here, without the warm-up")
    add("--page", metavar="FILE", help=f"where to write the page (default: {DEFAULT_PAGE})")
    told = "serve the live page on OPSCOPE_PORT, or 9464, and generate until Ctrl-C or --seconds"
    add("--serve", action="store_true", help=told)


def run(chosen: argparse.Namespace) -> int:
    require("torch", "transformers")
    settings = read_settings({})
    if not settings.enabled:
        raise ValueError("OPSCOPE_ENABLED is off, so nothing would be timed")
    port = _free_port(settings) if chosen.serve else settings.port
    tell(f"Loading {chosen.model}...")
    from otel_opscope.cli.demo.model import DemoModel

    demo = DemoModel(chosen.model, chosen.device, chosen.dtype, chosen.batch)
    if demo.on_cpu:
        _find_roofs(settings)
    if chosen.serve:
        api.start(port=port, budget=max(settings.budget, _SERVING_BUDGET))
    else:
        api.start()
    process.governor.detail_every = dict(_DETAIL_EVERY)
    api.instrument(demo.model)

    tell("Warming up...")
    demo.generate(0, _WARM_UP_TOKENS)
    warm_up = api.snapshot()
    api.reset()
    with contextlib.suppress(KeyboardInterrupt):  # report what has run so far
        if chosen.serve:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            tell(f"The live page is at http://{host}:{port}/ (Ctrl-C stops)")
        _generate(demo, chosen.seconds or (inf if chosen.serve else 0), quietly=chosen.serve)
    profile = api.snapshot()

    sys.stdout.write(profile.report() + _footnotes(profile, warm_up, demo.on_cpu))
    sys.stdout.flush()
    if chosen.save:
        profile.save(chosen.save)
    print(printable(f"The page: {_write_page(profile, chosen.page)}"), flush=True)
    if not api.flush(_FLUSH_SECONDS):
        tell("Some spans or metrics did not reach the OTLP endpoint.")
    # A script must not be kept waiting.
    if port and not chosen.serve and sys.stdin and sys.stdin.isatty():
        tell(f"Serving the page and /metrics on port {port} until you press Ctrl-C.")
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()
    api.shutdown()
    return 0


def _free_port(settings: Settings) -> int:
    """The port to serve on. A host runs on if its port is taken, but here that is an error."""
    host, port = settings.host, port_of(settings)
    with blamed_on(f"cannot serve on {host} port {port}, which OPSCOPE_PORT changes"):
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as trial:
            return int(trial.getsockname()[1])


def _write_page(profile: Profile, chosen: str | None) -> str:
    path = chosen or DEFAULT_PAGE
    if not chosen and not os.access(os.curdir, os.W_OK):
        path = os.path.join(tempfile.mkdtemp(), DEFAULT_PAGE)
    profile.save(path, "html")
    return os.path.abspath(path)


def _find_roofs(settings: Settings) -> None:
    are_configured = settings.peak_flops_per_second and settings.peak_bytes_per_second
    if are_configured or not settings.measure_peaks or read_measured():
        return
    try:
        peaks.keep(peaks.measure()[0])
    except (OSError, ValueError) as error:
        tell(f"Going on without roofs: {error}")


def _generate(demo: "DemoModel", seconds: float, *, quietly: bool) -> None:
    until = time.monotonic() + seconds
    for turn in itertools.count(1):
        of = f"/{_ROUNDS}" if not seconds else ""
        answer = demo.generate(turn, _NEW_TOKENS)
        if not quietly:  # or the address would scroll away
            tell(f"[{turn}{of}] {answer[:88]}")
        if turn >= _ROUNDS and time.monotonic() >= until:
            return


def _footnotes(profile: Profile, warm_up: Profile, on_cpu: bool) -> str:
    detailed = sum(row.detailed for row in profile.steps)
    steps = plural(sum(row.count for row in profile.steps), "warm step")
    lines = [
        f"Detailed {detailed:,} of {steps}, far more than the default budget would allow.",
        warm_up_note(warm_up),
    ]
    if not (on_cpu or any(row.flops for row in profile.bricks)):
        lines.append(
            "No op has a device time, so there is no roofline. On an NVIDIA GPU, "
            "OPSCOPE_DEVICE_TIMING=full gives one; it is experimental."
        )
    return as_text(lines)
