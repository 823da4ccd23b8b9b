"""Runs the GPU tests and benchmark from this source tree, with no network and nothing installed."""

import argparse
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".wheels"
ALL_SECONDS = 460
_PYTEST = ("-m", "pytest", "-v", "--tb=short", "-o", "faulthandler_timeout=90", "--durations=3")
_PYTEST += ("-p", "no:cacheprovider", "tests/engines/cuda/test_on_a_gpu.py", "-k")
_SLOW_TESTS = ("compiled_model", "compiled_step", "generation", "opscope_run")
# The most telling come first. Those of one part run side by side, so they time nothing finely.
PARTS = {
    "tests": [(*_PYTEST, f"not ({' or '.join(_SLOW_TESTS)})")],
    "benchmark": [("-m", "benchmarks.gpu")],
    "programs": [(*_PYTEST, each) for each in _SLOW_TESTS],
}
_PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014")
_HAS_ALL = "import importlib.metadata as m, sys; list(map(m.version, sys.argv[1:]))"


def dependencies() -> list[str]:
    listed = re.search(
        r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    return re.findall(r'"([^"]+)"', listed[1])


@contextmanager
def started(*arguments: str, **streams: int) -> Iterator[subprocess.Popen[bytes]]:
    """Its whole process group is ended afterwards, since the benchmark freezes its workers."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **streams) as child:
        try:
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def python(*arguments: str, **streams: int) -> int:
    with started(*arguments, **streams) as child:
        return child.wait()


def passes(child: subprocess.Popen[bytes], deadline: float) -> bool:
    try:
        return not child.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        print("Stopped, since the time is up", file=sys.stderr)
        return False


def works(source: str, *arguments: str) -> bool:
    return not python("-c", source, *arguments, stderr=subprocess.DEVNULL)


def fetch(version: str) -> int:
    WHEELS.mkdir(exist_ok=True)
    for earlier in WHEELS.glob("*.whl"):
        earlier.unlink()
    (WHEELS / ".gitignore").write_text("*\n")
    platforms = [f"--platform={each}_x86_64" for each in _PLATFORMS]
    options = ["-q", "--only-binary=:all:", f"--python-version={version}", f"--dest={WHEELS}"]
    return python("-m", "pip", "download", *options, *platforms, *dependencies())


def prepare(site: str) -> str | None:
    """What is lacking, if anything."""
    paths = [str(ROOT / "src"), site, os.environ.get("PYTHONPATH", "")]
    os.environ.update(PYTHONPATH=os.pathsep.join(filter(None, paths)), PYTHONUNBUFFERED="1")
    os.environ["HF_HUB_OFFLINE"] = "1"
    # They go before the machine's own, which may be too old. Unpacking them needs no pip.
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as packed:
            packed.extractall(site)
    names = [re.match(r"[\w.-]+", each)[0] for each in dependencies()]
    if not (works(_HAS_ALL, *names) and works("import msgspec")):  # it is built for one Python
        version = sysconfig.get_python_version()
        return f"our dependencies; on a machine with a network, run this with --fetch {version}"
    if not works("import otel_opscope.core.native._recorder"):
        source = ROOT / "src/otel_opscope/core/native/_recorder.c"
        built = source.with_name("_recorder" + sysconfig.get_config_var("EXT_SUFFIX"))
        options = ["-O2", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        try:
            subprocess.run(["cc", *options, source, "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError):
            print("The C recorder could not be built, so the slower one runs", file=sys.stderr)
    if not works("import torch; assert torch.cuda.is_available() and torch.version.cuda"):
        return "torch with an NVIDIA GPU"
    found = "import importlib.util as u; assert all(map(u.find_spec, %r))"
    needed = ("transformers", "pytest", "cuda.bindings")
    return None if works(found % (needed,)) else "transformers, pytest and cuda-bindings"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to benchmarks/gpu.py."
    )
    parser.add_argument("--fetch", metavar="PYTHON", help="only download wheels, for this version")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options, for_benchmark = parser.parse_known_args()
    if options.fetch:
        return fetch(options.fetch)
    # Its children are in sessions of their own, so only it can end them.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    deadline, failed = time.monotonic() + ALL_SECONDS, False
    with tempfile.TemporaryDirectory() as site:
        if lacking := prepare(site):
            parser.exit(2, f"this needs {lacking}\n")
        for part in (each for each in PARTS if each in options.only):
            start, extra = time.monotonic(), for_benchmark if part == "benchmark" else []
            with ExitStack() as running:
                runs = [running.enter_context(started(*each, *extra)) for each in PARTS[part]]
                passed = sum(passes(each, deadline) for each in runs) == len(runs)
            verdict = "passed" if passed else "FAILED"
            print(f"== {part}: {verdict} in {time.monotonic() - start:.0f} s", flush=True)
            failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
