import socket
import threading

from otlp_receiver import wait_until

import otel_opscope as opscope
from otel_opscope.data.profile import Aggregates
from otel_opscope.export.catalogue import Reading
from otel_opscope.runtime.tree import hub as module
from otel_opscope.runtime.tree import messages
from otel_opscope.runtime.tree.address import HOST, HubAddress


def test_a_connection_that_gets_no_thread_is_counted_and_later_members_still_join(monkeypatch):
    class Unstartable(threading.Thread):
        def start(self):
            raise RuntimeError("can't start new thread")

    opscope.reset()
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(0.1)  # so that the hub's thread sees it closed
        where = listener.getsockname()
        hub = module.Hub(listener, HubAddress(where[1], "secret", "", "tree"))
        hub.start()
        with monkeypatch.context() as patch:
            patch.setattr(module, "background", lambda *_: Unstartable())
            with socket.create_connection(where, 5) as refused:
                assert refused.recv(1) == b""
        with socket.create_connection(where, 5) as member:
            messages.greet(member, hub.address, messages.TOTALS)
            last = messages.Handover(
                Aggregates(wall_ns=7), [], {}, {}, {}, (), "", [], is_last=True
            )
            messages.send(member, last)
            wait_until(lambda: hub.added_to(Reading(Aggregates())).profile.wall_ns == 7)
    dropped = [(row.what, row.reason, row.count) for row in opscope.snapshot().dropped]
    assert dropped == [("process", "too_many_connections", 1)]
