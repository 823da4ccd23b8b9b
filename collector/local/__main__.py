"""Runs the Collector, Prometheus, Alertmanager and Jaeger's API until interrupted.

Prometheus and Alertmanager must be on the PATH. The other two are built with Go, once, into
~/.cache/otel-opscope.
"""

import argparse
import signal
import subprocess
import sys
import time
from pathlib import Path

from collector.local import programs
from collector.local.services import KINDS, ROOT, ServiceError, Stack

_PUBLISHED = {
    ("collector", 4318): "OTLP over HTTP",
    ("collector", 4317): "OTLP over gRPC",
    ("prometheus", 9090): "Prometheus",
    ("alertmanager", 9093): "Alertmanager",
    ("jaeger", 16686): "Jaeger's API",
}
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _interrupt_once(*_: object) -> None:
    """make repeats a signal that its group got, and that must not cut the stopping short."""
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m collector.local", description=__doc__)
    parser.add_argument("--build", action="store_true", help="only build the Go programs")
    parser.add_argument("--free-ports", action="store_true", help="use any ports that are free")
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build" / "stack", help="for data and logs"
    )
    chosen = parser.parse_args()
    for number in _ENDINGS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt_once)
    try:
        if not chosen.build:  # before a long build, not after it
            programs.find("prometheus")
            programs.find("alertmanager")
        programs.build_missing()
        if not chosen.build:
            _serve(
                chosen.folder, {} if chosen.free_ports else {each: each[1] for each in _PUBLISHED}
            )
    except (programs.MissingProgramError, ServiceError, subprocess.CalledProcessError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(folder: Path, ports: dict[tuple[str, int], int]) -> None:
    with Stack(folder, ports) as stack:
        for name in KINDS:
            stack.start(name)
        for (name, port), title in _PUBLISHED.items():
            print(f"{title:16}{stack.url(name, port)}")
        print(f"Logs and data are in {stack.folder}. Ctrl-C stops the stack.", flush=True)
        while not (ended := stack.ended()):
            time.sleep(1)
        raise ServiceError(f"{ended[0]} ended:\n{stack.log(ended[0])[-2000:]}")


if __name__ == "__main__":
    sys.exit(main())
