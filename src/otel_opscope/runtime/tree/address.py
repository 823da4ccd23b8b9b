"""How a process learns that it is in a tree, and where the hub is."""

import os
import socket
from typing import NamedTuple

VARIABLE = "OPSCOPE_HUB"
HOST = "127.0.0.1"
"""Not a Unix socket: workers often run as another user, or in another root folder."""
MAX_CONNECTIONS = 1024


class HubAddress(NamedTuple):
    port: int
    secret: str
    """A member sends it first, so that no other user of the machine can add to the numbers."""
    span_route: str
    """How the hub would send spans that it is given. Empty if it takes none."""
    instance: str
    """The tree's `service.instance.id`, unless the operator has given one."""

    def __str__(self) -> str:
        return ":".join(map(str, self))


def listen(*, takes_spans: bool = True) -> tuple[socket.socket, HubAddress]:
    """Opens the hub's port, and names it to the processes that this one starts from now on.

    Their connections wait until a `Hub` takes the listener over.
    """
    from otel_opscope.export import otlp  # plain timers load nothing that exports

    listener = socket.create_server((HOST, 0), backlog=MAX_CONNECTIONS)
    listener.settimeout(None)  # the host may have set a default
    port, route = listener.getsockname()[1], otlp.span_route() if takes_spans else ""
    address = HubAddress(port, os.urandom(16).hex(), route, otlp.new_instance_id())
    os.environ[VARIABLE] = str(address)
    return listener, address


def inherited_address() -> HubAddress | None:
    parts = os.environ.get(VARIABLE, "").split(":", 3)
    if len(parts) != 4 or not parts[0].isdecimal():
        return None
    return HubAddress(int(parts[0]), *parts[1:])
