"""Takes a close look at a running process: times the ops of many more steps for
some seconds, with no restart, and prints the report of those seconds.

Recording is the one exception to the overhead budget: it aims to slow the steps
by 10%. Ctrl-C ends it early, and still reports and saves. One recording runs at
a time, and it keeps at most 200,000 calls for the trace.

Only a client on the server's own machine may record. Run this in the server's
container, or go through `kubectl port-forward` or `ssh -L`.

example:
  opscope record 9464 --seconds 30 -o slow.json --trace calls.json

exit status: 0, or 2 if the process does not answer, refuses, or ends first.
"""

import argparse
import json
import os
import re
import sys
import time
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from otel_opscope.cli.diagnostics import tell
from otel_opscope.cli.options import add_url, number_between
from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.saved import reader
from otel_opscope.formats.text.files import check_writable, read_limited, write_atomically
from otel_opscope.formats.text.streams import plain_stream
from otel_opscope.formats.text.urls import TIMEOUT_SECONDS, process_url
from otel_opscope.report.layout import duration, plural
from otel_opscope.report.text import text_report
from otel_opscope.runtime.recording.window import DEFAULT_SECONDS, LEAST_SECONDS, MOST_SECONDS
from otel_opscope.runtime.settings import read_options, read_settings

_LEAST_POLL_SECONDS, _MOST_POLL_SECONDS = 0.05, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument(
        "--seconds",
        metavar="N",
        type=number_between(LEAST_SECONDS, MOST_SECONDS),
        default=DEFAULT_SECONDS,
        help=f"how long, from {LEAST_SECONDS} to {MOST_SECONDS} (default: {DEFAULT_SECONDS})",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="save the profile here, for report or diff"
    )
    parser.add_argument(
        "--trace", metavar="FILE", help="save each call here, as a trace for ui.perfetto.dev"
    )


def run(chosen: argparse.Namespace) -> int:
    url = re.sub(r"(/(metrics|profile|report|record))?/*([?#].*)?$", "", process_url(chosen.url))
    _check_places([path for path in (chosen.output, chosen.trace) if path is not None])
    options = read_options(read_settings({}))
    status = _status(url, f"?seconds={chosen.seconds}", "POST")
    try:
        tell(f"Recording for {chosen.seconds:g} s, which slows the steps by about 10%.")
        status = _wait(url, status)
    except KeyboardInterrupt:
        status = _wait(url, _status(url, "?stop", "POST"))
    except OSError as error:
        raise OSError(f"{error}; if the process has ended, the recording is lost") from None
    saved = _ask(url, "/profile")
    profile = reader.read(plain_stream(iter([saved])), options)
    # Files first: they must not be lost to a pipe that closes.
    if chosen.output:
        write_atomically(chosen.output, saved)
    if chosen.trace:
        write_atomically(chosen.trace, _ask(url, "/trace"))
    sys.stdout.write(f"{text_report(profile)}{_account(status, profile)}\n")
    return 0


def _check_places(paths: list[str]) -> None:
    if "-" in paths:
        raise ValueError("standard output is for the report; name a file")
    for path in paths:
        check_writable(path)
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError("the profile and the trace need a file each")


def _wait(url: str, status: dict[str, Any]) -> dict[str, Any]:
    began = status["began_unix_seconds"]
    while (left := status["seconds_left"]) is not None:
        time.sleep(min(left, _MOST_POLL_SECONDS) + _LEAST_POLL_SECONDS)
        if (status := _status(url))["began_unix_seconds"] != began:
            raise ValueError(f"{url}: another recording has taken this one's place")
    return status


def _status(url: str, query: str = "", method: str = "GET") -> dict[str, Any]:
    answer = _ask(url, query, method)
    if not answer.startswith(b'{"began_unix_seconds"'):
        raise ValueError(f"{url}: what answers there is not opscope")
    return dict(json.loads(answer))


def _ask(url: str, rest: str, method: str = "GET") -> bytes:
    request = Request(f"{url}/record{rest}", method=method)
    try:  # never through a proxy, since only loopback may record
        with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as response:
            return read_limited(response)
    except HTTPError as error:
        with error:
            is_explained = error.code != 405 and error.headers.get_content_type() == "text/plain"
            cause = error.readline(300).decode(errors="replace").strip() if is_explained else ""
        raise OSError(f"{url}: {cause or f'it takes no recordings ({error})'}") from None
    except (OSError, HTTPException) as error:
        raise OSError(f"{url}: it does not answer ({getattr(error, 'reason', error)})") from None


def _account(status: dict[str, Any], profile: Aggregates) -> str:
    """The last line of the output: how much was recorded, and with what overhead."""
    recorded = f"Recorded {status['seconds']:.3g} s"
    detailed, steps, overhead_ns = (
        sum(getattr(row, name) for row in profile.steps)
        for name in ("detailed", "count", "recording_ns")
    )
    if not steps:
        return f"{recorded}, in which no step ended."
    return (
        f"{recorded}: detailed {detailed:,} of {plural(steps, 'step')} and kept "
        f"{plural(status['calls'], 'call')}, with an overhead of {duration(overhead_ns)}."
    )
