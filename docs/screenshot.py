"""Makes page.png from a real run of `opscope demo`, or from the profile that is named."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.browser import chromium

WIDTH, BRICKS_SHOWN = 1100, 6

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder, "page.html")
    source = sys.argv[1:]
    making = ["report", *source, "--format", "html", "-o"] if source else ["demo", "--page"]
    subprocess.run([sys.executable, "-m", "otel_opscope", *making, file], check=True)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": WIDTH, "height": 2000}, color_scheme="light")
        page.goto(file.as_uri())
        cut = page.locator(".bricks tbody tr").nth(BRICKS_SHOWN).bounding_box()["y"]
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": cut}
        page.screenshot(path=Path(__file__).with_name("page.png"), clip=clip)
