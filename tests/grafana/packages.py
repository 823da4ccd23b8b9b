"""Installs Grafana's npm packages, once, into the user's cache."""

import hashlib
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from missing import missing

SOURCES = Path(__file__).parent / "js"
_MANIFESTS = ("package.json", "package-lock.json")
# Only two of its files are needed, and its dependencies are the whole of Grafana's interface.
_DATA_SOURCE = "@grafana/prometheus@13.1.4"
_ITS_FILES = ("escaping.cjs", "result_transformer.cjs")


def installed():
    """The folder that holds `node_modules`, and the data source's files in `prometheus`."""
    if not (shutil.which("npm") and shutil.which("node")):
        missing("Grafana's packages need node and npm on the PATH")
    if subprocess.run(["node", "-e", "process.exit(+!process.features.require_module)"]).returncode:
        pytest.skip("Grafana's packages need node 20.19, 22.12 or later")
    pins = (SOURCES / "package-lock.json").read_bytes() + repr((_DATA_SOURCE, _ITS_FILES)).encode()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "otel-opscope"
    folder = cache / f"grafana-{hashlib.sha256(pins).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            fresh = _install(Path(scratch) / "packages")
            if not folder.exists():
                fresh.rename(folder)
    return folder


def _install(folder):
    def npm(*arguments):
        done = subprocess.run(["npm", *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    (folder / "prometheus").mkdir(parents=True)
    for name in _MANIFESTS:
        shutil.copy(SOURCES / name, folder)
    npm("ci", "--ignore-scripts", "--no-audit", "--no-fund")
    npm("pack", _DATA_SOURCE)
    with tarfile.open(next(folder.glob("*.tgz"))) as archive:
        for name in _ITS_FILES:
            content = archive.extractfile(f"package/dist/cjs/{name}").read()
            (folder / "prometheus" / name).write_bytes(content)
    return folder
