"""Options that several commands take, and how a library's failure becomes one line."""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

DTYPES = {
    "float32": ("fp32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "half"),
    "float64": ("fp64", "double"),
    "auto": (),
}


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


def require(*packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ValueError(f"needs {' and '.join(missing)}: pip install 'otel-opscope[demo]'")


@contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """torch and transformers report bad input with many kinds of exception, and at length."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:300]
        raise ValueError(f"{subject}: {cause or type(error).__name__}") from None
