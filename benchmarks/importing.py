"""How long importing takes in a new interpreter, beside the libraries that a host would use."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.pairing import ratio

ROUNDS, TARGET_MS = 20, 50
OURS, PEER = "import otel_opscope", "import prometheus_client"
STATEMENTS = (OURS, "from otel_opscope import brick", PEER, "import opentelemetry.sdk.trace")


def milliseconds(statement: str, environment: dict[str, str]) -> float:
    script = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def main() -> None:
    times: dict[str, list[float]] = {statement: [] for statement in STATEMENTS}
    with tempfile.TemporaryDirectory() as caches:  # an installed package has its bytecode
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": caches}
        for statement in STATEMENTS:
            milliseconds(statement, environment)
        for statement in STATEMENTS * ROUNDS:
            times[statement].append(milliseconds(statement, environment))
    print(f"Importing (medians of {ROUNDS} new interpreters; the second loads every public name)")
    for statement, rounds in times.items():
        relative = ratio(rounds, times[PEER], statistics.median)
        print(f"  {statement}: {statistics.median(rounds):.1f} ms; to the peer's, {relative:.2f}")
    verdict = "met" if statistics.median(times[OURS]) < TARGET_MS else "MISSED"
    print(f"  {OURS}: target under {TARGET_MS} ms: {verdict}")


if __name__ == "__main__":
    main()
