"""How soon a large report is drawn, and an open page's overhead on the process that serves it."""

import argparse
import random
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import torch

import otel_opscope as opscope
from benchmarks import smollm
from otel_opscope.runtime.settings import Settings
from tests.browser import chromium

LABEL_SETS, LOADS = 1000, 7
SETTINGS = {"peak_flops_per_second": 1e12, "peak_bytes_per_second": 1e11, "max_label_sets": 2000}
# The second frame starts only once the first has been painted.
_PAINTED = """() => new Promise((done) =>
    requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"""
_BRICKS = "figures.sections[0].groups[0].rows.filter((row) => !row.is_gap).length"
_REFRESHES = "performance.getEntriesByType('resource').length"


def _wide_step() -> None:
    draw = random.Random(0)
    with opscope.step("decode", model="wide") as step:
        for n in range(LABEL_SETS):
            cost = {"flops": 10 ** draw.uniform(3, 7), "bytes": 10 ** draw.uniform(3, 6)}
            opscope.brick(f"Op{n}", **cost).record(draw.uniform(1e-5, 4e-5))
        time.sleep(0.04)
        step.add_tokens(output=1)


def _drawing(browser: Any, folder: Path) -> None:
    opscope.start(**SETTINGS)
    for _ in range(5):
        _wide_step()
    profile, ours, peer = opscope.snapshot(), folder / "page.html", folder / "peer.html"
    opscope.shutdown()
    start = time.perf_counter()
    profile.save(ours, "html")
    writing = time.perf_counter() - start
    cells = ("<td>".join(map(escape, line.split())) for line in profile.report().splitlines())
    peer.write_text(f"<meta charset=utf-8><table>{''.join(f'<tr><td>{c}' for c in cells)}</table>")
    times: dict[Path, list[float]] = {ours: [], peer: []}
    for path in [ours, peer] * LOADS:
        page = browser.new_page()
        page.goto(path.as_uri())
        times[path].append(page.evaluate(_PAINTED) / 1000)
        is_drawn = page.get_by_role("button", name="Show all").count() if path is ours else 0
        if path is ours and not (is_drawn and page.evaluate(_BRICKS) == LABEL_SETS):
            raise SystemExit("the page does not hold every brick")
        page.close()
    drawn, plain = (statistics.median(times[path]) for path in (ours, peer))
    print(
        f"  {LABEL_SETS:,} label sets are drawn in {drawn:.2f} s, {drawn / plain:.1f} times a bare "
        f"HTML table of them all; target 1 s: {'met' if drawn <= 1 else 'MISSED'}\n"
        f"  the file is {ours.stat().st_size / 1e3:,.0f} kB, and took {writing:.2f} s to write",
        flush=True,
    )


def _other_threads_seconds() -> float:
    """The work is on this thread, and nothing is exported."""
    return time.process_time() - time.thread_time()


def _history_seconds() -> float:
    """That of the one other thread, which works whether or not a page is open."""
    (thread,) = (each for each in threading.enumerate() if each.name == "opscope-history")
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def _serving(browser: Any, title: str, work: Callable[[], object], seconds: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opscope.reset()
    opscope.start(port=port, **SETTINGS)
    work()
    page = browser.new_page()
    page.goto(f"http://127.0.0.1:{port}/")
    page.get_by_role("button", name="Last minute").click()
    earlier = page.evaluate(_REFRESHES)
    start, spent, kept = time.monotonic(), _other_threads_seconds(), _history_seconds()
    while time.monotonic() < start + seconds:
        work()
    history = (_history_seconds() - kept) / (time.monotonic() - start)
    share = (_other_threads_seconds() - spent) / (time.monotonic() - start) - history
    refreshes = page.evaluate(_REFRESHES) - earlier
    page.close()
    opscope.shutdown()
    verdict = "met" if share <= Settings.budget else "MISSED"
    verdict = verdict if refreshes > 2 else "undecided: too few refreshes"
    print(
        f"  open on {title}: {share:.2%} of wall time for {refreshes} refreshes in {seconds:g} s; "
        f"target {Settings.budget:.1%}: {verdict}; the young history took {history:.2%} more",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each open page")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    print("The page (headless Chromium)", flush=True)
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        _drawing(browser, Path(folder))
        _serving(browser, f"{LABEL_SETS:,} label sets", _wide_step, seconds)
        model = opscope.instrument(smollm.load())
        _serving(browser, "SmolLM2-135M", smollm.generating(model, 16), seconds)


if __name__ == "__main__":
    main()
