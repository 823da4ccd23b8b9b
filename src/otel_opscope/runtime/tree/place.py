"""This process's place in a tree: its hub, a member, or neither."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from otel_opscope.core.reading import read_gauges
from otel_opscope.data.profile import Aggregates
from otel_opscope.runtime.lifetime import Lifetime
from otel_opscope.runtime.settings import REPORT_VARIABLE, is_set
from otel_opscope.runtime.tree.address import HOST, HubAddress, inherited_address
from otel_opscope.runtime.warm_up import WarmUp

if TYPE_CHECKING:
    from otel_opscope.export.catalogue import Exemplars
    from otel_opscope.runtime.tree.hub import Hub
    from otel_opscope.runtime.tree.member import Member
    from otel_opscope.runtime.tree.messages import Handover

_LAST_HANDOVER_SECONDS, _CALL_SECONDS = 1.0, 3.0


class Place:
    """Holds the hub or the member. Like the totals it outlasts `shutdown()`, so they count once."""

    def __init__(self, end: Callable[[], None]) -> None:
        """`end` does what this process's exit would."""
        self._end = end
        self.exemplars: Exemplars = {}
        self.application: Callable[[], dict[str, Any]] = dict
        self.hub: Hub | None = None
        self.above: HubAddress | None = None
        self.warm_up: WarmUp | None = None
        self._member: Member | None = None
        self.lifetime = Lifetime()

    def find_hub(self) -> bool:
        self.above = None if self.hub else inherited_address()
        return self.above is not None

    def become_hub(self, listener: socket.socket, address: HubAddress) -> "Hub":
        from otel_opscope.runtime.tree.hub import Hub

        self.above, self.hub = None, Hub(listener, address)
        self.hub.start()
        return self.hub

    def join(self) -> None:
        """Starts handing over, if there is a hub above. Idempotent."""
        if self.above and self._member is None:
            from otel_opscope.runtime.tree.member import Member

            self.warm_up = WarmUp() if is_set(REPORT_VARIABLE) else None
            self._member = Member(self.above, self._read, self._end)
        if self._member:
            self._member.start()

    def retire(self, profile: Aggregates) -> None:
        """Keeps what a reset took out of the ledger, so that none of the hub's counters falls."""
        if self._member:
            self.lifetime.retire(profile)

    def leave(self) -> None:
        if self._member:
            self._member.finish(_LAST_HANDOVER_SECONDS)

    def call_in(self, pids: list[int]) -> None:
        """Has these members hand over for the last time, and waits for that."""
        from otel_opscope.runtime.tree import messages

        if hub := pids and (self.hub.address if self.hub else self.above):
            with (
                suppress(OSError),
                socket.create_connection((HOST, hub.port), _CALL_SECONDS) as call,
            ):
                messages.greet(call, hub, messages.LAST_CALL)
                messages.send(call, pids)
                call.recv(1)

    def forked(self) -> None:
        for inherited in (self.hub, self._member):
            if inherited:
                inherited.abandon()
        self.above = self.hub.address if self.hub else self.above
        self.hub = self._member = self.warm_up = None
        self.lifetime, self.exemplars = Lifetime(), {}

    def _read(self, close_up: bool) -> "Handover":
        from otel_opscope.runtime.tree.messages import Handover

        warm_up = self.warm_up.profile if self.warm_up else None
        profile = self.lifetime.read(close_up=close_up)
        handover = Handover.of(profile, read_gauges(0), self.exemplars)
        handover.warm_up, handover.application = warm_up, self.application()
        return handover
