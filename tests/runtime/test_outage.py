"""A host under `opscope run` serves through a Collector's failure and recovery."""

import pytest
from launching import Launched, script
from otlp_receiver import Receiver

SOURCE = """
import sys
import otel_opscope as opscope

for line in sys.stdin:
    for _ in range(int(line)):
        with opscope.request("m"), opscope.step("decode") as step, opscope.brick("Op"):
            step.add_tokens(output=1)
    print(opscope.flush(200), flush=True)
"""
SPANS_A_REQUEST = 3
FAULTS = [("http/protobuf", answer) for answer in (429, 503, "garbage", "silence")]


@pytest.mark.parametrize(("protocol", "fault"), [*FAULTS, ("grpc", 503)])
def test_spans_made_equal_those_received_and_dropped_and_counters_stay_exact(
    tmp_path, protocol, fault
):
    settings = {"OPSCOPE_TRACE_EVERY": "1", "OTEL_EXPORTER_OTLP_TIMEOUT": "1.5"}
    with (
        Receiver(protocol) as receiver,
        Launched(tmp_path, script(tmp_path, SOURCE), **receiver.environment, **settings) as host,
    ):
        for receiver.answer, requests in ((None, 100), (fault, 20), (None, 300)):
            host.tell(requests)
            assert host.hear() == str(receiver.answer is None)
        dropped = host.metric("opscope_dropped_total", what="span")
        assert (len(receiver.spans), dropped) == (400 * SPANS_A_REQUEST, 20 * SPANS_A_REQUEST)
        assert len({span.span_id for span in receiver.spans}) == len(receiver.spans)
        assert host.metric("opscope_tokens_total", type="output") == 420
        assert host.metric("gen_ai_server_request_duration_seconds_count") == 420
        assert host.metric("opscope_brick_duration_seconds_count") == 420
        host.process.stdin.close()
        assert host.wait() == 0
