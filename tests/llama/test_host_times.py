"""The launcher reads how the threads of a llama.cpp process were scheduled."""

import os
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from otel_opscope.ops import scheduling
from otel_opscope.runtime.tree.native_servers import _Server


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("readings", "expected"),
    [((b"100 20 1", b"170 25 2"), (70, 5)), ((b"0 0 0", b"0 0 0"), (None, None))],
)
def test_times_are_absent_where_the_kernel_keeps_none(readings, expected, monkeypatch):
    pid, sums = os.getpid(), Counter()
    server = _Server(pid, SimpleNamespace(stepping_threads={pid}, contexts={}))
    monkeypatch.setattr(scheduling, "throttled_ns", dict)
    for reading in readings:
        monkeypatch.setattr(scheduling, "_head", lambda path, reading=reading: reading)
        server.add_host_times(sums)
    assert (sums.get("running_ns"), sums.get("waiting_ns")) == expected
