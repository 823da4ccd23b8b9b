import sys
from contextlib import contextmanager

import pytest

import otel_opscope as opscope
from otel_opscope.testing import capture


@contextmanager
def _without_faults(**settings):
    with capture(peak_flops_per_second=1e11, peak_bytes_per_second=1e10, **settings) as captured:
        yield captured
    assert [row for row in captured.profile.dropped if row.reason == "internal_error"] == []


@pytest.fixture
def live():
    """Every step is detailed."""
    with _without_faults() as captured:
        yield captured


@pytest.fixture
def sampled():
    """Only the first step is."""
    with _without_faults(trace_every=10**6) as captured:
        yield captured


@pytest.fixture(autouse=True)
def no_sessions_left():
    """Other tests look at what is patched, and at how many threads ops run on."""
    yield
    if engine := sys.modules.get("otel_opscope.engines.onnxruntime.sessions"):
        from otel_opscope.ops.allowance import pool_sizes

        opscope.shutdown()
        engine._sessions.clear()
        sys.modules["otel_opscope.engines.onnxruntime.runs"]._caches.clear()
        engine._stop_finding()
        pool_sizes.clear()
