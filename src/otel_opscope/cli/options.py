"""Options that several commands take."""

import argparse
from collections.abc import Callable, Collection
from contextlib import suppress

from otel_opscope.runtime.settings import Settings, read_settings

DEFAULT_PORT = 9464
PEAK_VARIABLES = "OPSCOPE_PEAK_FLOPS_PER_SECOND and OPSCOPE_PEAK_BYTES_PER_SECOND"
DTYPES = {
    "float32": ("fp32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "half"),
    "float64": ("fp64", "double"),
    "auto": (),
}


def add_url(parser: argparse.ArgumentParser) -> None:
    default = f"http://127.0.0.1:{DEFAULT_PORT}"
    told = f"where the process serves: a URL, HOST:PORT, or a local PORT (default: {default})"
    parser.add_argument("url", metavar="URL", nargs="?", default=default, help=told)


def add_format(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    told = f"{', '.join(names)} (default: text)"
    parser.add_argument(
        "--format", metavar="FORMAT", type=str.lower, choices=names, default="text", help=told
    )


def add_address(parser: argparse._ActionsContainer) -> None:
    """Adds --host and --port, which `given_settings` reads."""
    told = "the address to serve on (default: OPSCOPE_HOST, or 127.0.0.1)"
    parser.add_argument("--host", metavar="H", help=told)
    told = f"the port to serve on; 0 takes a free one (default: OPSCOPE_PORT, or {DEFAULT_PORT})"
    parser.add_argument("--port", metavar="N", type=between(0, 65535), help=told)


def between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text!r}")
        return int(text)

    return parse


def number_between(low: float, high: float, suffix: str = "") -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if low <= (number := float(text.removesuffix(suffix))) <= high:
                return number
        raise argparse.ArgumentTypeError(f"must be from {low:g} to {high:,.0f}, not {text!r}")

    return parse


def dtype_named(text: str) -> str:
    wanted = text.lower().removeprefix("torch.")
    for name, aliases in DTYPES.items():
        if wanted in (name, *aliases):
            return name
    raise ValueError(f"--dtype must be one of {', '.join(DTYPES)}, not {text!r}")


def given_settings(chosen: argparse.Namespace) -> Settings:
    """The settings, in which --host and --port win over their variables."""
    given = {name: getattr(chosen, name) for name in ("host", "port")}
    return read_settings({name: value for name, value in given.items() if value is not None})


def port_of(settings: Settings) -> int:
    return DEFAULT_PORT if settings.port is None else settings.port
