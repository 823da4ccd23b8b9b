"""Adds up several profiles, such as those of a job's ranks or replicas.

The sums are exact, and the order of the sources makes no difference. They may
be in different formats, except that PGO profiles merge only with each other.
`opscope report --help` describes the formats.

example:
  opscope merge rank0.json rank1.json -o all.json

exit status: 0, or 2 if the sources cannot be read or merged. FILE is then left
as it was.
"""

import argparse
import os

from otel_opscope.cli.diagnostics import tell
from otel_opscope.cli.sources import SOURCE_HELP, read_source, write_result
from otel_opscope.results import Profile, source_name
from otel_opscope.writers import WRITERS, render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=SOURCE_HELP)
    parser.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="write here; - is standard output"
    )
    parser.add_argument(
        "--format",
        metavar="FORMAT",
        type=str.lower,
        choices=WRITERS,
        help=f"{', '.join(WRITERS)} (default: json; for PGO profiles pgo, or pgo-binary if FILE "
        "ends in .pkl, .pickle or .bin)",
    )


def run(chosen: argparse.Namespace) -> int:
    if chosen.sources.count("-") > 1:
        raise ValueError("standard input can be read only once")
    parts = [read_source(source) for source in chosen.sources]
    names = {part.pgo is not None: name for name, part in zip(chosen.sources, parts, strict=True)}
    if len(names) > 1:
        raise ValueError(
            f"{source_name(names[True])} is a PGO profile and {source_name(names[False])} is not; "
            "unlike kinds cannot be merged"
        )
    merged = Profile.merge(parts)
    format = chosen.format or _default_format(merged, chosen.output)
    write_result(render(merged, format), format, chosen.output)
    modules = sorted({part.pgo.module_name for part in parts if part.pgo})
    if merged.pgo and len(modules) > 1:
        tell(f"The modules differ ({', '.join(modules)}); kept the name {merged.pgo.module_name}")
    return 0


def _default_format(merged: Profile, output: str) -> str:
    if merged.pgo is None:
        return "json"
    # machine-dialect takes files with these endings for pickles, whatever they hold.
    return "pgo-binary" if os.path.splitext(output)[1] in (".pkl", ".pickle", ".bin") else "pgo"
