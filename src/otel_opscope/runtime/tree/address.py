"""How a process learns that it is in a tree, and where the hub is."""

import os
from typing import NamedTuple

VARIABLE = "OPSCOPE_HUB"
HOST = "127.0.0.1"
"""Not a Unix socket: workers often run as another user, or in another root folder."""


class HubAddress(NamedTuple):
    port: int
    secret: str
    """A member sends it first, so that no other user of the machine can add to the numbers."""
    instance: str
    """The tree's `service.instance.id`."""

    def __str__(self) -> str:
        return ":".join(map(str, self))


def inherited_address() -> HubAddress | None:
    parts = os.environ.get(VARIABLE, "").split(":", 2)
    if len(parts) != 3 or not parts[0].isdecimal():
        return None
    return HubAddress(int(parts[0]), parts[1], parts[2])
