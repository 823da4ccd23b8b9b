"""Starts programs under `opscope run`, and looks at them from outside."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest
from commands import COMMAND, samples_in
from otlp_receiver import free_port, wait_until

import otel_opscope as opscope

BIN = Path(sys.executable).parent
PATIENCE_SECONDS = 400


def script(folder, source, name="host.py"):
    path = folder / name
    path.write_text(textwrap.dedent(source))
    return [sys.executable, str(path)]


def get(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def hub_model(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


class Program:
    """Runs in a session of its own, so that all of its processes can be ended."""

    def __init__(self, folder, command, *, port=None, preparation=None, **environment):
        self.port = port
        self._log = folder / f"stderr-{free_port()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
                preexec_fn=preparation,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
        print(self.stderr[-4000:], file=sys.stderr)

    @property
    def stderr(self):
        return self._log.read_text()

    def hear(self):
        return self.process.stdout.readline().strip()

    def tell(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def wait_for(self, url):
        def answers():
            assert self.process.poll() is None, self.stderr
            with contextlib.suppress(OSError):
                return get(url) or True

        wait_until(answers, PATIENCE_SECONDS)

    def metric(self, name, **labels):
        """The sum of its samples; None if there are none."""
        url = f"http://127.0.0.1:{self.port}/metrics"
        values = samples_in(get(url), name, **labels)
        return sum(values) if values else None


class Launched(Program):
    def __init__(self, folder, command, *options, port=None, **others):
        port, self._saved = port or free_port(), folder / "saved" / "profile.json"
        launcher = [*COMMAND, "run", "--port", port, "--save", self._saved, *options, "--"]
        super().__init__(folder, [*launcher, *command], port=port, **others)

    def metric(self, name, **labels):
        wait_until(lambda: "/metrics" in self.stderr)
        return super().metric(name, **labels)

    @property
    def saved(self):
        return opscope.load(self._saved)
