"""Counts the processor time of our background work towards `opscope_overhead_seconds_total`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from otel_opscope.core.ledger import ledger
from otel_opscope.runtime.threads import cpu_ns, own_cpu_clock

_counting: set[int] = set()  # not a `threading.local`, which greenlets would share
ledger.after_fork.append(_counting.clear)


@contextmanager
def counted_as_overhead() -> Iterator[None]:
    """Adds a block's processor time, not its waits, to the overhead. Nested uses count once."""
    if (thread := threading.get_ident()) in _counting:
        yield
        return
    with own_cpu_clock():
        start_ns = cpu_ns()
        _counting.add(thread)
        try:
            yield
        finally:
            _counting.discard(thread)
            ledger.spend(cpu_ns() - start_ns)
