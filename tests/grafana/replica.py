"""One served process: `replica.py KIND PORT PROFILE`. It warms up, then works for each input line.

The line is GateProjection's time in seconds. Peaks are 100 GFLOP/s and 10 GB/s: the ridge is 10.
"""

import sys
from contextlib import suppress

import otel_opscope as opscope
from otel_opscope.core.ledger import ledger
from otel_opscope.core.models import Model
from otel_opscope.core.step_costs import StepCosts
from otel_opscope.engines.interface import Op
from otel_opscope.ops.step_cost import Work
from otel_opscope.testing import FakeClock, capture

PEAKS = {"peak_flops_per_second": 1e11, "peak_bytes_per_second": 1e10}
LLAMA = "org/tiny-v1.0"
# As regular expressions, the first would match the second, and the others not even themselves.
AWKWARD = ("a/b-1.5", "a/b-1x5", r"C:\d (x|y) [a]+ {2} it's ^$", 'say "hi"')
SCHEDULER = Model("toy")  # one object, since the loads of several add up
clock = FakeClock()


def spend(timer, seconds):
    with timer:
        clock.advance(seconds)


def engine(gate_seconds):
    """Two requests, of which one fails. At its usual speed a decode step takes 20 ms."""
    for fails in (False, True):
        with suppress(TimeoutError), opscope.request(model="toy", waiting=True):
            clock.advance(0.1)
            with opscope.step("prefill", model="toy", sequences=1, context_tokens=100) as step:
                spend(opscope.brick("QkvProjection", flops=10**10, bytes=10**8), 0.2)
                step.add_tokens(input=100, output=1)
            for _ in range(4):
                _decode(gate_seconds)
            if fails:
                raise TimeoutError
    SCHEDULER.load(active=5, waiting=2, cache_used=0.25, preempted=3)


def _decode(gate_seconds):
    with opscope.step("decode", model="toy", sequences=2, context_tokens=300) as step:
        spend(opscope.brick("RmsNorm", flops=10**6, bytes=10**7), 0.002)
        spend(opscope.brick("GateProjection", flops=10**8, bytes=5 * 10**7), gate_seconds)
        spend(opscope.brick("Sampling"), 0.003)
        with opscope.phase("commands") as phase:
            spend(opscope.thunk("matmul"), 0.001)
            spend(opscope.thunk("matmul"), 0.001)
            spend(opscope.tile("macro", flops=3 * 10**6, elements=600), 0.003)
            phase.gpu_seconds = 0.002
        step.add_tokens(output=2)


def accelerator(_):
    """Both clocks, two dtypes, a brick with no FLOPs, and a time that includes the others'."""
    with opscope.step("decode", model="gpu") as step:
        for name, dtype, flops, seconds in (
            ("UpProjection", "bfloat16", 10**8, 0.003),
            ("LmHead", "float32", 10**8, 0.004),
            ("Embedding", "bfloat16", 0, 0.001),
        ):
            brick = opscope.brick(name, flops=flops, bytes=10**8, device="NVIDIA L4", dtype=dtype)
            brick.record(seconds=seconds, clock="device")
        spend(opscope.brick("Sampling"), 0.010)
        opscope.brick("main", category="InclusiveFunction").record(seconds=0.010)
        step.add_tokens(output=1)


def sampled(_):
    """Four prompts of 80 ms, whose floor is 20. The second is detailed, and drawn from 50."""
    costs = StepCosts()
    costs.set_linear((0, 2e7, *[0] * 5), (5e7, *[0] * 6), 0)
    costs.run_on("cpu", ["float32"])
    for weight in (0, 50, 0, 0):
        step = Model("drawn").steps("prefill").begin()
        step.weight = weight
        call = step.begin_op(Op("UpProjection", dtype="float32"), (2 * 10**9, 5 * 10**7, None))
        clock.advance(0.080)
        call.end()
        costs.charge(step, Work(100))
        step.end(1, 160, 160, 1, cached_tokens=60, accepted_drafts=3, rejected_drafts=1)
    step = Model("mixing").steps("mixed").begin()
    clock.advance(0.1)
    step.end(5, 500, 50, 4, cached_tokens=20)


def oddities(_):
    """No peaks, no tokens, awkward names, and one step with more calls than are kept."""
    for number, model in enumerate((*AWKWARD, ""), start=1):
        with opscope.step("forward", model=model):
            cost = {} if model else {"flops": 1000, "bytes": 100}
            spend(opscope.brick("Scan", **cost), number / 1000)
    ledger.drop("request_span", "sampled")
    with opscope.step("draft", model="busy"):
        for _ in range(4100):
            opscope.kernel("sort", gpu_seconds=0)
            opscope.tile("micro").record(seconds=0)


def llama():
    from tiny_models import exactly, ids, tiny

    model = tiny()
    opscope.instrument(model, name=LLAMA)
    return lambda _: model.generate(ids(4, 32), **exactly(4))


def main(kind, port, profile):
    real = kind == "llama"
    peaks = PEAKS if kind in ("llama", "engine", "sampled") else {}
    with capture(clock=None if real else clock, port=int(port), **peaks):
        work = llama() if real else globals()[kind]
        line = "0.010"
        while line:
            opscope.reset()
            work(float(line))
            assert opscope.flush(60)
            opscope.snapshot().save(profile)
            print("done", flush=True)
            line = sys.stdin.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
