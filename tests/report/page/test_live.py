import re
import signal
import subprocess

import pytest
from commands import COMMAND
from otlp_receiver import free_port
from tiny_models import tiny

import otel_opscope as opscope
from otel_opscope.runtime import live_view


def decode(steps, seconds):
    for _ in range(steps):
        opscope.step("decode", model="toy").record(seconds, output_tokens=1)


def says(page, selector, text):
    page.locator(selector, has_text=text).first.wait_for()


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(live_view, "LEAST_REFRESH_SECONDS", 0.1)
    chosen = free_port()
    opscope.start(port=chosen, budget=1)
    return chosen


def test_it_waits_for_data_follows_it_and_outlives_a_lost_connection(visit, port):
    page = visit(f"http://127.0.0.1:{port}/", expected=["net::ERR_"])
    assert page.locator("h1").inner_text() == "No data yet"
    decode(4, 0.1)
    says(page, "h1", "10.0 tok/s")
    assert page.locator("#lost").is_hidden()
    opscope.shutdown()
    says(page, "#lost", "Connection lost")
    assert "10.0 tok/s" in page.locator("h1").inner_text()
    decode(4, 0.3)
    opscope.start(port=port)
    says(page, "h1", "5.00 tok/s")
    assert page.locator("#lost").is_hidden()


def test_the_last_minute_leaves_out_what_came_before(seen, visit):
    opscope.shutdown()
    opscope.start(port=(port := free_port()), budget=1)
    decode(4, 0.1)
    seen.clock.advance(3600)
    page = visit(f"http://127.0.0.1:{port}/")
    page.get_by_role("button", name="Last minute").click()
    says(page, "h1", "No data in this span")
    decode(2, 0.4)
    says(page, ".speed", "2 steps")
    assert "2.50 tok/s" in page.locator("h1").inner_text()
    assert page.locator(".latest .step").count() == 2
    assert re.search(r"The last \d+ s", page.locator("#status").inner_text())
    page.get_by_role("button", name="Everything").click()
    says(page, "h1", "5.00 tok/s")


def test_a_refresh_keeps_what_is_open_and_focused(visit, port):
    opscope.brick("RmsNorm", flops=1, bytes=1).record(0.001)
    page = visit(f"http://127.0.0.1:{port}/")
    page.get_by_role("button", name="RmsNorm").press("Enter")
    opscope.brick("Sampling").record(0.002)
    says(page, ".bricks", "Sampling")
    assert page.locator(":focus").inner_text() == "RmsNorm"
    assert page.locator(".inside").count() == 1


def test_the_demo_serves_until_it_is_interrupted_and_then_writes_the_page(
    visit, tmp_path, monkeypatch
):
    tiny().save_pretrained(tmp_path / "mine")
    for name, value in (
        ("PORT", 0),
        ("PEAK_FLOPS_PER_SECOND", 1e12),
        ("PEAK_BYTES_PER_SECOND", 1e11),
    ):
        monkeypatch.setenv(f"OPSCOPE_{name}", str(value))
    command = [*COMMAND, "demo", "--serve", "--model", tmp_path / "mine"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def hear_interrupts():  # a test run in the background ignores them, and children inherit that
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=hear_interrupts, **pipes) as demo:
        try:
            url = next(
                found[0] for line in demo.stderr if (found := re.search(r"http://\S+", line))
            )
            page = visit(url)
            says(page, ".roofline", "decode")
            page.get_by_role("button", name="Pause").click()
            demo.send_signal(signal.SIGINT)
            printed, _ = demo.communicate()
        finally:
            demo.kill()
    written = tmp_path / "opscope-demo.html"
    assert (demo.returncode, printed.splitlines()[-1]) == (0, f"The page: {written}")
    assert visit(written.as_uri()).locator("h1").text_content() == printed.splitlines()[0]
