"""A user's program with no torch. It must run, and pass `mypy --strict`, on an installed copy."""

import asyncio
import sys

from prometheus_client import CollectorRegistry, generate_latest

import otel_opscope as opscope
from otel_opscope.testing import FakeClock, capture


@opscope.brick("Scale", flops=100, bytes=800)
def scale(values: list[float], by: float) -> list[float]:
    return [value * by for value in values]


@opscope.request("toy")
async def answer(prompt: list[float]) -> float:
    with opscope.step("decode", sequences=1) as step, opscope.phase("all") as phase:
        with opscope.brick("Sum") as call:
            total = sum(scale(prompt, 2.0))
            call.flops = len(prompt)
        with opscope.thunk("Launch"), opscope.tile("micro", elements=4):
            opscope.kernel("gemm", gpu_seconds=0.001)
        phase.gpu_seconds = 0.001
        step.add_tokens(output=1)
    return total


def mistakes() -> None:
    """Never run. `--strict` reports an ignore that is not needed, so each must be caught."""
    scale("text", 2.0)  # type: ignore[arg-type]
    opscope.brick("Sum", flop=1)  # type: ignore[call-arg]
    opscope.bricks("Sum")  # type: ignore[attr-defined]
    opscope.take_step().wall_ns  # type: ignore[union-attr]  # noqa: B018
    opscope.instrument(scale)("text", 2.0)  # type: ignore[arg-type]
    with opscope.step() as step:
        step.add_tokens(output="1")  # type: ignore[arg-type]


registry = CollectorRegistry()
opscope.start(registry=registry, peak_flops_per_second=1e11, peak_bytes_per_second=1e10)
for _ in range(3):
    asyncio.run(answer([1.0, 2.0]))
profile: opscope.Profile = opscope.Profile.merge([opscope.snapshot()])
profile.save(sys.argv[1])
print(generate_latest(registry).decode())
with capture(clock=FakeClock()) as seen:
    scale([], 1.0)
assert seen.brick("Scale").count == 1
