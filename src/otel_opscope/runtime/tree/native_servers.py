"""Reads the rings of the llama.cpp processes in a tree, which have no Python to be members with.

Our library hands over its ring as its process starts, and never waits for us. Its connection closes
when the process ends, so the last events are read even after a kill.
"""

import hmac
import os
import select
import socket
import struct
import threading
import time
from collections import Counter

from otel_opscope.core.guard import guarded
from otel_opscope.core.host import host_meter
from otel_opscope.core.ledger import ledger
from otel_opscope.data.host import HostTimes
from otel_opscope.engines.llama_cpp.programs import program_of
from otel_opscope.engines.llama_cpp.replay import Source
from otel_opscope.ops import scheduling
from otel_opscope.ops.allowance import core_count
from otel_opscope.runtime.threads import background

_READ_EVERY_SECONDS, _HURRIED_SECONDS, _HURRY_BYTES = 0.5, 0.05, 1 << 20
_GREETING_BYTES, _GREETING_SECONDS = 16384, 1.0
_MAX_SERVERS = 64


class _Server:
    """One llama.cpp process, and the source of its events."""

    def __init__(self, pid: int, source: Source) -> None:
        self.pid, self.source = pid, source
        self._totals: dict[tuple[str, object], int] = {}

    def add_host_times(self, sums: Counter[str]) -> None:
        """Adds its threads' times since the last call. Those before its first step are left out."""
        stepping, is_first = self.source.stepping_threads, not self._totals
        totals: dict[tuple[str, object], int] = {("watched_ns", None): time.monotonic_ns()}
        try:
            threads = list(map(int, os.listdir(f"/proc/{self.pid}/task")))
        except OSError:
            return
        for thread in threads:
            if times := scheduling.running_and_waiting_ns(thread, self.pid):
                totals["running_ns", thread], totals["waiting_ns", thread] = times
        for file_name, ns in scheduling.throttled_ns().items():
            totals["throttled_ns", file_name] = ns
        for (name, of), total in totals.items():
            ns = 0 if is_first else max(0, total - self._totals.get((name, of), 0))
            sums[f"native_{name}" if type(of) is int and of not in stepping else name] += ns
            if of is None:
                contexts = self.source.contexts.values()
                sums["op_thread_ns"] += ns * max((each.threads for each in contexts), default=0)
                sums["core_ns"] += ns * core_count(threads)
        self._totals = totals
        stepping.intersection_update(threads)


class NativeServers:
    def __init__(self, listener: socket.socket, secret: str) -> None:
        self._listener, self._secret = listener, secret.encode()
        self._servers: dict[int, tuple[socket.socket, _Server]] = {}
        self._lock = threading.Lock()
        self._host = Counter[str](gc_ns=0, python_running_ns=0)
        self._ready = select.poll()
        self._ready.register(listener, select.POLLIN)
        self.has_met_any = self._is_over = False
        listener.setblocking(False)

    def start(self) -> None:
        background(self._run, "opscope-llama-cpp").start()

    def finish(self) -> None:
        """Counts what is left, of processes that live on too."""
        with self._lock, guarded:
            self._is_over = True
            self._accept()
            for descriptor in list(self._servers):
                self._close(descriptor)

    def _run(self) -> None:
        seconds = _HURRIED_SECONDS
        while True:
            ready = self._ready.poll(1000 * seconds if self._servers else None)
            start_ns, unread = time.thread_time_ns(), 0
            with self._lock, guarded:
                if self._is_over:
                    return
                for descriptor, _ in ready:
                    self._close(descriptor) if descriptor in self._servers else self._accept()
                for _, server in self._servers.values():
                    unread = max(unread, self._read(server))
                    start_ns, server.source.spent_ns = start_ns + server.source.spent_ns, 0
            is_hurried = ready or unread > _HURRY_BYTES or ledger.governor.recording
            seconds = _HURRIED_SECONDS if is_hurried else _READ_EVERY_SECONDS
            ledger.spend(max(0, time.thread_time_ns() - start_ns))

    def _read(self, server: _Server) -> int:
        had_steps = bool(server.source.stepping_threads)
        size = server.source.read()
        if server.source.stepping_threads and not had_steps:
            host_meter.read_elsewhere = self._host_times
            server.add_host_times(self._host)
        return size

    def _host_times(self) -> HostTimes:
        # Whoever counts a step may read the profile, and already holds the lock.
        if self._lock.acquire(blocking=False):
            try:
                for _, server in self._servers.values():
                    if server.source.stepping_threads:
                        server.add_host_times(self._host)
            finally:
                self._lock.release()
        return HostTimes(**dict(self._host))

    def _accept(self) -> None:
        while True:
            try:
                connection = self._listener.accept()[0]
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, perhaps for a moment
                time.sleep(0.1)
                return
            if server := self._greet(connection):
                self._servers[connection.fileno()], self.has_met_any = (connection, server), True
                self._ready.register(connection, select.POLLIN)
            else:
                connection.close()

    def _greet(self, connection: socket.socket) -> _Server | None:
        descriptors: list[int] = []
        try:
            connection.settimeout(_GREETING_SECONDS)
            greeting, descriptors, *_ = socket.recv_fds(connection, _GREETING_BYTES, 1)
            secret, *command = greeting.split(b"\0")
            if not (descriptors and hmac.compare_digest(secret, self._secret)):
                return None
            if len(self._servers) >= _MAX_SERVERS:
                ledger.drop("process", "too_many_connections")
                return None
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            program = program_of(list(map(os.fsdecode, command)))
            return _Server(struct.unpack("3i", peer)[0], Source(descriptors[0], program))
        except OSError:
            return None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _close(self, descriptor: int) -> None:
        connection, server = self._servers.pop(descriptor)
        self._ready.unregister(descriptor)
        connection.close()
        server.source.close()
        if server.source.stepping_threads:
            host_meter.read_elsewhere = self._host_times
