"""What a member hands to the hub. It is typed JSON, so the hub never runs what it is sent."""

import socket
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from otel_opscope.data.gauges import Gauges
from otel_opscope.data.profile import TABLES, Aggregates, Peaks
from otel_opscope.export.catalogue import Exemplar, Exemplars
from otel_opscope.runtime.pauses import pauses
from otel_opscope.runtime.recording.calls import RecordedStep, Recording
from otel_opscope.runtime.tree.address import HubAddress

MAX_MESSAGE_BYTES = 256 << 20
_LENGTH_BYTES = 4
TOTALS, SPANS = b"t", b"s"
"""What a connection is for."""
ASK_FOR_SUMS, ASK_FOR_ALL = b"s", b"a"
"""The hub's questions. All includes the close-up, which takes longer."""
RECORD = b"r"
"""From the hub too. A `RecordingOrder` follows, and needs no answer."""
LAST_CALL = b"l"
"""A connection's purpose, which the hub passes on as a question. The ids of processes follow."""
# A host may have given SIGPIPE its default action, which would end it.
_NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)


class RecordingOrder(NamedTuple):
    began_unix_ns: int
    seconds_left: float


class Handover(msgspec.Struct):
    """A member's numbers. They are totals since it began, so each replaces the one before."""

    profile: Aggregates
    running_ns: list[tuple[str, str, int]]
    requests_active: dict[str, int]
    requests_waiting: dict[str, int]
    cache_used: dict[str, list[float]]
    peaks: tuple[Peaks, ...]
    recorder: str
    exemplars: list[tuple[str, tuple[str, ...], dict[int, Exemplar]]]
    warm_up: Aggregates | None = None
    application: dict[str, Any] = msgspec.field(default_factory=dict)
    """The attributes of the application's own resource, for the hub's pushes."""
    recorded: list[RecordedStep] = msgspec.field(default_factory=list)
    """Unlike the rest, only what is new since the last handover."""
    answers: bool = False
    """Whether it was read after the hub's question arrived."""
    is_last: bool = False

    @classmethod
    def of(cls, profile: Aggregates, now: Gauges, exemplars: Exemplars) -> "Handover":
        return cls(
            profile,
            [(*labels, ns) for labels, ns in now.running_ns.items()],
            now.requests_active,
            now.requests_waiting,
            now.cache_used,
            now.peaks,
            now.recorder,
            [(*key, found.copy()) for key, found in exemplars.copy().items()],
        )


def ask(connection: socket.socket, *, close_up: bool, ending: list[int] | None = None) -> None:
    if ending:
        connection.sendall(LAST_CALL, _NO_SIGPIPE)
        send(connection, ending)
        return
    connection.sendall(ASK_FOR_ALL if close_up else ASK_FOR_SUMS, _NO_SIGPIPE)


def order(connection: socket.socket, recording: Recording) -> None:
    connection.sendall(RECORD, _NO_SIGPIPE)
    send(connection, RecordingOrder(recording.began_unix_ns, recording.seconds_left))


def greet(connection: socket.socket, hub: HubAddress, purpose: bytes) -> None:
    connection.sendall(hub.secret.encode() + purpose, _NO_SIGPIPE)


def send(connection: socket.socket, message: object) -> None:
    send_framed(connection, framed(message))


def send_framed(connection: socket.socket, frame: bytes) -> None:
    connection.sendall(frame, _NO_SIGPIPE)


def framed(message: object) -> bytes:
    if isinstance(message, Handover):
        message = msgspec.structs.replace(message, profile=with_encoded_rows(message.profile))
    body = msgspec.json.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES, "big") + body


def with_encoded_rows(profile: Aggregates) -> Aggregates:
    """Encodes a profile's rows one by one, since one call would hold the GIL for milliseconds."""
    pause = pauses()
    tables: dict[str, Any] = {name: [] for name in TABLES}
    for name, encoded in tables.items():
        for row in getattr(profile, name):
            encoded.append(msgspec.Raw(msgspec.json.encode(row)))
            pause()
    return replace(profile, **tables)


def receive(connection: socket.socket, kind: Any) -> Any:
    size = int.from_bytes(receive_exactly(connection, _LENGTH_BYTES), "big")
    if size > MAX_MESSAGE_BYTES:
        raise ValueError(f"a process sent {size} bytes; the limit is {MAX_MESSAGE_BYTES}")
    return msgspec.json.decode(receive_exactly(connection, size), type=kind)


def receive_exactly(connection: socket.socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        if not (part := connection.recv(size - len(received))):
            raise ConnectionResetError("the other process has gone")
        received += part
    return received
