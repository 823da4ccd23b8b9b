"""Asks a running process what has slowed it down: by how much, since when, and the
cause, with its evidence and what to try.

Nothing has to be switched on. The process keeps an hour of history, and its
latest time is compared with the fastest pace that it has kept up. A slowdown of
15% or more is given a cause, or is `unknown` with what was ruled out. The table
of `opscope diff` follows. Times of day are the server's.

example:
  opscope why gpu-7:9464 --last 10 --format json

exit status: 0 whatever it finds, and 2 if the process cannot be asked.
"""

import argparse
from itertools import islice
from urllib.parse import urlencode, urlsplit

from otel_opscope.cli.options import add_format, add_url, number_between
from otel_opscope.cli.sources import add_output, write_result
from otel_opscope.formats.text.urls import open_url, process_url
from otel_opscope.report.layout import as_text, printable

_BEGINNINGS = {"text": "Cause (", "json": '{\n  "format": "opscope-diff"'}
_MOST_CHUNKS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url(parser)
    parser.add_argument(
        "--last",
        metavar="SECONDS",
        type=number_between(1, 3600),
        default=60.0,
        help="how much of the latest time to judge, from 1 to 3600 (default: 60)",
    )
    add_format(parser, _BEGINNINGS)
    add_output(parser)


def run(chosen: argparse.Namespace) -> int:
    url = urlsplit(process_url(chosen.url))
    folder = url.path.removesuffix("/metrics").removesuffix("/profile").removesuffix("/why")
    query = urlencode({"last": chosen.last, "format": chosen.format})
    asked = url._replace(path=f"{folder.rstrip('/')}/why", query=query).geturl()
    try:
        with open_url(asked) as chunks:
            answer = b"".join(islice(chunks, _MOST_CHUNKS)).decode(errors="replace")
    except OSError as error:
        raise OSError(str(error).replace(asked, chosen.url, 1)) from None
    if not answer.startswith(_BEGINNINGS[chosen.format]):
        raise ValueError(f"{chosen.url}: what answers there is not opscope")
    write_result(
        as_text(map(printable, answer.splitlines())).encode(), chosen.format, chosen.output
    )
    return 0
