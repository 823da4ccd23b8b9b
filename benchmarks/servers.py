"""Starts `transformers serve` with SmolLM2, bare or under `opscope run`."""

import os
import resource
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from otel_opscope.cli.demo import DEFAULT_MODEL

_MEMORY_LIMIT = 8 << 30


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url) as response:
        return response.read() is not None
    return False


def launcher(port: str, *options: str) -> list[str]:
    return [sys.executable, "-m", "otel_opscope", "run", "--port", port, *options, "--"]


class Server(AbstractContextManager["Server"]):
    def __init__(
        self, prefix: Sequence[str], options: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        """Returns once it is ready."""
        port, start = free_port(), time.monotonic()
        self.url = f"http://127.0.0.1:{port}"
        serve = [str(Path(sys.executable).with_name("transformers")), "serve", DEFAULT_MODEL]
        self._process = subprocess.Popen(
            [*prefix, *serve, "--host", "127.0.0.1", "--port", port, *options],
            env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT,) * 2),
        )
        while not answers(f"{self.url}/health"):
            if self._process.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(0.02)
        self.start_up_seconds = time.monotonic() - start

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()

    def megabytes(self) -> list[float]:
        """The anonymous memory of each process, parents first. Mapped files come and go."""
        return list(_megabytes(str(self._process.pid)))


def _megabytes(pid: str) -> Iterator[float]:
    folder = Path("/proc", pid)
    fields = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
    yield int(fields["RssAnon"].split()[0]) * 1024 / 1e6
    children = (pid for each in folder.glob("task/*/children") for pid in each.read_text().split())
    for child in sorted(children, key=int):
        yield from _megabytes(child)
