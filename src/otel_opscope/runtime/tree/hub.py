"""Takes in the members' numbers and spans, on a thread for each."""

import contextlib
import hmac
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.data.close_up import CloseUp
from otel_opscope.data.profile import Aggregates
from otel_opscope.export.catalogue import Reading
from otel_opscope.runtime.overhead import counted_as_overhead
from otel_opscope.runtime.recording.calls import Recording
from otel_opscope.runtime.threads import background
from otel_opscope.runtime.tree import messages
from otel_opscope.runtime.tree.address import MAX_CONNECTIONS, HubAddress
from otel_opscope.runtime.tree.messages import Handover
from otel_opscope.runtime.tree.totals import Totals

ANSWER_SECONDS = 2.0
_GREETING_SECONDS = 10.0


@dataclass
class _Link:
    """What the hub knows of one connection."""

    latest: Handover | None = None
    is_member: bool = False
    is_asked: bool = False


class Hub:
    def __init__(self, listener: socket.socket, address: HubAddress) -> None:
        self._listener, self.address = listener, address
        self._links: dict[socket.socket, _Link] = {}
        self._gone = Totals()
        self._changed = threading.Condition()
        self._asking = threading.Lock()
        self._relay: Callable[[socket.socket], None] | None = None
        self._recording: Recording | None = None

    def start(self) -> None:
        background(self._accept, "opscope-hub").start()

    def take_spans(self, relay: Callable[[socket.socket], None]) -> None:
        """Starts relaying spans. They wait for this, or two threads would import their exporter."""
        with self._changed:
            self._relay = relay
            self._changed.notify_all()

    def abandon(self) -> None:
        """Closes the parent's sockets, in a forked child."""
        for each in (self._listener, *self._links):
            each.close()

    def ask(
        self, *, close_up: bool, counts_late: bool = True, ending: list[int] | None = None
    ) -> None:
        """Has every member hand over. One that is still late from last time is not waited for.

        Those whose ids are among the `ending` finish, as they would at exit.
        """
        with self._asking, self._changed:
            awaited = []
            for connection, link in self._links.items():
                if link.is_member and not link.is_asked:
                    link.is_asked = True
                    awaited.append(link)
                    with contextlib.suppress(OSError):  # its thread will find it gone
                        messages.ask(connection, close_up=close_up, ending=ending)
            self._changed.wait_for(
                lambda: not any(each.is_asked for each in awaited), ANSWER_SECONDS
            )
            late = sum(link.is_asked for link in self._links.values())
        if late and counts_late:
            ledger.drop("handover", "late", late)

    def record(self, recording: Recording | None) -> None:
        """Has members, and any that join, take part in a recording and hand it their calls."""
        with self._changed:
            self._recording = recording
            for connection, link in self._links.items():
                if recording and link.is_member:
                    with contextlib.suppress(OSError):  # its thread will find it gone
                        messages.order(connection, recording)

    def wait_for_members(self, seconds: float) -> None:
        """Waits for all members to end, which is often a moment after their parent."""
        # Connections are taken in order, so once ours has been closed none is still queued.
        with contextlib.suppress(OSError), socket.socket() as last:
            last.settimeout(seconds)
            last.connect(self._listener.getsockname())
            last.shutdown(socket.SHUT_WR)
            last.recv(1)
        with self._changed:
            self._changed.wait_for(lambda: not self._links, seconds)

    def added_to(self, own: Reading) -> Reading:
        """The whole tree's numbers, as last handed over."""
        return self._totals().added_to(own)

    def warm_up(self) -> Aggregates:
        return self._totals().warm_up

    def _totals(self) -> Totals:
        with self._changed:
            gone, living = self._gone, [link.latest for link in self._links.values()]
        return gone.with_living(filter(None, living))

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection = self._listener.accept()[0]
            except OSError:  # out of descriptors, perhaps for a moment
                time.sleep(0.1)
                continue
            with self._changed, contextlib.suppress(RuntimeError):  # no thread could be started
                if len(self._links) < MAX_CONNECTIONS:
                    link = _Link()
                    background(partial(self._serve, connection, link), "opscope-link").start()
                    self._links[connection] = link
                    continue
            ledger.drop("process", "too_many_connections")
            connection.close()

    def _serve(self, connection: socket.socket, link: _Link) -> None:
        with guarded, contextlib.suppress(OSError):
            if (purpose := self._purpose(connection)) == messages.TOTALS:
                with self._changed:
                    link.is_member = True
                    if self._recording:
                        messages.order(connection, self._recording)
                self._listen(connection, link)
            elif purpose == messages.SPANS:
                self._pass_on_spans(connection)
            elif purpose == messages.LAST_CALL:
                ending = messages.receive(connection, list[int])
                self.ask(close_up=False, counts_late=False, ending=ending)
        if link.is_member and not (link.latest and link.latest.is_last):
            ledger.drop("process", "killed")
        with self._changed:
            if link.latest:
                self._gone = self._gone.with_gone(link.latest, ledger.max_label_sets)
            del self._links[connection]
            link.is_asked = False
            self._changed.notify_all()
        connection.close()

    def _purpose(self, connection: socket.socket) -> bytes | None:
        """Reads what a connection is for, or gives None if it does not know the secret."""
        secret = self.address.secret.encode()
        connection.settimeout(_GREETING_SECONDS)
        given = messages.receive_exactly(connection, len(secret) + 1)
        connection.settimeout(None)
        return bytes(given[-1:]) if hmac.compare_digest(given[:-1], secret) else None

    def _pass_on_spans(self, connection: socket.socket) -> None:
        with self._changed:
            relay = self._changed.wait_for(lambda: self._relay, _GREETING_SECONDS)
        if relay:
            connection.settimeout(_GREETING_SECONDS)
            with counted_as_overhead():
                relay(connection)

    def _listen(self, connection: socket.socket, link: _Link) -> None:
        while not (link.latest and link.latest.is_last):
            with counted_as_overhead():
                handover = messages.receive(connection, Handover)
            recorded, handover.recorded = handover.recorded, []
            if recording := self._recording:
                recording.add(recorded)
            if link.latest and handover.profile.close_up == CloseUp():  # it was not asked for
                handover.profile = replace(handover.profile, close_up=link.latest.profile.close_up)
            with self._changed:
                link.latest = handover
                link.is_asked &= not handover.answers
                self._changed.notify_all()
