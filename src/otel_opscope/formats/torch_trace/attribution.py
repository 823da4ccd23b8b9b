"""Turns a trace's records into calls of bricks, by joining each kernel to the op that launched it.

Each kernel is in exactly one brick, so the bricks add up to the trace's kernel time. A kernel's op
is the one that its launch ran in. Where the launch is missing, or is in no op, the kernel's
`External id` decides. Kernels that a graph replays have no op, and so no cost.
"""

import re
from dataclasses import replace
from functools import cache
from itertools import chain

from otel_opscope.formats.torch_trace.nesting import nested
from otel_opscope.formats.torch_trace.records import Kind, TracedCall, TracedOp, Work
from otel_opscope.formats.torch_trace.trace import Trace

_LAUNCH = re.compile(r"(?!.*HostFunc).*(Launch|Enqueue.*Kernel)")
# Inputs of float32 that ran on tensor cores are under a higher roof.
_TF32 = re.compile(r"tf32|tensorop_s\d+|_s1688")


def device_calls(trace: Trace) -> tuple[list[TracedCall], list[TracedOp]]:
    """Returns the calls on the device's clock, and the launches, which become thunks."""
    thunks = _nest_runtime_calls(trace)
    issuers = {call.id: call for calls in trace.runtime_calls.values() for call in calls}
    issuers.pop(None, None)
    for transfer in trace.transfers:
        if issuer := issuers.get(transfer.correlation):
            transfer.issued = issuer.start

    @cache
    def ops_by_id() -> dict[int | None, TracedOp]:
        return {op.id: op for ops in trace.ops.values() for op in ops if op.id}

    @cache
    def as_run(op: Kind, kernel: Kind) -> Kind:
        return replace(op, dtype="tfloat32") if _TF32.search(kernel.source) else op

    calls = []
    for kernel in trace.kernels:
        launch, op = issuers.get(kernel.correlation), None
        if launch is not None:
            kernel.issued, op = launch.start, launch.parent
        if op is None and kernel.external:
            op = _op_by_id(kernel, launch, ops_by_id())
        # A graph replays kernels that other ops made, long before.
        if launch is not None and "Graph" in launch.kind.source:
            op = None
        start, ns = kernel.start, round(kernel.dur * 1000)
        end = start + kernel.dur
        if op is None:
            call = TracedCall(kernel.kind, kernel.device, kernel.issued, start, end, ns)
            calls.append(call)
        elif op.call is None:
            call = op.call = TracedCall(op.kind, kernel.device, op.start, start, end, ns)
            calls.append(call)
        else:
            call = op.call
            call.start, call.end = min(call.start, start), max(call.end, end)
            call.self_ns += ns
        if call.kind.dtype == "float32":
            call.kind = as_run(call.kind, kernel.kind)
        kernel.call, kernel.issued = call, call.issued
    return calls, thunks


def _op_by_id(
    kernel: Work, launch: TracedOp | None, ops: dict[int | None, TracedOp]
) -> TracedOp | None:
    """A kernel's op by its external id, if its launch is lost or is under another thread."""
    op = ops.get(kernel.external)
    # Some releases fill the id in with an unrelated number when there was no op.
    if op is None or (launch and not op.start <= launch.start <= op.start + op.dur):
        return None
    return op.parent if op.absorbed else op


def _nest_runtime_calls(trace: Trace) -> list[TracedOp]:
    """Gives each call of the runtime the op that it ran in as its parent. Returns the launches."""
    is_launch = cache(lambda kind: _LAUNCH.match(kind.source) is not None)
    thunks = []
    for thread in dict.fromkeys(chain(trace.ops, trace.runtime_calls)):
        end = -1.0
        for op in nested(trace.ops.get(thread, []) + trace.runtime_calls.get(thread, [])):
            # The runtime's launch may hold the driver's.
            if op.is_runtime and op.start + op.dur / 2 > end and is_launch(op.kind):
                thunks.append(op)
                end = op.start + op.dur
    return thunks


def host_calls(trace: Trace) -> list[TracedCall]:
    """Makes a call of each op, for a trace with no kernels. It empties the trace's lists of ops."""
    calls = []
    for thread in dict.fromkeys(chain(trace.ops, trace.wrappers)):
        for op in nested(trace.wrappers.pop(thread, []) + trace.ops.pop(thread, [])):
            start, parent, ns = op.start, op.parent, round(op.dur * 1000)
            if parent is None or (outer := parent.call) is None:
                call = TracedCall(op.kind, None, start, start, start + op.dur, ns)
            elif op.absorbed:
                outer.kind = parent.kind
                continue
            else:
                call = TracedCall(op.kind, None, outer.issued, start, start + op.dur, ns, outer)
                outer.self_ns = outer.self_ns - ns if outer.self_ns > ns else 0
            op.call = call
            calls.append(call)
    return calls
