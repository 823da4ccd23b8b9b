import json
import shutil
import subprocess
from functools import cache

import pytest
from grafana.packages import SOURCES, installed
from grafana.served import serving
from grafana.views import DASHBOARDS, View


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """A folder of our own in which Grafana's packages can be imported."""
    cached, folder = installed(), tmp_path_factory.mktemp("js")
    for name in ("node_modules", "prometheus"):
        (folder / name).symlink_to(cached / name)
    return folder


@pytest.fixture(scope="module")
def viewer(packages):
    command = ["node", shutil.copy(SOURCES / "viewer.cjs", packages)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as node:

        def ask(**question):
            print(json.dumps(question), file=node.stdin, flush=True)
            return json.loads(node.stdout.readline())

        yield ask


@pytest.fixture(scope="session")
def served(packages, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served")) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def view(viewer, served):
    """Opens a dashboard with some variables chosen. `quotes` is Grafana's toggle for them."""
    times = {"window": served.window, "silence": served.window, "baseline": served.baseline}

    @cache
    def open_dashboard(name, *, at=served.time, quotes=False, **variables):
        asked = {"url": served.url, "time": at, "quotes": quotes, "variables": times | variables}
        return View(viewer(view={"dashboard": DASHBOARDS[name], **asked}))

    return open_dashboard
