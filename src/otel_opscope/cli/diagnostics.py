"""How the commands speak on standard error, and how a failure elsewhere becomes one line."""

import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import CompletedProcess

from otel_opscope.report.layout import printable

_LONGEST_CAUSE = 300


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def discard_output() -> None:
    """Drops standard output after a failed write, or Python would retry at exit and give 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def require(*packages: str) -> None:
    """Refuses to go on without these packages, and says how to install them."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ValueError(f"needs {' and '.join(missing)}: pip install 'otel-opscope[demo]'")


@contextmanager
def blamed_on(subject: str) -> Iterator[None]:
    """Turns any exception into one short line about `subject`, as torch's errors run long."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or _one_line(str(error))
        raise ValueError(f"{subject}: {cause or type(error).__name__}") from None


def cause_of_exit(child: CompletedProcess[str]) -> str:
    return child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"


class Complaints(logging.Handler):
    """Keeps the first warning that a logger gives within a `with` block.

    The stock OTLP exporters say why they failed only in their log, and again at every retry.
    """

    def __init__(self, logger: str) -> None:
        super().__init__(logging.WARNING)
        self.first, self._logger = "", logging.getLogger(logger)

    def __enter__(self) -> "Complaints":
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or _one_line(record.getMessage())


def _one_line(text: str) -> str:
    return " ".join(text.split())[:_LONGEST_CAUSE]
