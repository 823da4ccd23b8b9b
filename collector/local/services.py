"""Starts docker-compose.yml's services as processes, with its commands and config files.

Only addresses and folders differ: `0.0.0.0:PORT` and `SERVICE:PORT` become ports on loopback.
"""

import contextlib
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping
from pathlib import Path

import yaml

from collector.local import programs

ROOT = Path(__file__).parents[2]
# Each kind of service: its program, and the port and path that answer once it is ready.
KINDS = {
    "jaeger": ("jaeger", 16686, "/api/services"),
    "collector": ("otelcol", 13133, "/"),
    "alertmanager": ("alertmanager", 9093, "/-/ready"),
    "prometheus": ("prometheus", 9090, "/-/ready"),
}
_MOUNT = "/etc/opscope"
_DATA_FOLDER = re.compile(r"/var/lib/otelcol|/tmp/jaeger|(?<=path=)/\w+$")
_ADDRESS = re.compile(rf"\b(0\.0\.0\.0|{'|'.join(KINDS)}|gateway-\d)(:|, port: )(\d+)")
_START_SECONDS, _STOP_SECONDS = 120, 20
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServiceError(Exception):
    pass


class Stack(contextlib.AbstractContextManager["Stack"]):
    """The services that have been started, with their data and logs in one folder."""

    def __init__(self, folder: Path, ports: Mapping[tuple[str, int], int] | None = None) -> None:
        """`ports` maps (service, its port in a container) to a port here. Others get a free one."""
        self.folder, self._ports = folder.resolve(), dict(ports or {})
        self.configs = ROOT / "collector"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def address(self, name: str, port: int) -> str:
        while (name, port) not in self._ports:
            if (free := _bind(0)) not in self._ports.values():
                self._ports[name, port] = free
        return f"127.0.0.1:{self._ports[name, port]}"

    def url(self, name: str, port: int | None = None) -> str:
        return f"http://{self.address(name, port or KINDS[name][1])}"

    def start(self, name: str, *more: str, kind: str | None = None) -> None:
        """Starts a service, and waits. `more` are further arguments, with a container's paths."""
        kind = kind or name
        program, port, ready_path = KINDS[kind]
        home = self.folder / name
        self._write_configs(name)
        compose = yaml.safe_load((ROOT / "docker-compose.yml").read_text())
        arguments = [
            self._moved(each, name) for each in (*compose["services"][kind]["command"], *more)
        ]
        if kind in ("prometheus", "alertmanager"):
            arguments.append(f"--web.listen-address={self.address(name, port)}")
        self._check_ports_are_free(name)
        with (home / "log").open("ab") as log:
            process = self._processes[name] = subprocess.Popen(
                [programs.find(program), *arguments], stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(self.url(name, port) + ready_path):
            if process.poll() is not None or time.monotonic() > deadline:
                raise ServiceError(f"{name} did not start:\n{self.log(name)[-2000:]}")
            time.sleep(0.1)

    def log(self, name: str) -> str:
        return (self.folder / name / "log").read_text(errors="replace")

    def ended(self) -> list[str]:
        return [name for name, process in self._processes.items() if process.poll() is not None]

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def __exit__(self, *_: object) -> None:
        try:
            # Last first, so that a Collector can still hand over what it holds.
            for process in reversed(self._processes.values()):
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
        finally:
            for name in list(self._processes):
                self.kill(name)

    def _write_configs(self, name: str) -> None:
        copies = self.folder / name / "config"
        shutil.rmtree(copies, ignore_errors=True)
        for source in self.configs.rglob("*.yml"):
            copy = copies / source.relative_to(self.configs)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.name == "targets.yml":  # the user's own addresses, and edits show at once
                copy.symlink_to(source)
            else:
                copy.write_text(self._moved(source.read_text(), name))

    def _moved(self, text: str, name: str) -> str:
        """A config or an argument, with a container's addresses and folders changed to ours."""

        def address(found: re.Match[str]) -> str:
            host, separator, port = found.groups()
            owner = name if host == "0.0.0.0" else host
            return self.address(owner, int(port)).replace(":", separator)

        home = self.folder / name
        text = _DATA_FOLDER.sub(lambda _: str(home / "data"), _ADDRESS.sub(address, text))
        return text.replace(_MOUNT, str(home / "config"))

    def _check_ports_are_free(self, name: str) -> None:
        """Refuses a port that is taken, as another program's answer would pass for this one's."""
        for port in (here for (owner, _), here in self._ports.items() if owner == name):
            try:
                _bind(port)
            except OSError as error:
                raise ServiceError(f"{name} cannot have port {port}: {error.strerror}") from None


def _bind(port: int) -> int:
    with socket.create_server(("127.0.0.1", port)) as probe:
        return int(probe.getsockname()[1])


def _answers(url: str) -> bool:
    try:
        _DIRECT.open(url, timeout=5).close()
    except OSError:
        return False
    return True
