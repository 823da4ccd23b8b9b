"""The overhead of `opscope top` on the process that it watches."""

import argparse
import os
import pty
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

import otel_opscope as opscope
from benchmarks import smollm
from otel_opscope.runtime import server
from otel_opscope.runtime.settings import Settings

LABEL_SETS = 900
polls: list[tuple[float, float]] = []
"""When each request was answered, and the processor time that it took."""


def _time_requests() -> None:
    """Each has a thread of its own, whose whole processor time is the overhead."""
    answer = server._Listener.process_request_thread

    def timed(*arguments: object) -> None:
        answer(*arguments)
        polls.append((time.monotonic(), time.thread_time()))

    server._Listener.process_request_thread = timed


@contextmanager
def _top(port: int) -> Iterator[None]:
    ours, theirs = pty.openpty()

    def drain() -> None:
        with suppress(OSError):
            while os.read(ours, 1 << 16):
                pass

    command = [sys.executable, "-m", "otel_opscope", "top", str(port)]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as child:
        os.close(theirs)
        threading.Thread(target=drain, daemon=True).start()
        try:
            yield
        finally:
            child.terminate()


def _watch(port: int, generate: Callable[[], object], seconds: float, title: str) -> None:
    """Whole periods between polls are counted, from the second on: that one comes at once."""
    polls.clear()
    start = time.monotonic()
    with _top(port):
        while (elapsed := time.monotonic() - start) < seconds or len(polls) < 3:
            if elapsed > seconds + 300:
                raise SystemExit("`opscope top` did not poll three times")
            generate()
    _, *counted, (end, _) = polls
    spent, span = sum(seconds for _, seconds in counted), end - counted[0][0]
    budget = Settings().budget
    print(
        f"  {title}: {1e3 * spent / len(counted):.1f} ms a poll, "
        f"every {span / len(counted):.1f} s, is {spent / span:.2%} of wall time; "
        f"target under {budget:.1%}: {'met' if spent / span < budget else 'MISSED'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each size of profile")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    _time_requests()
    model = smollm.load()
    opscope.start(port=port)
    opscope.instrument(model)
    generate = smollm.generating(model, 16)
    generate()
    print("Top (watching SmolLM2-135M generate)", flush=True)
    _watch(port, generate, seconds, f"{len(opscope.snapshot().bricks)} rows of bricks")
    for number in range(LABEL_SETS):
        for call in range(1, 9):
            opscope.brick(f"Brick{number}", flops=1, bytes=1).record(seconds=call * 1e-6)
    _watch(port, generate, seconds, f"{len(opscope.snapshot().bricks)} rows of bricks")


if __name__ == "__main__":
    main()
