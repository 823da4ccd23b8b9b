"""The thread that hands our numbers to the hub: when asked, now and then, and at exit."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.runtime.descriptors import is_shortage
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.pauses import pauses
from otel_opscope.runtime.recording.calls import Recording
from otel_opscope.runtime.threads import background, cpu_ns
from otel_opscope.runtime.tree import messages
from otel_opscope.runtime.tree.address import HOST, HubAddress
from otel_opscope.runtime.tree.messages import Handover

# Handing over unasked bounds what SIGKILL can take. It may use this share of wall time.
_UNASKED_SHARE, _LEAST_SECONDS = 0.0005, 1.0
_CONNECT_SECONDS, _RETRY_SECONDS = 5.0, 0.2
_log = logging.getLogger("otel_opscope")


class Member:
    def __init__(
        self, address: HubAddress, read: Callable[[bool], Handover], end: Callable[[], None]
    ) -> None:
        """`read` is told whether the close-up is wanted. `end` does what the exit would."""
        self.address, self._read, self._end = address, read, end
        self._socket: socket.socket | None = None
        # Held from reading to sending, so that totals arrive in the order that they were read.
        self._sending = threading.Lock()
        self._is_done, self._overhead_ns = False, 0
        self._thread: threading.Thread | None = None
        self._recording: Recording | None = None

    def start(self) -> None:
        """Starts the thread, once. If none can be started now, the next call tries again."""
        if self._thread is None:
            self._thread = background(self._run, "opscope-tree")
            try:
                self._thread.start()
            except RuntimeError:
                self._thread = None

    def finish(self, seconds: float) -> None:
        """Hands over the last totals, and waits for the hub to show that by hanging up."""
        deadline = time.monotonic() + seconds
        try:
            self._hand_over(seconds, messages.ASK_FOR_ALL, is_last=True)
        except OSError as error:
            self._give_up(error)
        except Exception as error:
            ledger.fault(error)
            return
        if self._thread:
            self._thread.join(max(0.0, deadline - time.monotonic()))

    def abandon(self) -> None:
        """Closes the connection. While a forked child held it, its parent would seem alive."""
        if self._socket:
            self._socket.close()

    def _run(self) -> None:
        rest = _LEAST_SECONDS
        try:
            self._await_connection()
            while True:  # it waits first, so that the worker's first request need not
                if (question := self._wait_for_question(rest)) == messages.RECORD:
                    self._follow_order()
                    continue
                if question == messages.LAST_CALL and self._is_called_in():
                    continue
                try:
                    self._hand_over(None, question)
                except OSError:
                    raise
                except Exception as error:  # the next handover holds all that this one did
                    ledger.fault(error)
                if question != messages.ASK_FOR_ALL:
                    rest = max(_LEAST_SECONDS, self._overhead_ns / 1e9 / _UNASKED_SHARE)
        except OSError as error:
            self._give_up(error)
        self.abandon()

    def _await_connection(self) -> None:
        while self._socket is None:
            try:
                with self._sending, counted_as_overhead():
                    self._connection(_CONNECT_SECONDS)
            except OSError as error:
                if self._socket or not is_shortage(error):
                    raise
                time.sleep(_RETRY_SECONDS)

    def _connection(self, patience: float | None) -> socket.socket:
        if self._socket is None:
            self._socket = socket.socket()
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.settimeout(patience)
            self._socket.connect((HOST, self.address.port))
            messages.greet(self._socket, self.address, messages.TOTALS)
        return self._socket

    def _wait_for_question(self, seconds: float) -> bytes:
        connection = self._connection(seconds)
        connection.settimeout(seconds)
        try:
            return bytes(messages.receive_exactly(connection, 1))
        except TimeoutError:
            return b""

    def _is_called_in(self) -> bool:
        """Whether the hub's last call names this process, which then finishes as at exit."""
        if is_ours := os.getpid() in messages.receive(self._connection(None), list[int]):
            with guarded:
                background(self._end, "opscope-last-call").start()
        return is_ours

    def _follow_order(self) -> None:
        began_unix_ns, seconds = messages.receive(self._connection(None), messages.RecordingOrder)
        with guarded:
            if self._recording is None or self._recording.began_unix_ns != began_unix_ns:
                self._recording = Recording(began_unix_ns)
            self._recording.run_for(seconds)

    def _hand_over(self, patience: float | None, question: bytes, *, is_last: bool = False) -> None:
        if not self._sending.acquire(timeout=-1 if patience is None else patience):
            return
        try:
            if self._is_done:
                return
            connection = self._connection(patience)
            with counted_as_overhead():
                start_ns = cpu_ns()
                handover = self._read(question == messages.ASK_FOR_ALL)
                handover.answers, handover.is_last = bool(question), is_last
                handover.recorded = self._recording.take() if self._recording else []
                connection.settimeout(patience)
                self._is_done = is_last
                pause, frame = pauses(), messages.framed(handover)
                pause()
                # Freeing it takes a slice too. Later, the hub might take our core in that slice.
                del handover
                messages.send_framed(connection, frame)
                self._overhead_ns = cpu_ns() - start_ns
        finally:
            self._sending.release()

    def _give_up(self, error: OSError) -> None:
        if not self._is_done:
            self._is_done = True
            _log.warning("This process's metrics no longer reach the one that exports: %s", error)
