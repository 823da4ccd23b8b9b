"""How long a scrape holds up the serving thread, at the label cap."""

import argparse
import bisect
import json
import statistics
import subprocess
import sys
import threading
import time
import urllib.request

from benchmarks.servers import free_port, launcher

TARGET_MS = 5
_NAMES = 1200  # more than the cap
_LEAST_GAP_SECONDS = 0.0001


def serve(port: int) -> None:
    """Steps of about 50 µs that never let go of the GIL. Prints each gap between two."""
    import otel_opscope as opscope

    if port:
        opscope.start(port=port)
    bricks = [opscope.brick(f"Op{number}", flops=2, bytes=8) for number in range(_NAMES)]
    with opscope.step("decode", model="m"):
        for brick in bricks:
            for octave in range(8):  # a spread of durations, as real ops have
                brick.record(1e-5 * 1.3**octave)
    print("ready", flush=True)
    done = threading.Thread(target=sys.stdin.readline)
    done.start()
    gaps, last = [], time.monotonic()
    while done.is_alive():
        for brick in bricks:
            with opscope.step("decode", model="m"), brick:
                now = time.monotonic()
            if now - last > _LEAST_GAP_SECONDS:
                gaps.append((now, now - last))
            last = now
    print(json.dumps(gaps))


def measure(launched: bool, scrapes: int, every: float) -> None:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.stall", "--serve", "0" if launched else port]
    if launched:
        command = [*launcher(port), *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as host:
        host.stdout.readline()
        windows = []
        for _ in range(scrapes):
            time.sleep(every)
            start = time.monotonic()
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                label_sets = response.read().count(b"\nopscope_brick_duration_seconds_count")
            windows.append((start, time.monotonic()))
        gaps = json.loads(host.communicate("\n")[0])
    ends = [end for end, _ in gaps]

    def inside(start: float, end: float) -> list[float]:
        found = gaps[bisect.bisect(ends, start) : bisect.bisect(ends, end + 0.01)]
        return [1000 * gap for _, gap in found] or [0.0]

    during = [max(inside(*window)) for window in windows]
    quiet = [max(inside(2 * start - end - 1, start - 1)) for start, end in windows]
    took = statistics.median(1000 * (end - start) for start, end in windows)
    verdict = "met" if statistics.median(during) < TARGET_MS else "MISSED"
    print(f"{'under opscope run' if launched else 'in-process endpoint'}, {label_sets} bricks:")
    print(
        f"  longest stall in a scrape: median {statistics.median(during):.1f} ms, "
        f"maximum {max(during):.1f} ms" + (f"; target {TARGET_MS} ms: {verdict}" * launched)
    )
    print(f"  in as long a time with no scrape: median {statistics.median(quiet):.1f} ms")
    held = statistics.median(sum(gap for gap in inside(*each) if gap > 0.5) for each in windows)
    print(f"  all stalls over 0.5 ms in a scrape: {held:.0f} ms; a scrape takes {took:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scrapes", type=int, default=9)
    parser.add_argument("--every", type=float, default=15)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve is not None:
        serve(options.serve)
    else:
        for launched in (True, False):
            measure(launched, options.scrapes, options.every)
